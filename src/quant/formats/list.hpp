// The sizes of each format's blocks.
#pragma once

#include <instride/quant.hpp>

#include "core/portable.hpp"

namespace instride::quant {

inline constexpr int kFormatCount = static_cast<int>(Format::iq4_nl) + 1;

struct Blocks {
  int elements;  ///< Along a line.
  int bytes;     ///< Of data, for those elements.
};

INSTRIDE_PORTABLE constexpr Blocks blocks_of(Format format) {
  switch (format) {
    case Format::mxfp8:
    case Format::mxfp8_e5m2:
      return {32, 32};
    case Format::mxfp4:
      return {32, 16};
    case Format::nvfp4:
      return {16, 8};
    case Format::fp8_block:
      return {128, 128};
    case Format::q8_0:
      return {32, 34};
    case Format::q4_0:
    case Format::iq4_nl:
      return {32, 18};
    case Format::q4_k:
      return {256, 144};
    case Format::q5_k:
      return {256, 176};
    case Format::q6_k:
      return {256, 210};
  }
  return {1, 1};
}

INSTRIDE_PORTABLE constexpr bool is_gguf(Format format) { return format >= Format::q8_0; }

/// The bytes of a line of `length` elements, which in GGUF are whole blocks.
constexpr std::int64_t line_bytes(Format format, std::int64_t length) {
  const Blocks blocks = blocks_of(format);
  return ceil_div<std::int64_t>(length * blocks.bytes, blocks.elements);
}

}  // namespace instride::quant
