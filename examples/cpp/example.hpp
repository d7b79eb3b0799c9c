// What the examples share: buffers on either kind of device, and errors as exceptions.
#pragma once

#include <bit>
#include <cstdlib>
#include <cstring>
#include <instride/core.hpp>
#include <iostream>
#include <memory>
#include <stdexcept>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace example {

using instride::Device;

inline void check(const instride::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

#ifdef WITH_CUDA
inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}
#endif

inline std::shared_ptr<void> allocate([[maybe_unused]] Device device, std::size_t bytes) {
#ifdef WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
  }
#endif
  return {std::malloc(bytes), std::free};
}

/// Waits for the work on the default stream.
inline void copy([[maybe_unused]] Device device, void* to, const void* from, std::size_t bytes) {
#ifdef WITH_CUDA
  if (device.kind == Device::Kind::cuda)
    return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
  std::memcpy(to, from, bytes);
}

inline std::uint16_t to_bfloat16(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }
inline float to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// Calls `body` with the first GPU if there is one, else the CPU. Returns an exit code.
inline int run(void (*body)(const instride::DeviceInfo& info)) {
  try {
    const std::vector<instride::DeviceInfo> found = instride::devices();
    body(found.size() > 1 ? found[1] : found[0]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

}  // namespace example
