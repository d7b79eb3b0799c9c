// Reads and writes views of any layout: single numbers, and tiles of one row's heads.
#pragma once

#include "device/copy.cuh"
#include "device/store.cuh"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// Of a view that is float32 or T.
template <class T, int Rank, class... Index>
INSTRIDE_DEVICE float read_number(const Strided<Rank>& view, Index... index) {
  return view.dtype == DType::float32 ? *view.template at<const float>(index...)
                                      : static_cast<float>(*view.template at<const T>(index...));
}

template <class T, int Rank, class... Index>
INSTRIDE_DEVICE void write_number(float value, const Strided<Rank>& view, Index... index) {
  if (view.dtype == DType::float32) {
    *view.template at<float>(index...) = value;
  } else {
    *view.template at<T>(index...) = static_cast<T>(value);
  }
}

/// Of a 16-bit view.
template <int Rank>
INSTRIDE_PORTABLE device::RowFormat row_format(const Strided<Rank>& view, int columns) {
  return {columns, view.stride[Rank - 1], view.has_aligned_rows(2)};
}

/// Starts to copy a tile of a row's heads. Those that are not `used(head)` become zeros.
template <int Threads, class T, int Heads, int Columns, class Used>
INSTRIDE_DEVICE void block_copy_heads(device::SharedTile<T, Heads, Columns>& tile,
                                      const Strided<3>& view, int columns, int row, int first_head,
                                      Used used) {
  device::block_copy<Threads>(tile, row_format(view, columns), [&](int index) {
    return device::GlobalRow<const T>{view.at<const T>(row, first_head + index),
                                      used(first_head + index)};
  });
}

/// Stores the warp's columns, from `first_column`, of those of its 16 heads that exist.
template <class T, int Columns>
INSTRIDE_DEVICE void warp_store_heads(const device::Accumulator<Columns>& source,
                                      const float (&factors)[2], const Strided<3>& view, int row,
                                      Range heads, int first_column) {
  const auto target = [&](int half) {
    const int head = heads.begin + source.row(half);
    return device::GlobalRow<T>{view.at<T>(row, head, first_column), head < heads.end};
  };
  device::warp_store<T>(source, factors, row_format(view, Columns), target,
                        device::ShuffleTranspose{});
}

}  // namespace instride::sparse
