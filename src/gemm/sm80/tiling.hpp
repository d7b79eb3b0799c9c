// The tiles of the Ampere product kernel.
#pragma once

#include "core/launch.hpp"
#include "gemm/gpu/work.hpp"

namespace instride::gemm::sm80 {

inline constexpr int kRows = 128;

inline Tiling tiling(const DeviceFacts& device) {
  return {kBlockColumns, kRows, kRows, kRows, kRows, 2 * device.multiprocessors};
}

}  // namespace instride::gemm::sm80
