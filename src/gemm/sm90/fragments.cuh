// Expands b from its slab straight into wgmma's left operand, 64 of the depth at a time.
#pragma once

#include "device/chunk.cuh"
#include "gemm/gpu/expand.cuh"
#include "gemm/sm90/codes.cuh"
#include "quant/decode.hpp"

namespace instride::gemm::sm90 {

/// A warp's view of a slab, in which it has 16 lines. A thread has lines g and g + 8 of those, with
/// g = lane / 4, or lines 2g and 2g + 1 if the slab is stored across the depth.
template <class T>
struct FragmentSource {
  using Result = Fragment<T, 64>;

  const unsigned char* slab;
  const StepScales& scales;
  unsigned warp;  ///< Of the block's eight.
  unsigned lane;
  unsigned step;
  unsigned quarter;  ///< Counts 64s in the step.

  template <class Codec>
  INSTRIDE_DEVICE void expand_along(Result& result) const {
    using Scale = PairScale<T, Codec>;
    const unsigned q = lane % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned line = 16 * warp + lane / 4 + 8 * half;
      const unsigned char* row = slab + (16 * (warp % 4) + lane / 4 + 8 * half) * 16 * Scale::kBits;
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        std::uint32_t pairs[4];
        if constexpr (Scale::kBits == 4) {
          const auto [words] = Chunk<T>::load(row + ((2 * quarter + block) ^ lane / 8) * 16);
          const unsigned own = q * 0x11 + 0x40;
          Scale::unscaled(__byte_perm(__byte_perm(words[0], words[1], own),
                                      __byte_perm(words[2], words[3], own), 0x5410),
                          pairs);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const unsigned chunk = (4 * quarter + 2 * block + i / 2) ^ lane / 4;
            pairs[i] = halves_of<typename Codec::Element>(
                *reinterpret_cast<const std::uint16_t*>(row + 16 * chunk + 2 * q + i % 2 * 8));
          }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int slice = 2 * block + i / 2;
          result.slices[slice][i % 2 * 2 + half] = scale_of<Codec>(line, slice)(pairs[i]);
        }
      }
    }
  }

  /// ldmatrix takes a byte from each of two lines for one element, and transposes those.
  template <class Codec>
  INSTRIDE_DEVICE void expand_across(Result& result) const {
    using Scale = PairScale<T, Codec>;
    // A thread gets two adjacent rows. With 4 bits it needs two that are four apart.
    const unsigned row = Scale::kBits == 8 ? lane : lane / 8 * 8 + lane % 8 / 2 + lane % 2 * 4;
    std::uint32_t words[Scale::kBits / 4][4];
#pragma unroll
    for (int i = 0; i < Scale::kBits / 4; ++i) {
      load_matrices<true>(words[i], shared_address(slab) +
                                        (8 * Scale::kBits * quarter + 32 * i + row) * kSlabLines +
                                        ((warp ^ row / 2) & 3) * 16);
    }
#pragma unroll
    for (int i = 0; i < Scale::kBits; ++i) {
      const std::uint32_t word = words[i / 4][i % 4];
      std::uint32_t pairs[Scale::kPairs];
      Scale::unscaled(Scale::kBits == 8 ? __byte_perm(word, 0, 0x3120) : word, pairs);
#pragma unroll
      for (int j = 0; j < Scale::kPairs; ++j) {
        const int index = i * Scale::kPairs + j;
        result.slices[index / 4][index % 4] =
            scale_of<Codec>(16 * warp + lane / 4 * 2 + j % 2, index / 4)(pairs[j]);
      }
    }
  }

  template <class Decoder>
  INSTRIDE_DEVICE void expand_gguf(Result& result) const {
    constexpr quant::Blocks kBlocks = quant::blocks_of(Decoder::kFormat);
    constexpr int kPitch = pitch_of(Decoder::kFormat);
    // A code in one byte of this float adds itself to it.
    constexpr bool kSmall = Decoder::kZero < 128;
    constexpr float kBase = kSmall ? 128 : 32768;
    const unsigned char* first = slab + (16 * (warp % 4) + lane / 4) * kPitch +
                                 step * step_bytes_of(Decoder::kFormat) % 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        const unsigned position = 64 * (quarter % 4) + 16 * slice, i = position % kBlocks.elements;
        const GgufBlock block{first + 8 * half * kPitch + position / kBlocks.elements * kBlocks.bytes,
                              lane % 4 * 2};
        const quant::Steps steps = Decoder::steps(block, i);
        const float offset = fmaf(steps.step, -(kBase + Decoder::kZero), -steps.minimum);
        const std::uint32_t codes = Decoder::codes(block, i);
        const auto value = [&](int index) {
          const std::uint32_t bits = __byte_perm(codes, __float_as_uint(kBase),
                                                 kSmall ? 0x7044 + 0x100 * index : 0x7404 + 0x10 * index);
          return fmaf(__uint_as_float(bits), steps.step, offset);
        };
        result.slices[slice][half] = pack<T>(value(0), value(1));
        result.slices[slice][2 + half] = pack<T>(value(2), value(3));
      }
    }
  }

 private:
  /// Its lanes are the thread's four elements of a slice.
  struct GgufBlock {
    const unsigned char* first;
    unsigned own;

    INSTRIDE_DEVICE std::uint32_t operator[](unsigned index) const { return first[index]; }

    INSTRIDE_DEVICE std::uint32_t lanes(unsigned index) const {
      const auto* twos = reinterpret_cast<const std::uint16_t*>(first + own + index);
      return twos[0] + twos[4] * 0x10000U;
    }

    INSTRIDE_DEVICE float float16(unsigned index) const {
      return *reinterpret_cast<const Float16*>(first + index);
    }
  };

  template <class Codec>
  INSTRIDE_DEVICE PairScale<T, Codec> scale_of(unsigned line, int slice) const {
    const auto scale = scales.at<Codec>(line, 4 * (quarter % 2) + slice);
    return {scale, scale};
  }
};

}  // namespace instride::gemm::sm90
