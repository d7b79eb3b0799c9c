// Part of one row, as the steps after the main loop work on it.
#pragma once

#include <algorithm>
#include <numeric>

#include "gemm/cpu/load.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// Arithmetic covers whole vectors, so that a column's result does not depend on where its tile
/// ends. Lanes past the last column are never stored.
template <class Real>
class Line {
 public:
  using Vector = typename Simd<Real>::Vector;

  static int vectors(int columns) { return ceil_div(columns, Simd<Real>::kLanes); }

  Real* values() { return reinterpret_cast<Real*>(vectors_); }
  const Real* values() const { return reinterpret_cast<const Real*>(vectors_); }
  Vector& operator[](int vector) { return vectors_[vector]; }
  const Vector& operator[](int vector) const { return vectors_[vector]; }

  void fill(Real value) { std::fill_n(values(), kTileColumns, value); }

  /// An absent matrix reads as 0.
  INSTRIDE_ISA_TARGET void read(const Matrix& matrix, int group, int row, Range columns) {
    if (matrix.present()) {
      load({matrix, group}, {row, row + 1}, columns, Panels<Real>::row_major(vectors_, 0));
    } else {
      for (int i = 0; i < vectors(columns.size()); ++i) vectors_[i] = Vector{};
    }
  }

  /// Does nothing to an absent matrix.
  void write(const Matrix& matrix, int group, int row, Range columns) const {
    if (!matrix.present()) return;
    if (matrix.dtype == DType::bfloat16) {
      narrow(matrix.at<BFloat16>(group, row, columns.begin), matrix.column_stride(),
             columns.size());
    } else if (matrix.dtype == DType::float16) {
      narrow(matrix.at<Float16>(group, row, columns.begin), matrix.column_stride(), columns.size());
    } else {
      narrow(matrix.at<float>(group, row, columns.begin), matrix.column_stride(), columns.size());
    }
  }

  void round_to(DType dtype, int columns) {
    alignas(float) std::byte memory[kTileColumns * sizeof(float)];
    const Matrix rounded{{memory, dtype, {0, 0, 1}}, 1, columns};
    write(rounded, 0, 0, {0, columns});
    read(rounded, 0, 0, {0, columns});
  }

  INSTRIDE_ISA_TARGET double dot(const Line& other, int columns) const {
    constexpr int kSums = 8;
    double sums[kSums] = {};
    int column = 0;
    for (; column + kSums <= columns; column += kSums) {
      for (int i = 0; i < kSums; ++i) {
        sums[i] += double{values()[column + i]} * other.values()[column + i];
      }
    }
    for (; column < columns; ++column) sums[0] += double{values()[column]} * other.values()[column];
    return std::accumulate(sums, sums + kSums, 0.0);
  }

 private:
  template <class T>
  INSTRIDE_ISA_TARGET void narrow(T* __restrict to, std::int64_t stride, int count) const {
    const Real* from = values();
    for (int i = 0; i < count; ++i) to[i * stride] = T(static_cast<float>(from[i]));
  }

  Vector vectors_[kTileColumns / Simd<Real>::kLanes] = {};
};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
