// The decoders of GGUF's blocks, which every engine uses.
//
// An element is `step * (code - kZero) - minimum`. Every product is exact in float32, so fusing it
// with the subtraction changes nothing. For element `i` of a block a decoder gives:
//
//     steps(block, i)   the step and the minimum, which hold for its run of 16
//     quants(block, i)   its code, in the low byte
//
// `block.lanes(index)` has byte `index` in its low byte. A reader may put later bytes of the same
// 16 in the other three, and `quants` then has the quants of the elements that lie as much later.
// `block.table(word)` is that constant, in a form that suits `byte_perm`.
#pragma once

#include "quant/elements.hpp"
#include "quant/formats/list.hpp"

namespace instride::quant {

/// Bytes of a line, at any stride and alignment.
struct Bytes {
  const std::uint8_t* first;
  std::int64_t stride;

  INSTRIDE_PORTABLE Bytes from(std::int64_t index) const {
    return {first + index * stride, stride};
  }
  INSTRIDE_PORTABLE std::uint32_t operator[](unsigned index) const { return first[index * stride]; }
  INSTRIDE_PORTABLE std::uint32_t lanes(unsigned index) const { return (*this)[index]; }

  static INSTRIDE_PORTABLE std::uint32_t table(std::uint32_t word) { return word; }

  INSTRIDE_PORTABLE float float16(unsigned index) const {
    return Binary16::decode((*this)[index] | (*this)[index + 1] << 8);
  }
};

/// Of an element in its block. A kernel knows the second part when it is compiled.
struct Position {
  unsigned run, own;  ///< Counts runs of 64, and elements in that run.

  INSTRIDE_PORTABLE Position(unsigned element) : run(element / 64), own(element % 64) {}
  INSTRIDE_PORTABLE Position(unsigned run_of_64, unsigned in_run) : run(run_of_64), own(in_run) {}
};

struct Steps {
  float step, minimum = 0;
};

/// `count` bits of each lane, from bit `lowest` up.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t fields(Block block, unsigned index, unsigned lowest, int count) {
  return block.lanes(index) >> lowest & ((1U << count) - 1) * 0x01010101U;
}

/// Of `2 * width` nibbles in the `width` bytes at `index`, where all the low halves come first.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t nibbles(Block block, unsigned index, unsigned width, unsigned i) {
  return fields(block, index + i % width, i / width * 4, 4);
}

/// A block of 32 elements opens with their step, in float16.
struct OneStep {
  template <class Block>
  static INSTRIDE_PORTABLE Steps steps(Block block, Position /*i*/) {
    return {block.float16(0)};
  }
};

/// Then 32 signed bytes.
struct Q8_0 : OneStep {
  static constexpr Format kFormat = Format::q8_0;
  static constexpr int kZero = 128;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return block.lanes(2 + i.own) ^ 0x80808080U;
  }
};

/// Then 32 nibbles.
struct Q4_0 : OneStep {
  static constexpr Format kFormat = Format::q4_0;
  static constexpr int kZero = 8;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return nibbles(block, 2, 16, i.own);
  }
};

/// As Q4_0, but that a nibble picks one of 16 uneven levels.
struct Iq4Nl : OneStep {
  static constexpr Format kFormat = Format::iq4_nl;
  static constexpr int kZero = 128;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    // Four nibbles are looked up at once, as they lie.
    const auto levels = [&](std::uint32_t digits) {
      return byte_perm(byte_perm(block.table(0x3f'2d'18'01), 0x76'6a'5d'4f, digits & 0x7777),
                       byte_perm(block.table(0xa6'99'8d'81), 0xf1'd9'c5'b5, digits & 0x7777),
                       0x3210 | (digits >> 1 & 0x4444));
    };
    const std::uint32_t both = block.lanes(2 + i.own % 16);
    return byte_perm(levels(both), levels(both >> 16), i.own < 16 ? 0x6420 : 0x7531);
  }
};

/// Q4_K and Q5_K open with two float16 units, then 12 bytes that hold a 6-bit multiple of each for
/// every 32 elements. The first is their step, and the second their minimum.
struct StepsOf32 {
  static constexpr int kZero = 0;

  template <class Block>
  static INSTRIDE_PORTABLE Steps steps(Block block, Position i) {
    const unsigned part = i.run % 2 * 2 + i.own / 32;
    const std::uint32_t own = block[4 + part] + block[8 + part] * 0x10000;
    const std::uint32_t later = (own >> 2 & 0x300030) | (block[12 + part] * 0x1001 & 0xf000f);
    const std::uint32_t multiples = i.run < 2 ? own & 0x3f003f : later;
    return {block.float16(0) * static_cast<float>(multiples & 0xff),
            block.float16(2) * static_cast<float>(multiples >> 16)};
  }
};

/// Then 256 nibbles, in runs of 64.
struct Q4K : StepsOf32 {
  static constexpr Format kFormat = Format::q4_k;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return nibbles(block, 16 + i.run * 32, 32, i.own);
  }
};

/// Then 32 bytes of fifth bits, and the nibbles as in Q4_K.
struct Q5K : StepsOf32 {
  static constexpr Format kFormat = Format::q5_k;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return fields(block, 16 + i.own % 32, 2 * i.run + i.own / 32, 1) * 16 +
           nibbles(block, 48 + i.run * 32, 32, i.own);
  }
};

/// 256 nibbles and then 256 upper bit pairs, both in runs of 128; a signed byte for every 16
/// elements, which is their step; and the steps' unit, in float16.
struct Q6K {
  static constexpr Format kFormat = Format::q6_k;
  static constexpr int kZero = 32;

  template <class Block>
  static INSTRIDE_PORTABLE Steps steps(Block block, Position i) {
    return {block.float16(208) *
            static_cast<float>(static_cast<std::int8_t>(block[192 + 4 * i.run + i.own / 16]))};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    const unsigned half = i.run / 2, shift = i.run % 2 * 4;
    return fields(block, 128 + half * 32 + i.own % 32, shift + i.own / 32 * 2, 2) * 16 +
           fields(block, half * 64 + i.own, shift, 4);
  }
};

/// The value of the code in one lane.
template <class Traits>
INSTRIDE_PORTABLE float gguf_value(Steps steps, std::uint32_t quants, int lane) {
  const int code = static_cast<int>(quants >> 8 * lane & 0xff);
  return steps.step * static_cast<float>(code - Traits::kZero) - steps.minimum;
}

}  // namespace instride::quant
