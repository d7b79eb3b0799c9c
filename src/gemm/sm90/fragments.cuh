// Expands b from its slab straight into wgmma's left operand, 32 of the depth at a time.
#pragma once

#include "device/chunk.cuh"
#include "gemm/gpu/expand.cuh"
#include "gemm/sm90/codes.cuh"
#include "quant/decode.hpp"

namespace instride::gemm::sm90 {

/// A warp has 16 lines. A thread has lines g and g + 8 of those, with g = lane / 4, or lines 2g and
/// 2g + 1 if the slabs are stored `Across` the depth.
template <class T, class Decoder, bool Across>
class BExpander {
 public:
  using Result = Fragment<T, 32>;
  static constexpr Format kFormat = Decoder::kFormat;
  static constexpr unsigned kQuarters =
      greater(kScaledStepDepth, quant::blocks_of(kFormat).elements) / 64;

  /// `warp` is one of the block's eight.
  INSTRIDE_DEVICE BExpander(unsigned warp, unsigned lane) : warp_(warp % 8), lane_(lane) {}

  /// One `Half` of the step's run of 64 with the number `quarter`.
  template <unsigned Half>
  INSTRIDE_DEVICE Result expand(const unsigned char* slabs, const StepScales& scales, unsigned step,
                                unsigned quarter) const {
    const Place at{slabs, scales, step, quarter % kQuarters, Half};
    if constexpr (quant::is_gguf(kFormat)) {
      return expand_gguf(at);
    } else if constexpr (Across) {
      return expand_across(at);
    } else {
      return expand_along(at);
    }
  }

 private:
  struct Place {
    const unsigned char* slabs;
    const StepScales& scales;
    unsigned step, quarter, half;

    INSTRIDE_DEVICE unsigned run_of_32() const { return 2 * quarter + half; }
  };

  INSTRIDE_DEVICE Result expand_along(const Place& at) const {
    using Scale = PairScale<T, Decoder>;
    constexpr unsigned kRowBytes = 16 * Scale::kBits;
    const unsigned line = 16 * warp_ + lane_ / 4, q = lane_ % 4;
    // Within the row, xor finds any chunk from the swizzle's first.
    const unsigned own =
        line * kRowBytes + (Scale::kBits == 8 ? lane_ / 4 * 16 + 2 * q : lane_ / 8 * 16);
    Result result;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const unsigned char* rows = at.slabs + 8 * second * kRowBytes;
      std::uint32_t pairs[4];
      if constexpr (Scale::kBits == 4) {
        const auto [words] = Chunk<T>::load(rows + (own ^ 16 * at.run_of_32()));
        const unsigned picks = q * 0x11 + 0x40;
        Scale::unscaled(__byte_perm(__byte_perm(words[0], words[1], picks),
                                    __byte_perm(words[2], words[3], picks), 0x5410),
                        pairs);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const unsigned chunk = 2 * at.run_of_32() + i / 2;
          pairs[i] = halves_of<typename Decoder::Element>(
              *reinterpret_cast<const std::uint16_t*>(rows + (own ^ 16 * chunk) + i % 2 * 8));
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        result.slices[i / 2][i % 2 * 2 + second] = scale_of(at, line + 8 * second, i / 2)(pairs[i]);
      }
    }
    return result;
  }

  /// ldmatrix takes a byte from each of two lines for one element, and transposes those.
  INSTRIDE_DEVICE Result expand_across(const Place& at) const {
    using Scale = PairScale<T, Decoder>;
    // A thread gets two adjacent rows. With 4 bits it needs two that are four apart, and only two
    // matrices.
    const unsigned row = Scale::kBits == 8 ? lane_ : (lane_ & 8) + lane_ % 8 / 2 + lane_ % 2 * 4;
    const unsigned first_row = (warp_ / 4 * 4 + at.run_of_32()) * 4 * Scale::kBits;
    std::uint32_t words[4];
    load_matrices<true>(words, shared_address(at.slabs) + (first_row + row) * kSlabLines +
                                   ((warp_ ^ row / 2) & 3) * 16);
    Result result;
#pragma unroll
    for (int i = 0; i < Scale::kBits / 2; ++i) {
      std::uint32_t pairs[Scale::kPairs];
      Scale::unscaled(Scale::kBits == 8 ? __byte_perm(words[i], 0, 0x3120) : words[i], pairs);
#pragma unroll
      for (int j = 0; j < Scale::kPairs; ++j) {
        const int index = i * Scale::kPairs + j;
        result.slices[index / 4][index % 4] =
            scale_of(at, 16 * warp_ + lane_ / 4 * 2 + j % 2, index / 4)(pairs[j]);
      }
    }
    return result;
  }

