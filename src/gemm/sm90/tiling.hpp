// The tiles of the Hopper product kernel.
#pragma once

#include "core/launch.hpp"
#include "gemm/gpu/work.hpp"

namespace instride::gemm::sm90 {

inline constexpr int kMostRows = 256, kUnit = 8, kTransposedUnit = 64;

inline Tiling tiling(const DeviceFacts& device) {
  return {2 * kBlockColumns, kMostRows,       kUnit,
          2 * kUnit,         kTransposedUnit, greater(device.multiprocessors / 2, 1)};
}

}  // namespace instride::gemm::sm90
