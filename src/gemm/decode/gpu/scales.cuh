// Scales that are floats, and zero points. They come in any type and layout, so the consumers load
// them from global memory themselves, a step ahead.
#pragma once

#include "gemm/decode/gpu/params.cuh"
#include "quant/dequantize.hpp"

namespace instride::gemm::decode {

template <class Traits>
class FloatScales {
 public:
  INSTRIDE_DEVICE FloatScales(const Params& p, const Offsets& offsets, int step)
      : p_(p), offsets_(offsets) {
    fetch(step);
  }

  /// Starts the loads. A thread whose run lies past K takes the line's last scale.
  INSTRIDE_DEVICE void fetch(int step) {
    const ScaleSource& source = p_.float_scales;
    const unsigned k = min<unsigned>(step * p_.shape.step_k() + offsets_.run * kThreadK, p_.k - 1);
    const int block = static_cast<int>(k / Traits::kBlockElements);
    const int which = Traits::kIsInt4 ? source.blocks_in_scale.divide(block) : block;
    const std::int64_t first = source.scales.index(offsets_.group, 0, which);
    const auto index = [&](int i) { return first + static_cast<int>(offsets_.of_column[i]); };
    quant::load_scale_bits(source.scales.data, source.dtype, index, bits_);
    if constexpr (Traits::kIsInt4) {
      zeros_ = quant::load_zeros(source.zeros, offsets_.group, offsets_.first_column, which);
    }
  }

  /// Of the thread's column `i`, in the step that was last fetched.
  INSTRIDE_DEVICE float scale(int i) const {
    return quant::scale_from_bits(p_.float_scales.dtype, bits_[i]);
  }

  /// The thread's four columns have adjacent nibbles.
  INSTRIDE_DEVICE std::uint32_t zero(int i) const {
    const unsigned first = Traits::nibble_of(offsets_.first_column) & 4;
    return (zeros_ >> 4 * first >> 4 * i & 0xf) + p_.float_scales.zero_offset;
  }

 private:
  const Params& p_;
  const Offsets& offsets_;
  std::uint32_t bits_[4], zeros_ = 0;
};

/// Stands in for those where the scales are in the stage, or there are none.
struct NoScales {
  INSTRIDE_DEVICE NoScales(const Params& /*p*/, const Offsets& /*offsets*/, int /*step*/) {}
  INSTRIDE_DEVICE void fetch(int /*step*/) {}
};

template <class Traits>
using ScalesAhead = std::conditional_t<Traits::kScaleBytes == 4, FloatScales<Traits>, NoScales>;

}  // namespace instride::gemm::decode
