// GGUF's types with blocks of 256 elements. In most, the sub-blocks have quantised scales.
#pragma once

#include "quant/formats/gguf.hpp"

namespace instride::quant {

/// Of 256 bits in the 32 bytes at `index`, where all the lowest come first.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t single_bits(Block block, unsigned index, Position i) {
  return fields(block, index + i.own % 32, 2 * i.quarter + i.own / 32, 1);
}

/// Of 256 bit pairs in the 64 bytes at `index`, a half at a time.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t bit_pairs(Block block, unsigned index, Position i) {
  const unsigned half = i.quarter / 2, shift = i.quarter % 2 * 4;
  return fields(block, index + half * 32 + i.own % 32, shift + i.own / 32 * 2, 2);
}

/// `unit` times a 6-bit number that is offset by 32, from the low bits of its two parts.
INSTRIDE_PORTABLE float signed_multiple(float unit, std::uint32_t nibble, std::uint32_t pair) {
  return unit * static_cast<float>(static_cast<int>((nibble & 0xf) | (pair & 3) << 4) - 32);
}

/// A byte for every 16 elements, whose halves are their scale and their minimum; 256 bit pairs; and
/// the units of the two, in float16.
struct Q2K : Gguf<256, 84> {
  static constexpr Format kFormat = Format::q2_k;
  static constexpr const char* kName = "q2_k";

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    const std::uint32_t multiples = block[4 * i.quarter + i.own / 16];
    return {block.float16(80) * static_cast<float>(multiples & 0xf),
            block.float16(82) * static_cast<float>(multiples >> 4)};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return bit_pairs(block, 16, i);
  }
};

/// 256 third bits; 256 bit pairs; a scale for every 16 elements, as 16 nibbles and then 16 upper
/// bit pairs; and the scales' unit, in float16.
struct Q3K : Gguf<256, 110> {
  static constexpr Format kFormat = Format::q3_k;
  static constexpr const char* kName = "q3_k";
  static constexpr int kZero = 4;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    const unsigned part = i.own / 16;
    return {signed_multiple(block.float16(108),
                            block[96 + i.quarter % 2 * 4 + part] >> i.quarter / 2 * 4,
                            block[104 + part] >> 2 * i.quarter)};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return single_bits(block, 0, i) * 4 + bit_pairs(block, 32, i);
  }
};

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
    return single_bits(block, 16, i) * 16 + nibbles(block, 48 + i.quarter * 32, 32, i.own);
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
    return bit_pairs(block, 128, i) * 16 +
           fields(block, i.quarter / 2 * 64 + i.own, i.quarter % 2 * 4, 4);
  }
};

/// The scales' unit, in float16; a scale for every 32 elements, as 8 upper bit pairs and then 8
/// nibbles, both in order; and the quants of each 32 as in IQ4_NL.
struct Iq4Xs : Gguf<256, 136> {
  static constexpr Format kFormat = Format::iq4_xs;
  static constexpr const char* kName = "iq4_xs";
  static constexpr int kZero = 128;
  static constexpr bool kHasSlowScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    const unsigned part = i.own / 32;
    return {signed_multiple(block.float16(0), block[4 + i.quarter] >> 4 * part,
                            block[2 + i.quarter / 2] >> (i.quarter % 2 * 4 + 2 * part))};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return uneven_levels(block, 8 + i.quarter * 32 + i.own / 32 * 16, i.own % 32);
  }
};

/// Ternary: 256 bit pairs, and then their one scale, in float16.
struct Tq2_0 : Gguf<256, 66> {
  static constexpr Format kFormat = Format::tq2_0;
  static constexpr const char* kName = "tq2_0";
  static constexpr int kZero = 1;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position /*i*/) {
    return {block.float16(64)};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return bit_pairs(block, 0, i);
  }
};

/// Ternary: runs of 32, 16 and 4 bytes, and then their one scale, in float16. A byte is a fraction
/// of 256, whose digits in base 3 are quants. A run's first digits come first, and the last run has
/// four digits where the others have five.
struct Tq1_0 : Gguf<256, 54> {
  static constexpr Format kFormat = Format::tq1_0;
  static constexpr const char* kName = "tq1_0";
  static constexpr int kZero = 1;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position /*i*/) {
    return {block.float16(52)};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return from_fours(block, i.own, [&](unsigned eighth, unsigned half) {
      const unsigned run = 4 * i.quarter + eighth / 2, own = eighth % 2 * 8 + 4 * half;
      const unsigned first = run < 10 ? run % 2 * 16 + own : run < 15 ? 32 + own : 48;
      const unsigned digit = run < 10 ? run / 2 : run < 15 ? run - 10 : own / 4;
      const std::uint32_t power = byte_perm(0x1b'09'03'01, 81, 0x5550 + digit);
      const auto digits = [&](unsigned index) {
        return (byte_perm(block.two(index), 0, 0x4140) * power & 0x00ff00ff) * 3;
      };
      return byte_perm(digits(first), digits(first + 2), 0x7531);
    });
  }
};

}  // namespace instride::quant
