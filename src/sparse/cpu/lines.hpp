// Reads and writes an `Array` of any type and layout. Nothing else touches floating-point tensors.
#pragma once

#include <array>

#include "core/elements.hpp"
#include "core/simd.hpp"
#include "quant/elements.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

inline float read(const Array& array, int row, int head = 0, int column = 0) {
  return read_element(array.dtype, array.data, array.index(row, head, column));
}

inline float read_or(float absent, const Array& array, int row, int head = 0) {
  return array.present() ? read(array, row, head) : absent;
}

inline void write(const Array& array, int row, int head, int column, double value) {
  write_element(array.dtype, array.data, array.index(row, head, column), static_cast<float>(value));
}

inline const std::array<float, 256>& e4m3_values() {
  static const auto values = [] {
    std::array<float, 256> decoded{};
    for (unsigned code = 0; code < decoded.size(); ++code)
      decoded[code] = quant::E4M3::decode(code);
    return decoded;
  }();
  return values;
}

template <class T, class Real>
INSTRIDE_SIMD void widen(const T* __restrict from, std::int64_t stride, int count, Real* to) {
  for (int i = 0; i < count; ++i) to[i] = static_cast<float>(from[i * stride]);
}

/// Reads the first `count` columns.
template <class Real>
INSTRIDE_ISA_TARGET void read_line(const Array& array, int row, int head, int count, Real* to) {
  if (array.dtype == DType::bfloat16) {
    widen(array.at<BFloat16>(row, head), array.column, count, to);
  } else if (array.dtype == DType::float16) {
    widen(array.at<Float16>(row, head), array.column, count, to);
  } else if (array.dtype == DType::float32) {
    widen(array.at<float>(row, head), array.column, count, to);
  } else {
    const auto& values = e4m3_values();
    const auto* codes = array.at<std::uint8_t>(row, head);
    for (int i = 0; i < count; ++i) to[i] = values[codes[i * array.column]];
  }
}

template <class T, class Real>
INSTRIDE_SIMD void narrow(const Real* from, int count, T* __restrict to, std::int64_t stride) {
  for (int i = 0; i < count; ++i) to[i * stride] = T(static_cast<float>(from[i]));
}

template <class Real>
INSTRIDE_ISA_TARGET void write_line(const Array& array, int row, int head, int count,
                                    const Real* from) {
  if (array.dtype == DType::bfloat16) {
    narrow(from, count, array.at<BFloat16>(row, head), array.column);
  } else if (array.dtype == DType::float16) {
    narrow(from, count, array.at<Float16>(row, head), array.column);
  } else {
    narrow(from, count, array.at<float>(row, head), array.column);
  }
}

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
