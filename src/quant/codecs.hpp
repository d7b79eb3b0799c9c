// The formats that keep their scales apart from their data: how a block is made, and read.
//
// A codec is made from a block's largest magnitude. It then holds the block's `scale`, and `scaled`
// gives what is cast for each element. `S` is nvfp4's tensor scale, which the others ignore.
#pragma once

#include <cfloat>

#include "quant/elements.hpp"
#include "quant/formats.hpp"

namespace instride::quant {

/// Divides many numbers by one, to the same bits as `/`: with a correctly rounded reciprocal, one
/// step on the exact remainder rounds correctly. A quotient below 2^-100 may be off in its last
/// bits, and an infinite one becomes NaN.
class Divider {
 public:
  Divider() = default;
  /// `divisor` is positive, and either infinite or normal with a normal reciprocal.
  INSTRIDE_PORTABLE explicit Divider(float divisor)
      : divisor_(divisor > FLT_MAX ? 0 : divisor), reciprocal_(1 / divisor) {}

  /// By an E4M3 number that is positive or 0, which counts as the least.
  static INSTRIDE_PORTABLE Divider by_e4m3(std::uint8_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    // In this range one Newton step rounds the reciprocal correctly, with no test for the ends.
    Divider by;
    by.divisor_ = raised(__half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)), E4M3::kSmallest);
    const float estimate = __fdividef(1, by.divisor_);
    by.reciprocal_ = fmaf(fmaf(-by.divisor_, estimate, 1), estimate, estimate);
    return by;
#else
    return Divider(raised(E4M3::decode(code), E4M3::kSmallest));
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

  INSTRIDE_PORTABLE Microscaled(float maximum, float /*S*/) {
    const std::uint32_t code = E8M0::encode_up(maximum * (1 / Element::kLargest));
    scale = static_cast<Scale>(code);
    factor = E8M0::decode(254 - code);
  }

  INSTRIDE_PORTABLE float scaled(float x) const { return x * factor; }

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
  static constexpr float kLargest = E2M1::kLargest * E4M3::kLargest;

  /// S, from the tensor's largest magnitude.
  static INSTRIDE_PORTABLE float tensor_scale_for(float maximum) {
    if (maximum == 0 || maximum > FLT_MAX) return 1;
    return capped(kLargest / maximum, FLT_MAX);
  }

  INSTRIDE_PORTABLE Nvfp4(float maximum, float S) : tensor_scale(S) {
    const float wanted = Divider(E2M1::kLargest)(capped(maximum * S, kLargest));
    scale = static_cast<Scale>(E4M3::encode_pair(wanted, 0));
    by_scale = Divider::by_e4m3(scale);
  }

  /// An overflow gives NaN, which saturates in E2M1.
  INSTRIDE_PORTABLE float scaled(float x) const { return by_scale(x * tensor_scale); }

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

  INSTRIDE_PORTABLE Fp8Block(float maximum, float /*S*/)
      : scale(raised(maximum, 1e-4F) / E4M3::kLargest), by_scale(scale) {}

  INSTRIDE_PORTABLE float scaled(float x) const { return by_scale(x); }

  static INSTRIDE_PORTABLE float decode(std::uint32_t code, Scale scale, float /*S*/) {
    return E4M3::decode(code) * scale;
  }

  Scale scale;
  Divider by_scale;
};

/// Elements are encoded this many at a time.
inline constexpr int kRun = 8;

/// The codes of a run, the first in the lowest bits: as many bytes as an element has bits.
template <class Codec>
INSTRIDE_PORTABLE std::uint64_t encode_run(const Codec& codec, const float (&x)[kRun]) {
  using Element = typename Codec::Element;
  if constexpr (Element::kBits == 8) {
    const auto pair = [&](int i) {
      return Element::encode_pair(codec.scaled(x[i]), codec.scaled(x[i + 1]));
    };
    return (pair(0) | pair(2) << 16) | std::uint64_t{pair(4) | pair(6) << 16} << 32;
  } else {
    std::uint32_t magnitudes = 0, tops = 0;
    for (int i = kRun - 1; i >= 0; --i) {
      magnitudes = magnitudes * 16 + Element::encode_magnitude(codec.scaled(x[i]));
      tops = tops << 4 | bits_of(capped(x[i], 1)) >> 28;  // NaN counts as positive.
    }
    const bool is_zero = Codec::kFormat == Format::nvfp4 && codec.scale == 0;
    return is_zero ? 0 : magnitudes | (tops & 0x88888888U);
  }
}

/// Calls `function<Codec>()`, for a format that is not GGUF's.
template <class Function>
auto with_codec(Format format, const Function& function) {
  if (format == Format::mxfp8) return function.template operator()<Mxfp8>();
  if (format == Format::mxfp8_e5m2) return function.template operator()<Mxfp8E5M2>();
  if (format == Format::mxfp4) return function.template operator()<Mxfp4>();
  if (format == Format::nvfp4) return function.template operator()<Nvfp4>();
  return function.template operator()<Fp8Block>();
}

}  // namespace instride::quant
