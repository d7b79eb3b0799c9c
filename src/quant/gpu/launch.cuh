// Picks a kernel's instance for the type of the values.
#pragma once

#include "core/compiled.hpp"
#include "device/launch.cuh"
#include "device/numeric.cuh"

namespace instride::quant::gpu {

/// Calls `function<Element>()`. A partial build always has float32.
template <class Function>
Status with_value_type(DType dtype, const Function& function) {
  if (dtype == DType::float32) return function.template operator()<float>();
  return device::with_element_type(dtype, [&]<class Element>() {
    if constexpr (is_compiled(device::kIsBFloat16<Element> ? DType::bfloat16 : DType::float16)) {
      return function.template operator()<Element>();
    } else {
      return left_out();
    }
  });
}

}  // namespace instride::quant::gpu
