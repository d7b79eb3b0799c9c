// Dequantises b from its slab straight into wgmma's left operand, 32 of K at a time.
#pragma once

#include "device/chunk.cuh"
#include "gemm/sm90/quantized_operand.cuh"
#include "quant/dequantize.hpp"
#include "quant/gpu/convert.cuh"

namespace instride::gemm::sm90 {

/// A warp has 16 lines. A thread has lines g and g + 8 of those, with g = lane / 4, or lines 2g and
/// 2g + 1 if the slabs are stored `Across` K.
template <class T, class Traits, bool Across>
class BDequantizer {
 public:
  using Result = Fragment<T, 32>;
  static constexpr Format kFormat = Traits::kFormat;
  static constexpr unsigned kQuarters = kQuantizedStepK / 64;

  /// `warp` is one of the block's eight.
  INSTRIDE_DEVICE BDequantizer(unsigned warp, unsigned lane) : warp_(warp % 8), lane_(lane) {}

  /// `stage` has the step's two slabs, and then their scales.
  INSTRIDE_DEVICE void begin_step(const unsigned char* stage, unsigned /*step*/) { stage_ = stage; }

  /// One `Half` of the step's 64 elements with the number `quarter`.
  template <unsigned Half>
  INSTRIDE_DEVICE Result dequantize(unsigned quarter) const {
    const auto* scales = stage_ + 2 * kSlabLines * kPitch;
    const Place at{stage_, *reinterpret_cast<const StepScales*>(scales), quarter % kQuarters, Half};
    if constexpr (Across) {
      return dequantize_across(at);
    } else {
      return dequantize_along(at);
    }
  }

 private:
  static constexpr int kPitch = pitch_of(kFormat);

  struct Place {
    const unsigned char* slabs;
    const StepScales& scales;
    unsigned quarter, half;

    INSTRIDE_DEVICE unsigned index_of_32() const { return 2 * quarter + half; }
  };

  INSTRIDE_DEVICE Result dequantize_along(const Place& at) const {
    using Scale = quant::PairScale<T, Traits>;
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
        const auto [words] = Chunk<T>::load(rows + (own ^ 16 * at.index_of_32()));
        const unsigned picks = q * 0x11 + 0x40;
        Scale::unscaled(__byte_perm(__byte_perm(words[0], words[1], picks),
                                    __byte_perm(words[2], words[3], picks), 0x5410),
                        pairs);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const unsigned chunk = 2 * at.index_of_32() + i / 2;
          pairs[i] = quant::halves_of<typename Traits::Element>(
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
  INSTRIDE_DEVICE Result dequantize_across(const Place& at) const {
    using Scale = quant::PairScale<T, Traits>;
    // A thread gets two adjacent rows. With 4 bits it needs two that are four apart, and only two
    // matrices.
    const unsigned row = Scale::kBits == 8 ? lane_ : (lane_ & 8) + lane_ % 8 / 2 + lane_ % 2 * 4;
    const unsigned first_row = (warp_ / 4 * 4 + at.index_of_32()) * 4 * Scale::kBits;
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

  INSTRIDE_DEVICE quant::PairScale<T, Traits> scale_of(const Place& at, unsigned line,
                                                       int slice) const {
    const auto scale = at.scales.template at<Traits>(line, at.index_of_32(), slice);
    return {scale, scale};
  }

  const unsigned warp_, lane_;
  const unsigned char* stage_ = nullptr;
};

}  // namespace instride::gemm::sm90
