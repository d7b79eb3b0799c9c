// What the loss and the indexer's gradients run over in each row, and reductions over a row.
#pragma once

#include "device/numeric.cuh"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// A row's columns are its slots or, without indices, the keys in its range.
struct Columns {
  Slots slots;
  Ranges ranges;

  INSTRIDE_PORTABLE bool are_slots() const { return slots.indices.present(); }
  INSTRIDE_PORTABLE int width() const { return are_slots() ? slots.count : ranges.keys; }

  INSTRIDE_DEVICE Range of(int row) const {
    return are_slots() ? Range{0, slots.length(row)} : ranges.of(row);
  }

  /// Of the column `offset` past the start of `range`, which is `of(row)`. Negative if it has none.
  INSTRIDE_DEVICE int key(int row, const Range& range, unsigned offset) const {
    if (offset >= range.size()) return -1;
    const int column = range.begin + static_cast<int>(offset);
    return are_slots() ? slots.key(row, column, range.end) : column;
  }

  /// Calls `use(column)` for this thread's share of the row's columns that have a key. Returns
  /// whether one of its other columns is bad.
  template <class Use>
  INSTRIDE_DEVICE bool block_each(int row, Use use) const {
    const Range range = of(row);
    bool bad = false;
    for (unsigned offset = threadIdx.x; offset < range.size(); offset += blockDim.x) {
      const int own = key(row, range, offset);
      if (own >= 0) use(range.begin + static_cast<int>(offset));
      bad |= own == Slots::kBad;
    }
    return bad;
  }

  /// From the whole block, with what `block_each` returned.
  INSTRIDE_DEVICE bool block_is_bad(int row, bool bad_column) const {
    return __syncthreads_or(bad_column) != 0 ||
           (are_slots() ? slots.is_bad(row) : ranges.is_bad(row));
  }
};

/// In shared memory. Every thread of the block makes each call, and all get the same bits.
class BlockReduce {
 public:
  INSTRIDE_DEVICE float sum(float value) {
    return combine(value, [](float a, float b) { return a + b; });
  }

  /// Keeps a NaN.
  INSTRIDE_DEVICE float maximum(float value) {
    return combine(value, [](float a, float b) { return device::at_least(a, b); });
  }

 private:
  template <class Combine>
  INSTRIDE_DEVICE float combine(float value, Combine two) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      value = two(value, __shfl_xor_sync(device::kWholeWarp, value, bit));
    }
    __syncthreads();
    if (device::lane_index() == 0) warps_[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps_[0];
#pragma unroll 1
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = two(value, warps_[warp]);
    return value;
  }

  float warps_[32];
};

}  // namespace instride::sparse
