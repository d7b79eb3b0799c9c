// Single numbers, chunks, rows and keys of an `Array`, and the end of a row's softmax.
#pragma once

#include "device/chunk.cuh"
#include "device/softmax.cuh"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// Of an array that is float32 or T.
template <class T>
INSTRIDE_DEVICE float read_number(const Array& array, int row, int head = 0, int column = 0) {
  return array.dtype == DType::float32 ? *array.at<const float>(row, head, column)
                                       : static_cast<float>(*array.at<const T>(row, head, column));
}

template <class T>
INSTRIDE_DEVICE void write_number(const Array& array, int row, int head, int column, float value) {
  if (array.dtype == DType::float32) {
    *array.at<float>(row, head, column) = value;
  } else {
    *array.at<T>(row, head, column) = static_cast<T>(value);
  }
}

/// The eight elements from `column` of one head of one row, in any layout.
template <class T>
INSTRIDE_DEVICE device::Chunk<T> read_chunk(const Array& array, int row, int head, int column) {
  const T* first = array.at<const T>(row, head, column);
  if (array.has_aligned_rows()) return device::Chunk<T>::load(first);
  return device::Chunk<T>::gather(8, [&](int i) { return first + i * array.column; });
}

INSTRIDE_PORTABLE device::RowFormat row_format(const Array& array, int columns) {
  return {columns, array.column, array.has_aligned_rows()};
}

/// `Slots::key` in two halves, so that the load can start long before the key is needed.
class PendingKey {
 public:
  static INSTRIDE_DEVICE const unsigned* words_of(const Slots& slots, int row, int slot) {
    return static_cast<const unsigned*>(slots.indices.data) +
           (slots.indices.index(row, 0, slot) << int{slots.indices.dtype == DType::int64});
  }

  INSTRIDE_DEVICE void fetch(const Slots& slots, int row, unsigned slot, unsigned length) {
    const unsigned* words = words_of(slots, row, slot);
    low_ = slot < length ? __ldg(words) : ~0U;
    high_ = slot < length && slots.indices.dtype == DType::int64 ? __ldg(words + 1) : 0;
  }

  INSTRIDE_DEVICE int get(const Slots& slots) const {
    return high_ == 0 && low_ < static_cast<unsigned>(slots.keys) ? static_cast<int>(low_) : -1;
  }

  INSTRIDE_DEVICE bool is_bad(const Slots& slots) const {
    return low_ == static_cast<unsigned>(kBadIndex) &&
           high_ == (slots.indices.dtype == DType::int64 ? ~0U : 0);
  }

 private:
  unsigned low_ = 0, high_ = 0;
};

/// `OnlineSoftmax` needs a positive scale. Any other is applied to the scores beforehand.
INSTRIDE_PORTABLE float softmax_scale(const Attention& p) { return p.scale > 0 ? p.scale : 1; }

/// From a whole warp: writes the lse of one of the thread's two rows, unless its `head` is past the
/// last, and returns the factor on its output. Logits that are all -inf have no softmax, and give
/// NaN if the row `has_keys`.
template <class T>
INSTRIDE_DEVICE float finish_row(const Attention& p, const device::OnlineSoftmax& softmax, int half,
                                 int row, int head, bool has_keys) {
  const device::RowResult result = softmax.finish(half, softmax_scale(p));
  const float fault = has_keys && result.factor == 0 ? kNotANumber : 0;
  if (p.lse.present() && head < p.heads && device::lane_index() % 4 == 0) {
    *p.lse.at<float>(row, head) = result.lse + fault;
  }
  __syncwarp();
  if (!p.sinks.present()) return result.factor + fault;
  const float sink = read_number<T>(p.sinks, 0, min(head, p.heads - 1));
  return softmax.finish(half, softmax_scale(p), sink).factor + fault;
}

}  // namespace instride::sparse
