// GGUF's K-quants: super-blocks of 256 elements, whose sub-blocks have quantised scales.
#pragma once

#include "quant/formats/gguf.hpp"

namespace instride::quant {

/// The block opens with two float16 units, then 12 bytes that hold a 6-bit multiple of each for
/// every 32 elements. The first is their scale, and the second their minimum.
template <int BlockBytes>
struct SixBitScales : Gguf<256, BlockBytes> {
  static constexpr bool kHasSlowScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    const unsigned part = i.quarter % 2 * 2 + i.own / 32;
    const std::uint32_t own = block[4 + part] + block[8 + part] * 0x10000;
    const std::uint32_t later = (own >> 2 & 0x300030) | (block[12 + part] * 0x1001 & 0xf000f);
    const std::uint32_t multiples = i.quarter < 2 ? own & 0x3f003f : later;
    return {block.float16(0) * static_cast<float>(multiples & 0xff),
            block.float16(2) * static_cast<float>(multiples >> 16)};
  }
};

/// Then 256 nibbles, a quarter at a time.
struct Q4K : SixBitScales<144> {
  static constexpr Format kFormat = Format::q4_k;
  static constexpr const char* kName = "q4_k";

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return nibbles(block, 16 + i.quarter * 32, 32, i.own);
  }
};

/// Then 32 bytes of fifth bits, and the nibbles as in Q4_K.
struct Q5K : SixBitScales<176> {
  static constexpr Format kFormat = Format::q5_k;
  static constexpr const char* kName = "q5_k";

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return fields(block, 16 + i.own % 32, 2 * i.quarter + i.own / 32, 1) * 16 +
           nibbles(block, 48 + i.quarter * 32, 32, i.own);
  }
};

/// 256 nibbles and then 256 upper bit pairs, both a half at a time; a signed byte for every 16
/// elements, which is their scale; and the scales' unit, in float16.
struct Q6K : Gguf<256, 210> {
  static constexpr Format kFormat = Format::q6_k;
  static constexpr const char* kName = "q6_k";
  static constexpr int kZero = 32;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return {block.float16(208) *
            static_cast<float>(static_cast<std::int8_t>(block[192 + 4 * i.quarter + i.own / 16]))};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    const unsigned half = i.quarter / 2, shift = i.quarter % 2 * 4;
    return fields(block, 128 + half * 32 + i.own % 32, shift + i.own / 32 * 2, 2) * 16 +
           fields(block, half * 64 + i.own, shift, 4);
  }
};

}  // namespace instride::quant
