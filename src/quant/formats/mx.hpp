// The OCP microscaling formats: 32 elements share a scale that is a power of two.
#pragma once

#include "quant/formats/traits.hpp"

namespace instride::quant {

template <class Element>
struct Microscaled : BlockScaled<Element, E8M0, 32> {
  static constexpr bool kCanQuantize = true, kHasLimit = true;

  INSTRIDE_PORTABLE Microscaled(float amax, float /*tensor_scale*/) {
    const std::uint32_t exponent = E8M0::encode_up(amax * (1 / Element::kLargest));
    scale = static_cast<E8M0::Stored>(exponent);
    reciprocal = E8M0::reciprocal(exponent);
  }

  /// The format's largest number that `dtype` holds. A larger element could round up to one that
  /// reads back as infinity.
  static INSTRIDE_PORTABLE float limit(DType dtype) {
    const std::uint32_t largest = bits_of(dtype == DType::float16 ? Binary16::kLargest : FLT_MAX);
    return float_of(largest >> Element::kShift << Element::kShift);
  }

  INSTRIDE_PORTABLE bool is_extreme(DType dtype) const {
    return scale >= E8M0::encode_up(limit(dtype) * (1 / Element::kLargest));
  }

  template <bool MayBeExtreme = true>
  INSTRIDE_PORTABLE float scaled(float x) const {
    return x * reciprocal;
  }
  INSTRIDE_PORTABLE bool is_blank() const { return scale == 255; }

  E8M0::Stored scale;
  float reciprocal;
};

struct Mxfp8 : Microscaled<E4M3> {
  static constexpr Format kFormat = Format::mxfp8;
  static constexpr const char* kName = "mxfp8";
  using Microscaled::Microscaled;
};

struct Mxfp8E5M2 : Microscaled<E5M2> {
  static constexpr Format kFormat = Format::mxfp8_e5m2;
  static constexpr const char* kName = "mxfp8_e5m2";
  using Microscaled::Microscaled;
};

struct Mxfp4 : Microscaled<E2M1> {
  static constexpr Format kFormat = Format::mxfp4;
  static constexpr const char* kName = "mxfp4";
  using Microscaled::Microscaled;
};

}  // namespace instride::quant
