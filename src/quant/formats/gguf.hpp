// What GGUF's types share. Their blocks hold their own scales, and can be read but not made.
//
// An element is `scale * (quant - kZero) - minimum`. Every product is exact in float32, so fusing
// it with the subtraction changes nothing. For element `i` of a block the traits give:
//
//     scale_min(block, i)   The scale and the minimum, which hold for 16 elements at least.
//     quants(block, i)      Its quant, in the low byte. It is below 128, unless kZero is 128.
//
// Each engine brings its own `block`, as those on a GPU decode four elements at once:
//
//     block[index]           A byte.
//     block.two(index)       Two bytes, from an even `index`.
//     block.float16(index)   The same, as a float.
//     block.later(n)         Byte n of `quants` is of the element that lies this much after `i`,
//                            among the same 16. It does not fall as n rises.
//     block.bytes(index)     A word whose byte n is the one at `index + later(n)`. `index` is even,
//                            unless the block has an odd number of bytes.
//     block.table(word)      That constant, in a form that suits `byte_perm`.
#pragma once

#include "quant/formats/traits.hpp"

namespace instride::quant {

template <int BlockElements, int BlockBytes>
struct Gguf : DefaultTraits {
  static_assert(BlockElements == 32 || BlockElements == 64 || BlockElements == 256,
                "the GPU's readers assume this");
  static constexpr bool kIsGguf = true;
  static constexpr int kBlockElements = BlockElements, kBlockBytes = BlockBytes;
  static constexpr int kZero = 0;
  /// A scale times 256 may overflow.
  static constexpr bool kHasHugeScales = false;
  // These two allow faster code.
  /// The block's first float16 is the scale of all its elements, and there is no minimum.
  static constexpr bool kHasOneScale = false;
  /// `scale_min` holds for 32 elements, and is slow enough for threads to share it.
  static constexpr bool kHasSlowScales = false;
};

/// A `block` at any stride and alignment, for one element at a time.
struct StridedBlock {
  const std::uint8_t* first;
  std::int64_t stride;

  INSTRIDE_PORTABLE StridedBlock from(std::int64_t index) const {
    return {first + index * stride, stride};
  }
  INSTRIDE_PORTABLE std::uint32_t operator[](unsigned index) const { return first[index * stride]; }
  INSTRIDE_PORTABLE std::uint32_t bytes(unsigned index) const { return (*this)[index]; }
  INSTRIDE_PORTABLE std::uint32_t two(unsigned index) const {
    return (*this)[index] | (*this)[index + 1] << 8;
  }
  INSTRIDE_PORTABLE float float16(unsigned index) const { return Binary16::decode(two(index)); }

  static INSTRIDE_PORTABLE unsigned later(int /*n*/) { return 0; }
  static INSTRIDE_PORTABLE std::uint32_t table(std::uint32_t word) { return word; }
};

/// Of an element in its block. A kernel knows the second part when it is compiled.
struct Position {
  unsigned quarter, own;  ///< Counts 64 elements, and elements among those.

  INSTRIDE_PORTABLE Position(unsigned element) : quarter(element / 64), own(element % 64) {}
  INSTRIDE_PORTABLE Position(unsigned which, unsigned within) : quarter(which), own(within) {}
};

struct ScaleMin {
  float scale, minimum = 0;
};

/// `count` bits of each of `block.bytes(index)`, from bit `lowest` up.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t fields(Block block, unsigned index, unsigned lowest, int count) {
  return block.bytes(index) >> lowest & ((1U << count) - 1) * 0x01010101U;
}

/// Of `2 * width` nibbles in the `width` bytes at `index`, where all the low halves come first.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t nibbles(Block block, unsigned index, unsigned width, unsigned i) {
  return fields(block, index + i % width, i / width * 4, 4);
}

/// The quants that the 16 values of a nibble stand for, a byte each.
struct Levels {
  std::uint32_t from_0, from_4, from_8, from_12;
};

/// Of the low nibbles of four bytes, or else of the `high` ones.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t levels_of(Block block, Levels levels, std::uint32_t bytes,
                                          bool high) {
  // Four nibbles are looked up at once, as they lie.
  const auto four = [&](std::uint32_t digits) {
    return byte_perm(byte_perm(block.table(levels.from_0), levels.from_4, digits & 0x7777),
                     byte_perm(block.table(levels.from_8), levels.from_12, digits & 0x7777),
                     0x3210 | (digits >> 1 & 0x4444));
  };
  return byte_perm(four(bytes), four(bytes >> 16), high ? 0x7531 : 0x6420);
}

/// Of 32 nibbles in the 16 bytes at `index`, each of which picks one of IQ4's levels. kZero is 128.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t uneven_levels(Block block, unsigned index, unsigned i) {
  return levels_of(block, {0x3f'2d'18'01, 0x76'6a'5d'4f, 0xa6'99'8d'81, 0xf1'd9'c5'b5},
                   block.bytes(index + i % 16), i >= 16);
}

/// For a type whose quants are made for four neighbours at a time: `four(eighth, half)` gives those
/// from element `8 * eighth + 4 * half` on.
template <class Block, class Four>
INSTRIDE_PORTABLE std::uint32_t from_fours(Block block, unsigned i, Four four) {
  const unsigned at = i % 8 + block.later(0);
  if (block.later(2) - block.later(0) != 8) return four(i / 8 + at / 8, at / 4 % 2) >> at % 4 * 8;
  return byte_perm(four(i / 8, at / 4), four(i / 8 + 1, at / 4), 0x5410 + at % 4 * 0x1111);
}

/// The value of byte `n` of `quants`.
template <class Traits>
INSTRIDE_PORTABLE float gguf_value(ScaleMin of, std::uint32_t quants, int n) {
  const int own = static_cast<int>(quants >> 8 * n & 0xff);
  return of.scale * static_cast<float>(own - Traits::kZero) - of.minimum;
}

}  // namespace instride::quant
