// Reads the layout of a view, for the host code of every family.
#pragma once

#include "core/integers.hpp"
#include "core/tensor.hpp"

namespace instride {

/// `size_at`, of an axis that is known to fit an int.
inline int size_of(const Tensor& tensor, int axis) {
  return static_cast<int>(size_at(tensor, axis));
}

/// The last axis of an int32 or int64 tensor.
inline Integers integers_in(const Tensor& tensor) {
  return {data_of(tensor), stride_at(tensor, -1), tensor.dtype == DType::int64};
}

/// The number of elements, if they fill a run of memory from `data` on, in any order of the axes.
/// Only the rank need be valid.
inline std::optional<std::int64_t> dense_count(const Tensor& tensor) {
  if (is_empty(tensor)) return 0;
  std::int64_t count = 1;
  // Each count is larger than the last, so no axis is found twice.
  for (auto left = std::ranges::count_if(shape_of(tensor), [](auto size) { return size > 1; });
       left > 0; --left) {
    int axis = 0;
    while (axis < tensor.rank && (tensor.shape[axis] <= 1 || tensor.strides[axis] != count)) ++axis;
    if (axis == tensor.rank || __builtin_mul_overflow(count, tensor.shape[axis], &count)) {
      return std::nullopt;
    }
  }
  return count;
}

}  // namespace instride
