// GGUF's IQ types below 4 bits. An index picks an entry of a codebook, which names one of a few
// levels for each of four or eight neighbours.
#pragma once

#include "codebooks.hpp"
#include "quant/formats/gguf.hpp"

namespace instride::quant {

inline constexpr int kLongestCodebook = 2048;

/// The first entry of each in the one table. An entry has a nibble for each element.
enum class Codebook : std::uint16_t {
  iq2_xxs = 0,
  iq2_xs = iq2_xxs + 256,
  iq2_s = iq2_xs + 512,
  iq3_xxs = iq2_s + 1024,
  iq3_s = iq3_xxs + 256,
  iq1 = iq3_s + 512,
  end = iq1 + kLongestCodebook,
};

inline constexpr std::uint32_t kCodebooks[static_cast<int>(Codebook::end)] = {INSTRIDE_CODEBOOKS};
inline constexpr bool kHasCodebooks = kCodebooks[1] != 0;
static_assert(!kHasCodebooks || kCodebooks[std::size(kCodebooks) - 1] != 0);
#ifdef __CUDACC__
static __device__ const std::uint32_t kDeviceCodebooks[std::size(kCodebooks)] = {
    INSTRIDE_CODEBOOKS};
#endif

/// A kernel's `block` may bring a `codebook` of its own, which is a copy of that one.
template <class Block>
INSTRIDE_PORTABLE std::uint32_t look_up(Block block, Codebook book, unsigned index) {
  if constexpr (requires { block.codebook; }) return block.codebook[index];
#ifdef __CUDA_ARCH__
  return __ldg(kDeviceCodebooks + static_cast<int>(book) + index);
#else
  return kCodebooks[static_cast<int>(book) + index];
#endif
}

/// Seven signs, and an eighth that makes the count of negative ones even.
INSTRIDE_PORTABLE std::uint32_t with_parity(std::uint32_t signs) {
#ifdef __CUDA_ARCH__
  return (signs & 0x7f) + 128 * __popc(signs & 0x7f);
#else
  // Unlike a count of bits, this can be vectorised. Bit n of the constant is the parity of n.
  return (signs & 0x7f) + 128 * (0x6996 >> ((signs & 0xf) ^ (signs >> 4 & 7)) & 1);
#endif
}

/// `Traits::four(block, eighth, half)` gives the quants of four neighbours: a half of one of the
/// block's 32 runs of eight. A quant is its level plus 64.
template <class Traits, int BlockBytes>
struct Codebooked : Gguf<256, BlockBytes> {
  static constexpr int kZero = 64;
  static constexpr bool kNeedsCodebooks = true;

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return from_fours(block, i.own, [&](unsigned eighth, unsigned half) {
      return Traits::four(block, 8 * i.quarter + eighth, half);
    });
  }

 protected:
  /// `low` and `high` have the quants of eight levels. Each of four `signs` negates an element.
  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t signed_levels(Block block, std::uint32_t low,
                                                       std::uint32_t high, std::uint32_t nibbles,
                                                       std::uint32_t signs) {
    const std::uint32_t ones = (signs & 0xf) * 0x00204081U & 0x01010101U;
    return (byte_perm(block.table(low), high, nibbles) ^ ones * 0x7f) + ones;
  }

  /// `unit` times an odd number, of which `bits` has all but the lowest bit.
  static INSTRIDE_PORTABLE ScaleMin odd_multiple(float unit, std::uint32_t bits) {
    return {unit * static_cast<float>(2 * bits + 1)};
  }

  /// Of the 32-bit word at `index`: seven bits of signs for each of four runs, and then a scale.
  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t signs_in_word(Block block, unsigned index, unsigned run) {
    return with_parity((block.two(index) | block.two(index + 2) << 16) >> 7 * run);
  }

  /// The run of 16, or of 32, that holds an element.
  template <unsigned Length>
  static INSTRIDE_PORTABLE unsigned run_of(Position i) {
    return 64 / Length * i.quarter + i.own / Length;
  }
};

/// Of an array of `Bits` bits apiece, at `index`.
template <unsigned Bits, class Block>
INSTRIDE_PORTABLE std::uint32_t bit_field(Block block, unsigned index, unsigned which) {
  return block[index + which * Bits / 8] >> which * Bits % 8 & ((1U << Bits) - 1);
}

/// The levels are 8, 25 and 43. The block opens with the scales' unit, in float16.
template <class Traits, int BlockBytes>
struct Iq2 : Codebooked<Traits, BlockBytes> {
 protected:
  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t half_of(Block block, std::uint32_t entry,
                                                 std::uint32_t signs, unsigned half) {
    return Iq2::signed_levels(block, 0x6b'59'48, 0, entry >> 16 * half, signs >> 4 * half);
  }
};

/// Then for every 32 elements: four indices, and a word of signs and scale.
struct Iq2Xxs : Iq2<Iq2Xxs, 66> {
  static constexpr Format kFormat = Format::iq2_xxs;
  static constexpr const char* kName = "iq2_xxs";
  static constexpr Codebook kCodebook = Codebook::iq2_xxs;
  static constexpr bool kHasSlowScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return odd_multiple(block.float16(0) / 8, block.two(8 + 8 * run_of<32>(i)) >> 12);
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    const unsigned first = 2 + eighth / 4 * 8;
    return half_of(block, look_up(block, kCodebook, block[first + eighth % 4]),
                   signs_in_word(block, first + 4, eighth % 4), half);
  }
};

