// GGUF's types with blocks of 32 elements.
#pragma once

#include "quant/formats/gguf.hpp"

namespace instride::quant {

/// Of the 32 bits at `index`, which are in the elements' order. Each is worth 16 in its byte.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t fifth_bits(Block block, unsigned index, unsigned i) {
  const std::uint32_t bits = block.two(index + i / 16 * 2) >> (i % 16 + block.later(0));
  if (block.later(3) - block.later(0) == 3) {
    // One product spreads the bits of four neighbours.
    return (bits & 0xf) * 0x02040810U & 0x10101010U;
  }
  std::uint32_t spread = 0;
  for (int n = 0; n < 4; ++n) spread |= (bits >> (block.later(n) - block.later(0)) & 1) << 8 * n;
  return spread * 16;
}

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
    return uneven_levels(block, 2, i.own);
  }
};

/// Then 32 fifth bits, and the nibbles as in Q4_0.
struct Q5_0 : OneScale<22> {
  static constexpr Format kFormat = Format::q5_0;
  static constexpr const char* kName = "q5_0";
  static constexpr int kZero = 16;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return fifth_bits(block, 2, i.own) + nibbles(block, 6, 16, i.own);
  }
};

/// The block opens with its scale, and then the value of a quant of 0, both in float16.
template <int BlockBytes>
struct ScaleAndOffset : Gguf<32, BlockBytes> {
  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position /*i*/) {
    return {block.float16(0), -block.float16(2)};
  }
};

/// Then the quants as in Q4_0.
struct Q4_1 : ScaleAndOffset<20> {
  static constexpr Format kFormat = Format::q4_1;
  static constexpr const char* kName = "q4_1";

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return nibbles(block, 4, 16, i.own);
  }
};

/// Then the quants as in Q5_0.
struct Q5_1 : ScaleAndOffset<24> {
  static constexpr Format kFormat = Format::q5_1;
  static constexpr const char* kName = "q5_1";

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return fifth_bits(block, 4, i.own) + nibbles(block, 8, 16, i.own);
  }
};

}  // namespace instride::quant
