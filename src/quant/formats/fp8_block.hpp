// Blockwise FP8: 128 elements, or 128 x 128, share a float32 scale.
#pragma once

#include "quant/encode.hpp"
#include "quant/formats/traits.hpp"

namespace instride::quant {

struct Fp8Block : BlockScaled<E4M3, Binary32, 128> {
  static constexpr Format kFormat = Format::fp8_block;
  static constexpr const char* kName = "fp8_block";
  static constexpr bool kCanQuantize = true, kAllowsSquares = true, kSuitsFp8Wgmma = true;

  INSTRIDE_PORTABLE Fp8Block(float amax, float /*tensor_scale*/)
      : scale(amax <= FLT_MAX ? max_number(amax / E4M3::kLargest, FLT_MIN) : float_of(kNanBits)),
        by_scale(scale * lift()) {}

  INSTRIDE_PORTABLE bool is_extreme(DType /*dtype*/) const { return scale < 0x1p-64F; }
  /// Keeps the remainder of a division by a tiny scale from underflowing.
  INSTRIDE_PORTABLE float lift() const { return is_extreme({}) ? 0x1p64F : 1; }

  template <bool MayBeExtreme = true>
  INSTRIDE_PORTABLE float scaled(float x) const {
    return by_scale(MayBeExtreme ? x * lift() : x);
  }

  Scale scale;
  Divider by_scale;
};

}  // namespace instride::quant