/// Then 32 times an index of 9 bits and seven signs, and a nibble of scale for every 16 elements.
struct Iq2Xs : Iq2<Iq2Xs, 74> {
  static constexpr Format kFormat = Format::iq2_xs;
  static constexpr const char* kName = "iq2_xs";
  static constexpr Codebook kCodebook = Codebook::iq2_xs;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return odd_multiple(block.float16(0) / 8, bit_field<4>(block, 66, run_of<16>(i)));
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    const std::uint32_t both = block.two(2 + 2 * eighth);
    return half_of(block, look_up(block, kCodebook, both % 512), with_parity(both / 512), half);
  }
};

/// Then the low bytes of 32 indices, 256 signs, the indices' upper bit pairs, and scales as above.
struct Iq2S : Iq2<Iq2S, 82> {
  static constexpr Format kFormat = Format::iq2_s;
  static constexpr const char* kName = "iq2_s";
  static constexpr Codebook kCodebook = Codebook::iq2_s;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return odd_multiple(block.float16(0) / 8, bit_field<4>(block, 74, run_of<16>(i)));
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    const unsigned index = block[2 + eighth] + 256 * bit_field<2>(block, 66, eighth);
    return half_of(block, look_up(block, kCodebook, index), block[34 + eighth], half);
  }
};

/// The scales' unit in float16, 64 indices, and a word of signs and scale for every 32 elements.
/// The levels are 4, 12 and so on up to 52, and 62.
struct Iq3Xxs : Codebooked<Iq3Xxs, 98> {
  static constexpr Format kFormat = Format::iq3_xxs;
  static constexpr const char* kName = "iq3_xxs";
  static constexpr Codebook kCodebook = Codebook::iq3_xxs;
  static constexpr bool kHasSlowScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return odd_multiple(block.float16(0) / 4, block.two(68 + 4 * run_of<32>(i)) >> 12);
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    return signed_levels(block, 0x5c'54'4c'44, 0x7e'74'6c'64,
                         look_up(block, kCodebook, block[2 + 2 * eighth + half]),
                         signs_in_word(block, 66 + eighth / 4 * 4, eighth % 4) >> 4 * half);
  }
};

/// The scales' unit in float16, the low bytes of 64 indices, their ninth bits, 256 signs, and a
/// nibble of scale for every 32 elements. The levels are the odd numbers up to 15.
struct Iq3S : Codebooked<Iq3S, 110> {
  static constexpr Format kFormat = Format::iq3_s;
  static constexpr const char* kName = "iq3_s";
  static constexpr Codebook kCodebook = Codebook::iq3_s;
  static constexpr bool kHasSlowScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return odd_multiple(block.float16(0), bit_field<4>(block, 106, run_of<32>(i)));
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    const unsigned ninth = bit_field<2>(block, 66, eighth) >> half & 1;
    return signed_levels(block, 0x47'45'43'41, 0x4f'4d'4b'49,
                         look_up(block, kCodebook, block[2 + 2 * eighth + half] + 256 * ninth),
                         block[74 + eighth] >> 4 * half);
  }
};

/// The levels are -8, 0 and 8, and all eight neighbours are then raised or lowered by 1.
template <class Traits, int BlockBytes>
struct Iq1 : Codebooked<Traits, BlockBytes> {
  static constexpr Codebook kCodebook = Codebook::iq1;

 protected:
  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t half_of(Block block, unsigned index, unsigned lowered,
                                                 unsigned half) {
    return byte_perm(0x49'41'39 - lowered * 0x02'02'02, 0,
                     look_up(block, kCodebook, index) >> 16 * half);
  }
};

/// The scales' unit in float16, the low bytes of 32 indices, and 16 bits for every 32 elements:
/// three more of each index, three of scale, and whether they are lowered.
struct Iq1S : Iq1<Iq1S, 50> {
  static constexpr Format kFormat = Format::iq1_s;
  static constexpr const char* kName = "iq1_s";
  static constexpr bool kHasSlowScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    return odd_multiple(block.float16(0) / 8, block.two(34 + 2 * run_of<32>(i)) >> 12 & 7);
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    const std::uint32_t upper = block.two(34 + eighth / 4 * 2);
    return half_of(block, block[2 + eighth] + 256 * (upper >> eighth % 4 * 3 & 7), upper >> 15,
                   half);
  }
};

/// The low bytes of 32 indices; a nibble for each, of three more bits and whether it is lowered;
/// and 16 bits for every 64 elements: four scales of three bits, and a nibble of their unit.
struct Iq1M : Iq1<Iq1M, 56> {
  static constexpr Format kFormat = Format::iq1_m;
  static constexpr const char* kName = "iq1_m";

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    std::uint32_t unit = 0;
    for (int n = 0; n < 4; ++n) unit |= block.two(48 + 2 * n) >> 12 << 4 * n;
    return odd_multiple(Binary16::decode(unit) / 8,
                        block.two(48 + 2 * i.quarter) >> i.own / 16 * 3 & 7);
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t four(Block block, unsigned eighth, unsigned half) {
    const std::uint32_t upper = bit_field<4>(block, 32, eighth);
    return half_of(block, block[eighth] + 256 * (upper % 8), upper / 8, half);
  }
};

}  // namespace instride::quant
