// Reads and writes a view of any type and layout. Nothing else touches floating-point tensors.
#pragma once

#include <array>

#include "core/elements.hpp"
#include "core/simd.hpp"
#include "core/tensor.hpp"
#include "quant/elements.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

template <int Rank, class... Index>
float read(const Strided<Rank>& view, Index... index) {
  return read_element(view.dtype, view.data, view.offset(index...));
}

template <int Rank, class... Index>
float read_or(float absent, const Strided<Rank>& view, Index... index) {
  return view.present() ? read(view, index...) : absent;
}

template <int Rank, class... Index>
void write(double value, const Strided<Rank>& view, Index... index) {
  write_element(view.dtype, view.data, view.offset(index...), static_cast<float>(value));
}

/// The last axis, at an index of all the others.
template <int Rank, class... Index>
Strided<1> line_of(const Strided<Rank>& view, Index... index) {
  const std::int64_t bytes = view.offset(index...) * element_bytes(view.dtype);
  return {static_cast<std::byte*>(view.data) + bytes, view.dtype, {view.stride[Rank - 1]}};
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
INSTRIDE_ISA_TARGET void read_line(const Strided<1>& line, int count, Real* to) {
  if (line.dtype == DType::bfloat16) {
    widen(line.at<BFloat16>(0), line.stride[0], count, to);
  } else if (line.dtype == DType::float16) {
    widen(line.at<Float16>(0), line.stride[0], count, to);
  } else if (line.dtype == DType::float32) {
    widen(line.at<float>(0), line.stride[0], count, to);
  } else {
    const auto& values = e4m3_values();
    const auto* bytes = line.at<std::uint8_t>(0);
    for (int i = 0; i < count; ++i) to[i] = values[bytes[i * line.stride[0]]];
  }
}

template <class T, class Real>
INSTRIDE_SIMD void narrow(const Real* from, int count, T* __restrict to, std::int64_t stride) {
  for (int i = 0; i < count; ++i) to[i * stride] = T(static_cast<float>(from[i]));
}

template <class Real>
INSTRIDE_ISA_TARGET void write_line(const Strided<1>& line, int count, const Real* from) {
  if (line.dtype == DType::bfloat16) {
    narrow(from, count, line.at<BFloat16>(0), line.stride[0]);
  } else if (line.dtype == DType::float16) {
    narrow(from, count, line.at<Float16>(0), line.stride[0]);
  } else {
    narrow(from, count, line.at<float>(0), line.stride[0]);
  }
}

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
