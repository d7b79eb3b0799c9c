// 8-bit weights as checkpoints store them, with a scale for the tensor, a line, or a block of 128.
#pragma once

#include "quant/formats/fp8_block.hpp"

namespace instride::quant {

struct ScaledInt8 : BlockScaled<Int8, Binary32, 128> {
  static constexpr Format kFormat = Format::int8;
  static constexpr const char* kName = "int8";
  static constexpr bool kSharesScales = true, kAllowsSquares = true, kAllowsGroups = false;
};

struct ScaledFp8 : BlockScaled<E4M3, Binary32, 128> {
  static constexpr Format kFormat = Format::fp8;
  static constexpr const char* kName = "fp8";
  static constexpr bool kSharesScales = true, kAllowsSquares = true, kAllowsGroups = false;
  using ReadAs = Fp8Block;
};

}  // namespace instride::quant
