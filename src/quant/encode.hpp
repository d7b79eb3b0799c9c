// What the formats' encoders share.
#pragma once

#include "quant/elements.hpp"

namespace instride::quant {

/// Divides many numbers by one, to the same bits as `/`: with a correctly rounded reciprocal, one
/// step on the exact remainder rounds correctly. A quotient below 2^-100 may be off in its last
/// bits, and an infinite one becomes NaN.
class Divider {
 public:
  Divider() = default;
  /// `divisor` is NaN, or at least 2^-64 with a normal reciprocal.
  INSTRIDE_PORTABLE explicit Divider(float divisor) : divisor_(divisor), reciprocal_(1 / divisor) {}

  /// By an E4M3 number that is positive or 0, which counts as the least.
  static INSTRIDE_PORTABLE Divider by_e4m3(std::uint8_t stored) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    // In this range one Newton step rounds the reciprocal correctly, with no test for the ends.
    Divider by;
    by.divisor_ =
        max_number(__half2float(__nv_cvt_fp8_to_halfraw(stored, __NV_E4M3)), E4M3::kSmallest);
    const float estimate = __fdividef(1, by.divisor_);
    by.reciprocal_ = fmaf(fmaf(-by.divisor_, estimate, 1), estimate, estimate);
    return by;
#else
    return Divider(max_number(E4M3::decode(stored), E4M3::kSmallest));
#endif
  }

  INSTRIDE_PORTABLE float operator()(float dividend) const {
    const float estimate = dividend * reciprocal_;
    // With the remainder negated, a zero keeps its sign.
    return fmaf(-fmaf(estimate, divisor_, -dividend), reciprocal_, estimate);
  }

 private:
  float divisor_ = 1, reciprocal_ = 1;
};

/// Elements are encoded this many at a time.
inline constexpr int kVector = 8;

/// The quants of a vector, the first in the lowest bits: as many bytes as an element has bits.
/// Under a scale that is NaN they are NaN too. E2M1 has no NaN, and the quants of a block that
/// `is_blank` are 0.
template <bool MayBeExtreme = true, class Encoder>
INSTRIDE_PORTABLE std::uint64_t encode_vector(const Encoder& encoder, const float (&x)[kVector]) {
  using Element = typename Encoder::Element;
  const auto scaled = [&](float value) { return encoder.template scaled<MayBeExtreme>(value); };
  if constexpr (Element::kBits == 8) {
    const auto pair = [&](int i) { return Element::encode_pair(scaled(x[i]), scaled(x[i + 1])); };
    return (pair(0) | pair(2) << 16) | std::uint64_t{pair(4) | pair(6) << 16} << 32;
  } else {
    std::uint32_t magnitudes = 0, tops = 0;
    for (int i = kVector - 1; i >= 0; --i) {
      magnitudes = magnitudes * 16 + Element::encode_magnitude(scaled(x[i]));
      tops = tops << 4 | bits_of(x[i]) >> 28;
    }
    return encoder.is_blank() ? 0 : magnitudes | (tops & 0x88888888U);
  }
}

}  // namespace instride::quant
