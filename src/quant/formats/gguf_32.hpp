// GGUF's types with blocks of 32 elements.
#pragma once

#include "quant/formats/gguf.hpp"

namespace instride::quant {

/// The block opens with its scale, in float16.
template <int BlockBytes>
struct OneScale : Gguf<32, BlockBytes> {
  static constexpr bool kHasOneScale = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position /*i*/) {
    return {block.float16(0)};
  }
};

/// Then 32 signed bytes.
struct Q8_0 : OneScale<34> {
  static constexpr Format kFormat = Format::q8_0;
  static constexpr const char* kName = "q8_0";
  static constexpr int kZero = 128;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return block.bytes(2 + i.own) ^ 0x80808080U;
  }
};

/// Then 32 nibbles.
struct Q4_0 : OneScale<18> {
  static constexpr Format kFormat = Format::q4_0;
  static constexpr const char* kName = "q4_0";
  static constexpr int kZero = 8;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return nibbles(block, 2, 16, i.own);
  }
};

/// As Q4_0, but that a nibble picks one of 16 uneven levels.
struct Iq4Nl : OneScale<18> {
  static constexpr Format kFormat = Format::iq4_nl;
  static constexpr const char* kName = "iq4_nl";
  static constexpr int kZero = 128;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    // Four nibbles are looked up at once, as they lie.
    const auto levels = [&](std::uint32_t digits) {
      return byte_perm(byte_perm(block.table(0x3f'2d'18'01), 0x76'6a'5d'4f, digits & 0x7777),
                       byte_perm(block.table(0xa6'99'8d'81), 0xf1'd9'c5'b5, digits & 0x7777),
                       0x3210 | (digits >> 1 & 0x4444));
    };
    const std::uint32_t both = block.bytes(2 + i.own % 16);
    return byte_perm(levels(both), levels(both >> 16), i.own < 16 ? 0x6420 : 0x7531);
  }
};

}  // namespace instride::quant
