// A tensor as kernels address it.
#pragma once

#include <instride/core.hpp>

#include "core/portable.hpp"

namespace instride {

/// Strides count elements. Each family names the axes of its own views. Null when absent.
template <int Rank>
struct Strided {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t stride[Rank] = {};

  INSTRIDE_PORTABLE bool present() const { return data != nullptr; }
  INSTRIDE_PORTABLE bool is_float32() const { return dtype == DType::float32; }

  /// Takes indices for the leading axes. None that is used is negative, and unsigned ones multiply
  /// faster on a GPU.
  template <class... Index>
  INSTRIDE_PORTABLE std::int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    int axis = 0;
    std::int64_t sum = 0;
    ((sum += static_cast<unsigned>(index) * stride[axis++]), ...);
    return sum;
  }

  template <class T, class... Index>
  INSTRIDE_PORTABLE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  /// Whether every row starts on a 16-byte boundary. A row runs along the last axis.
  INSTRIDE_PORTABLE bool has_aligned_starts(int element_bytes) const {
    std::int64_t all = 0;
    for (int axis = 0; axis + 1 < Rank; ++axis) all |= stride[axis];
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
           (all & (16 / element_bytes - 1)) == 0;
  }

  /// Whether the rows are contiguous too.
  INSTRIDE_PORTABLE bool has_aligned_rows(int element_bytes) const {
    return stride[Rank - 1] == 1 && has_aligned_starts(element_bytes);
  }
};

}  // namespace instride
