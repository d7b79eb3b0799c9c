// 4-bit integers as AWQ, GPTQ and compressed-tensors store them: eight to an int32, with a scale
// and a zero point for each group of a line. A value is (quant - zero) * scale.
#pragma once

#include "quant/formats/traits.hpp"

namespace instride::quant {

/// A word has eight neighbours of a line in order, and one of `zeros` those of eight lines.
struct Int4 : DefaultTraits {
  static constexpr Format kFormat = Format::int4;
  static constexpr const char* kName = "int4";
  /// A group is a whole number of blocks.
  static constexpr int kBlockElements = 32, kBlockBytes = 16, kScaleBytes = 4;
  static constexpr bool kIsInt4 = true, kSharesScales = true;
  static constexpr int kDefaultZero = 8;

  /// The nibble that a line has in a word of eight lines.
  static INSTRIDE_PORTABLE unsigned nibble_of(unsigned line) { return line % 8; }
};

/// GPTQ's first version, whose `zeros` are one too small.
struct Int4Gptq : Int4 {
  static constexpr Format kFormat = Format::int4_gptq;
  static constexpr const char* kName = "int4_gptq";
  using ReadAs = Int4;
};

/// A word of data has one element of eight lines, as one of `zeros` has, and the even lines first.
struct Int4Awq : Int4 {
  static constexpr Format kFormat = Format::int4_awq;
  static constexpr const char* kName = "int4_awq";
  static constexpr bool kPacksLines = true;

  static INSTRIDE_PORTABLE unsigned nibble_of(unsigned line) { return line % 2 * 4 + line % 8 / 2; }
};

}  // namespace instride::quant
