// Launches kernels, and lets one overlap the kernel before it (programmatic dependent launch).
#pragma once

#include "core/compiled.hpp"
#include "core/cuda_status.hpp"
#include "core/kernel_launcher.hpp"
#include "core/try.hpp"
#include "device/numeric.cuh"

namespace instride::device {

namespace detail {
template <class Storage, int Limit>
consteval int bytes_within() {
  static_assert(sizeof(Storage) <= Limit, "the kernel has too much shared memory");
  return sizeof(Storage);
}
}  // namespace detail

/// The shared memory of a kernel that runs on every GPU, of which Ada and consumer Ampere give a
/// block the least, and that of a kernel for Hopper alone.
template <class Storage>
inline constexpr int kPortableBytes = detail::bytes_within<Storage, 99 * 1024>();
template <class Storage>
inline constexpr int kHopperBytes = detail::bytes_within<Storage, 227 * 1024>();

/// Calls `function<T>()` with the device's type for a 16-bit `dtype`, if the build holds that type.
template <class Function>
Status with_element_type(DType dtype, Function function) {
  if constexpr (is_compiled(DType::bfloat16)) {
    if (dtype == DType::bfloat16) return function.template operator()<BFloat16>();
  }
  if constexpr (is_compiled(DType::float16)) {
    if (dtype != DType::bfloat16) return function.template operator()<Float16>();
  }
  return left_out();
}

template <auto Kernel, class Params>
Status launch_kernel(const Grid& grid, const Params& params, const Launch& launch) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Params)>);
  static constinit KernelLauncher launcher;
  return launcher.launch(reinterpret_cast<const void*>(Kernel), grid, &params, launch);
}

INSTRIDE_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INSTRIDE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// For a kernel that reads what the one before wrote, and has nothing to do until then.
INSTRIDE_DEVICE void begin_after_previous_kernel() {
  release_next_kernel();
  wait_for_previous_kernel();
}

/// The block's dynamic shared memory. A kernel that uses it declares no static shared memory, which
/// keeps it on the 1024-byte boundary that swizzled tiles need.
template <class Storage>
INSTRIDE_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

}  // namespace instride::device
