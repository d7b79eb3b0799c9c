// Launches kernels, and lets one overlap the kernel before it (programmatic dependent launch).
#pragma once

#include <atomic>

#include "core/compiled.hpp"
#include "core/cuda_status.hpp"
#include "core/launch.hpp"
#include "core/try.hpp"
#include "device/numeric.cuh"

namespace instride::device {

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  /// If built for Hopper or later: start once the previous kernel has called `release_next_kernel`.
  /// The kernel must then call `wait_for_previous_kernel`, also if it needs none of that kernel's
  /// results.
  bool overlap_previous = false;
  int cluster = 1;  ///< Hopper and later: the blocks along x that run together.
  int most_shared_bytes = shared_bytes;  ///< Of any launch of this kernel on this device.
};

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
  // For each device, the context in which the kernel was last set up, and in bit 0 whether it can
  // overlap.
  static std::atomic<std::uint64_t> set_up[64];
  std::atomic<std::uint64_t>& last = set_up[launch.device.index % 64];
  std::uint64_t state = last.load();
  if (state / 2 != launch.context_id + 1) {
    cudaFuncAttributes built{};
    INSTRIDE_TRY(cuda_status(cudaFuncGetAttributes(&built, Kernel), "load a kernel"));
    INSTRIDE_TRY(
        cuda_status(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         grid.most_shared_bytes),
                    "reserve shared memory"));
    // Code built for Ampere has no means to wait, also when it runs on a later GPU.
    last = state = 2 * (launch.context_id + 1) + (built.ptxVersion >= 90 ? 1 : 0);
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.overlap_previous && state % 2 == 1) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = launch.stream;
  config.attrs = attributes;
  config.numAttrs = count;
  return cuda_status(cudaLaunchKernelEx(&config, Kernel, params), "launch a kernel");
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
