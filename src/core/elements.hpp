// Single floating-point elements on the host, whose type is known only at run time.
#pragma once

#include <instride/core.hpp>

#include "core/half.hpp"

namespace instride {

inline float read_element(DType dtype, const void* data, std::int64_t index) {
  if (dtype == DType::bfloat16)
    return static_cast<float>(static_cast<const BFloat16*>(data)[index]);
  if (dtype == DType::float16) return static_cast<float>(static_cast<const Float16*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

inline void write_element(DType dtype, void* data, std::int64_t index, float value) {
  if (dtype == DType::bfloat16) {
    static_cast<BFloat16*>(data)[index] = BFloat16(value);
  } else if (dtype == DType::float16) {
    static_cast<Float16*>(data)[index] = Float16(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

}  // namespace instride
