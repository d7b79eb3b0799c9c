// The formats that keep their scales apart from their data: how a block is made, and read.
//
// A encoder is made from a block's largest magnitude. It then holds the block's `scale`, and
// `scaled` gives what is cast for each element. `S` is nvfp4's tensor scale, which the others
// ignore.
//
// The magnitude is NaN or infinite if any element is, and the scale is then NaN.
#pragma once

#include <cfloat>

#include "quant/elements.hpp"
#include "quant/formats/list.hpp"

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
  static INSTRIDE_PORTABLE Divider by_e4m3(std::uint8_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    // In this range one Newton step rounds the reciprocal correctly, with no test for the ends.
    Divider by;
    by.divisor_ =
        max_number(__half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)), E4M3::kSmallest);
    const float estimate = __fdividef(1, by.divisor_);
    by.reciprocal_ = fmaf(fmaf(-by.divisor_, estimate, 1), estimate, estimate);
    return by;
#else
    return Divider(max_number(E4M3::decode(code), E4M3::kSmallest));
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

template <Format F, class ElementType>
struct Microscaled {
  using Element = ElementType;
  using Scale = std::uint8_t;
  static constexpr Format kFormat = F;
  static constexpr bool kHasLimit = true;

  INSTRIDE_PORTABLE Microscaled(float maximum, float /*S*/) {
    const std::uint32_t code = E8M0::encode_up(maximum * (1 / Element::kLargest));
    scale = static_cast<Scale>(code);
    factor = E8M0::reciprocal(code);
  }

  /// The format's largest number that `dtype` holds. An element must be limited to it before it is
  /// `scaled`, or it could round up to one that reads back as infinity.
  static INSTRIDE_PORTABLE float limit(DType dtype) {
    const std::uint32_t largest = bits_of(dtype == DType::float16 ? Binary16::kLargest : FLT_MAX);
    return float_of(largest >> Element::kShift << Element::kShift);
  }

  INSTRIDE_PORTABLE float scaled(float x) const { return x * factor; }
  INSTRIDE_PORTABLE bool is_blank() const { return scale == 255; }

  static INSTRIDE_PORTABLE float decode(std::uint32_t code, Scale scale, float /*S*/) {
    return Element::decode(code) * E8M0::decode(scale);
  }

  Scale scale;
  float factor;
};

using Mxfp8 = Microscaled<Format::mxfp8, E4M3>;
using Mxfp8E5M2 = Microscaled<Format::mxfp8_e5m2, E5M2>;
using Mxfp4 = Microscaled<Format::mxfp4, E2M1>;

struct Nvfp4 {
  using Element = E2M1;
  using Scale = std::uint8_t;
  static constexpr Format kFormat = Format::nvfp4;
  static constexpr bool kHasLimit = false;
  static constexpr Scale kNan = 0x7f;
  static constexpr float kLargest = E2M1::kLargest * E4M3::kLargest;

  /// S, from the tensor's largest finite magnitude.
  static INSTRIDE_PORTABLE float tensor_scale_for(float maximum) {
    return maximum == 0 ? 1 : min_number(kLargest / maximum, FLT_MAX);
  }

  INSTRIDE_PORTABLE Nvfp4(float maximum, float S) : tensor_scale(S) {
    const float wanted = Divider(E2M1::kLargest)(min_number(maximum * S, kLargest));
    scale = maximum <= FLT_MAX ? static_cast<Scale>(E4M3::encode_pair(wanted, 0)) : kNan;
    by_scale = Divider::by_e4m3(scale);
  }

  /// An overflow gives NaN, which saturates in E2M1.
  INSTRIDE_PORTABLE float scaled(float x) const { return by_scale(x * tensor_scale); }
  INSTRIDE_PORTABLE bool is_blank() const { return scale == 0 || scale == kNan; }

  static INSTRIDE_PORTABLE float decode(std::uint32_t code, Scale scale, float S) {
    return E2M1::decode(code) * E4M3::decode(scale) / S;
  }

  Scale scale;
  float tensor_scale;
  Divider by_scale;
};

struct Fp8Block {
  using Element = E4M3;
  using Scale = float;
  static constexpr Format kFormat = Format::fp8_block;
  static constexpr bool kHasLimit = false;

  INSTRIDE_PORTABLE Fp8Block(float maximum, float /*S*/)
      : scale(maximum <= FLT_MAX ? max_number(maximum / E4M3::kLargest, FLT_MIN)
                                 : float_of(kNanBits)),
        lift(scale < 0x1p-64F ? 0x1p64F : 1),
        by_scale(scale * lift) {}

  INSTRIDE_PORTABLE float scaled(float x) const { return by_scale(x * lift); }

  static INSTRIDE_PORTABLE float decode(std::uint32_t code, Scale scale, float /*S*/) {
    return E4M3::decode(code) * scale;
  }

  Scale scale;
  float lift;  ///< Keeps the remainder of a division by a tiny scale from underflowing.
  Divider by_scale;
};

/// Elements are encoded this many at a time.
inline constexpr int kVector = 8;

/// The quants of a run, the first in the lowest bits: as many bytes as an element has bits.
/// Under a scale that is NaN they are NaN too. E2M1 has no NaN, and the quants of a block that
/// `is_blank` are 0.
template <class Encoder>
INSTRIDE_PORTABLE std::uint64_t encode_vector(const Encoder& encoder, const float (&x)[kVector]) {
  using Element = typename Encoder::Element;
  if constexpr (Element::kBits == 8) {
    const auto pair = [&](int i) {
      return Element::encode_pair(encoder.scaled(x[i]), encoder.scaled(x[i + 1]));
    };
    return (pair(0) | pair(2) << 16) | std::uint64_t{pair(4) | pair(6) << 16} << 32;
  } else {
    std::uint32_t magnitudes = 0, tops = 0;
    for (int i = kVector - 1; i >= 0; --i) {
      magnitudes = magnitudes * 16 + Element::encode_magnitude(encoder.scaled(x[i]));
      tops = tops << 4 | bits_of(x[i]) >> 28;
    }
    return encoder.is_blank() ? 0 : magnitudes | (tops & 0x88888888U);
  }
}

/// Calls `function<Encoder>()`, for a format that is not GGUF's.
template <class Function>
auto with_encoder(Format format, const Function& function) {
  if (format == Format::mxfp8) return function.template operator()<Mxfp8>();
  if (format == Format::mxfp8_e5m2) return function.template operator()<Mxfp8E5M2>();
  if (format == Format::mxfp4) return function.template operator()<Mxfp4>();
  if (format == Format::nvfp4) return function.template operator()<Nvfp4>();
  return function.template operator()<Fp8Block>();
}

}  // namespace instride::quant