  INSTRIDE_DEVICE Result expand_gguf(const Place& at) const {
    constexpr quant::Blocks kBlocks = quant::blocks_of(kFormat);
    constexpr int kPitch = pitch_of(kFormat);
    constexpr bool kShort = kBlocks.elements == 32;
    static_assert(kShort || kBlocks.elements == 64 * kQuarters);
    const unsigned char* first = at.slabs + (16 * warp_ + lane_ / 4) * kPitch +
                                 at.step * step_bytes_of(kFormat) % 16 +
                                 (kShort ? at.run_of_32() * kBlocks.bytes : 0);
    Result result;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const GgufBlock block{first + 8 * second * kPitch, lane_ % 4 * 2};
#pragma unroll
      for (unsigned slice = 0; slice < 2; ++slice) {
        const quant::Position i{kShort ? 0 : at.quarter, (kShort ? 0 : 32 * at.half) + 16 * slice};
        const uint2 pairs = pairs_of(block, i);
        result.slices[slice][second] = pairs.x;
        result.slices[slice][2 + second] = pairs.y;
      }
    }
    return result;
  }

  /// Its lanes are the thread's four elements of a slice.
  struct GgufBlock {
    const unsigned char* first;
    unsigned own;

    INSTRIDE_DEVICE std::uint32_t operator[](unsigned index) const { return first[index]; }

    INSTRIDE_DEVICE std::uint32_t lanes(unsigned index) const {
      const auto* twos = reinterpret_cast<const std::uint16_t*>(first + own + index);
      return twos[0] + twos[4] * 0x10000U;
    }

    INSTRIDE_DEVICE Float16 half(unsigned index) const {
      return *reinterpret_cast<const Float16*>(first + index);
    }

    INSTRIDE_DEVICE float float16(unsigned index) const { return half(index); }
  };

  /// A code becomes a number by taking a byte of a constant, to which it then adds itself.
  static INSTRIDE_DEVICE uint2 pairs_of(const GgufBlock& block, quant::Position i) {
    const std::uint32_t codes = Decoder::codes(block, i);
    if constexpr (std::is_base_of_v<quant::OneStep, Decoder> && !kIsBFloat16<T>) {
      // The step is a float16 too, so one rounding gives the value.
      const auto pair = [&](unsigned picks) {
        const std::uint32_t bits = __byte_perm(codes, 0x64, picks);
        const __half2 sum = __hsub2(reinterpret_cast<const __half2&>(bits),
                                    __float2half2_rn(1024 + Decoder::kZero));
        const __half2 two = __hmul2(sum, __half2half2(block.half(0)));
        return reinterpret_cast<const std::uint32_t&>(two);
      };
      return {pair(0x4140), pair(0x4342)};
    } else {
      constexpr bool kSmall = Decoder::kZero < 128;
      constexpr float kBase = kSmall ? 128 : 32768;
      const quant::Steps steps = Decoder::steps(block, i);
      const float offset = fmaf(steps.step, -(kBase + Decoder::kZero), -steps.minimum);
      const auto value = [&](int lane) {
        const std::uint32_t bits = __byte_perm(
            codes, __float_as_uint(kBase), kSmall ? 0x7044 + 0x100 * lane : 0x7404 + 0x10 * lane);
        return fmaf(__uint_as_float(bits), steps.step, offset);
      };
      return {pack<T>(value(0), value(1)), pack<T>(value(2), value(3))};
    }
  }

  INSTRIDE_DEVICE PairScale<T, Decoder> scale_of(const Place& at, unsigned line, int slice) const {
    const auto scale = at.scales.template at<Decoder>(line, at.run_of_32(), slice);
    return {scale, scale};
  }

  const unsigned warp_, lane_;
};

}  // namespace instride::gemm::sm90
