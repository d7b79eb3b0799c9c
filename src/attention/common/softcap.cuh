// Softcap: logit = cap * tanh(scale * score / cap).
#pragma once

#include "device/numeric.cuh"

namespace instride::attention {

struct Softcap {
  float cap;  ///< 0 is off.

  INSTRIDE_DEVICE bool on() const { return cap > 0.0f; }

  /// What a score is multiplied by before `logit`.
  INSTRIDE_DEVICE float inner_scale(float scale) const { return __fdividef(scale, cap); }

  /// `gradient`, if given, is multiplied by tanh's derivative.
  INSTRIDE_DEVICE float logit(float inner, float* gradient = nullptr) const {
    const float squashed = device::fast_tanh(inner);
    if (gradient != nullptr) *gradient *= fmaf(-squashed, squashed, 1.0f);
    return cap * squashed;
  }
};

}  // namespace instride::attention
