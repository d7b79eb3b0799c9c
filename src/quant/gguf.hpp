// The decoders of GGUF's blocks. Each gives element `i` of one block.
//
// Every product here is exact in float32, so fusing it with a subtraction changes nothing.
#pragma once

#include "quant/elements.hpp"
#include "quant/formats.hpp"

namespace instride::quant {

/// Bytes of a line, at any stride and alignment.
struct Bytes {
  const std::uint8_t* first;
  std::int64_t stride;

  INSTRIDE_PORTABLE Bytes from(std::int64_t index) const {
    return {first + index * stride, stride};
  }
  INSTRIDE_PORTABLE int operator[](int index) const { return first[index * stride]; }

  /// `count` bits of a byte, from bit `lowest` up.
  INSTRIDE_PORTABLE int field(int index, int lowest, int count) const {
    return (*this)[index] >> lowest & ((1 << count) - 1);
  }

  /// Of `2 * width` nibbles in the `width` bytes at `index`, where all the low halves come first.
  INSTRIDE_PORTABLE int nibble(int index, int width, int i) const {
    return field(index + i % width, i / width * 4, 4);
  }

  INSTRIDE_PORTABLE float int8(int index) const {
    return static_cast<float>(static_cast<std::int8_t>((*this)[index]));
  }

  INSTRIDE_PORTABLE float float16(int index) const {
    return Binary16::decode((*this)[index] | (*this)[index + 1] << 8);
  }
};

/// A float16 scale, and 32 signed bytes.
struct Q8_0 {
  static constexpr Format kFormat = Format::q8_0;

  static INSTRIDE_PORTABLE float decode(Bytes block, int i) {
    return block.float16(0) * block.int8(2 + i);
  }
};

/// A float16 scale, and 32 nibbles that count from -8.
struct Q4_0 {
  static constexpr Format kFormat = Format::q4_0;

  static INSTRIDE_PORTABLE float decode(Bytes block, int i) {
    return block.float16(0) * static_cast<float>(block.nibble(2, 16, i) - 8);
  }
};

/// As Q4_0, but that a nibble picks one of 16 uneven levels.
struct Iq4Nl {
  static constexpr Format kFormat = Format::iq4_nl;

  static INSTRIDE_PORTABLE float decode(Bytes block, int i) {
    // A byte for each level, so that a GPU holds the table in registers.
    constexpr std::uint64_t kBelowZero = 0x0a'16'23'31'41'53'68'7f;
    constexpr std::uint64_t kAboveZero = 0x71'59'45'35'26'19'0d'01;
    const int code = block.nibble(2, 16, i);
    const int size = static_cast<int>((code < 8 ? kBelowZero : kAboveZero) >> code % 8 * 8 & 0xff);
    return block.float16(0) * static_cast<float>(code < 8 ? -size : size);
  }
};

/// Q4_K and Q5_K open with two float16 units, then 12 bytes that hold a 6-bit multiple of each for
/// every 32 elements. The first is their step, and the second is subtracted.
INSTRIDE_PORTABLE float stepped_value(Bytes block, int i, int steps) {
  const int part = i / 32;
  const auto multiple_of = [&](int unit) {
    const int own = 4 + 4 * unit + part % 4;
    const int multiple = part < 4
                             ? block.field(own, 0, 6)
                             : block.field(own, 6, 2) << 4 | block.field(8 + part, 4 * unit, 4);
    return block.float16(2 * unit) * static_cast<float>(multiple);
  };
  return multiple_of(0) * static_cast<float>(steps) - multiple_of(1);
}

/// Then 256 nibbles, in runs of 64.
struct Q4K {
  static constexpr Format kFormat = Format::q4_k;

  static INSTRIDE_PORTABLE float decode(Bytes block, int i) {
    return stepped_value(block, i, block.nibble(16 + i / 64 * 32, 32, i % 64));
  }
};

/// Then 32 bytes of fifth bits, and the nibbles as in Q4_K.
struct Q5K {
  static constexpr Format kFormat = Format::q5_k;

  static INSTRIDE_PORTABLE float decode(Bytes block, int i) {
    const int high = block.field(16 + i % 32, i / 32, 1);
    return stepped_value(block, i, high << 4 | block.nibble(48 + i / 64 * 32, 32, i % 64));
  }
};

/// 256 nibbles and then 256 upper bit pairs, both in runs of 128, which count from -32; a signed
/// byte that scales every 16 elements; and a float16 scale.
struct Q6K {
  static constexpr Format kFormat = Format::q6_k;

  static INSTRIDE_PORTABLE float decode(Bytes block, int i) {
    const int run = i / 128, j = i % 128;
    const int high = block.field(128 + run * 32 + j % 32, j / 32 * 2, 2);
    const int steps = (high << 4 | block.nibble(run * 64, 64, j)) - 32;
    return block.float16(208) * block.int8(192 + i / 16) * static_cast<float>(steps);
  }
};

}  // namespace instride::quant
