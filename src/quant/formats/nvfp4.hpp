// NVFP4: 16 elements share an E4M3 scale, and a tensor scale brings those into E4M3's range.
#pragma once

#include "quant/encode.hpp"
#include "quant/formats/traits.hpp"

namespace instride::quant {

struct Nvfp4 : BlockScaled<E2M1, E4M3, 16> {
  static constexpr Format kFormat = Format::nvfp4;
  static constexpr const char* kName = "nvfp4";
  static constexpr bool kCanQuantize = true, kHasTensorScale = true;
  static constexpr Scale kNan = 0x7f;
  static constexpr float kLargest = E2M1::kLargest * E4M3::kLargest;

  static INSTRIDE_PORTABLE float tensor_scale_for(float amax) {
    return amax == 0 ? 1 : min_number(kLargest / amax, FLT_MAX);
  }

  INSTRIDE_PORTABLE Nvfp4(float amax, float of_tensor) : tensor_scale(of_tensor) {
    const float wanted = Divider(E2M1::kLargest)(min_number(amax * of_tensor, kLargest));
    scale = amax <= FLT_MAX ? static_cast<Scale>(E4M3::encode_pair(wanted, 0)) : kNan;
    by_scale = Divider::by_e4m3(scale);
  }

  INSTRIDE_PORTABLE bool is_extreme(DType /*dtype*/) const { return false; }

  /// An overflow gives NaN, which saturates in E2M1.
  template <bool MayBeExtreme = true>
  INSTRIDE_PORTABLE float scaled(float x) const {
    return by_scale(x * tensor_scale);
  }
  INSTRIDE_PORTABLE bool is_blank() const { return scale == 0 || scale == kNan; }

  Scale scale;
  float tensor_scale;
  Divider by_scale;
};

/// As NVIDIA's Model Optimizer stores it: the tensor scale multiplies each block's scale.
struct Nvfp4ModelOpt : BlockScaled<E2M1, E4M3, 16> {
  static constexpr Format kFormat = Format::nvfp4_modelopt;
  static constexpr const char* kName = "nvfp4_modelopt";
  static constexpr bool kHasTensorScale = true;
  using ReadAs = Nvfp4;
};

}  // namespace instride::quant
