// The tiles of the Hopper product kernels.
#pragma once

#include "core/launch.hpp"
#include "gemm/epilogue/mxfp8_copies.hpp"

namespace instride::gemm::sm90 {

inline constexpr int kMostRows = 256, kUnit = 8, kTransposedUnit = 64;

/// The step of the kernels for quantised factors, unless a block is longer.
inline constexpr int kScaledStepDepth = 128;

inline int pairs_of(const DeviceFacts& device) { return max(device.sm_count / 2, 1); }

/// On both sides.
inline bool is_fp8_block(const Product& product) {
  const auto is = [](const auto& codes) {
    return codes && codes->problem.format == Format::fp8_block;
  };
  return is(product.a_codes) && is(product.b_codes);
}

inline Tiling tiling(const Product& product, const DeviceFacts& device) {
  Tiling tiling{2 * kBlockColumns, kMostRows, kUnit, 2 * kUnit, kTransposedUnit, pairs_of(device)};
  if (!product.b_codes) return tiling;
  tiling.step_depth = max(kScaledStepDepth, product.b_codes->problem.block.value());
  tiling.copies = !is_fp8_block(product) && !quant::is_gguf(product.b_codes->problem.format);
  tiling.unit = tiling.gathered_unit = is_fp8_block(product) ? kMostRows / 2 : kCopyBlock;
  return tiling;
}

}  // namespace instride::gemm::sm90
