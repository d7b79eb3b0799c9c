// Recomputes 64 x 64 tiles of S or dP for the kernels around the main passes. Heads go through
// shared memory 64 columns at a time, so one kernel serves every head size.
#pragma once

#include "attention/common/warp_rows.cuh"
#include "device/mma.cuh"

namespace instride::attention::recompute {

/// Each of a block's four warps owns 16 rows.
inline constexpr int kThreads = 128;
inline constexpr int kSide = 64;

template <class T>
struct Panels {
  SharedTile<T, kSide, kPanelColumns> rows, columns;
};

/// Some rows of one head of a sequence.
struct Rows {
  int outer, head;
  Range range;
};

/// accum += a bᵀ, over all their columns. It starts with a block-wide barrier.
template <class T>
INSTRIDE_DEVICE void gemm(Accumulator<kSide> (&accum)[1], Panels<T>& shared, int columns,
                          const Operand& a, const Rows& a_rows, const Operand& b,
                          const Rows& b_rows) {
  for (int first = 0; first < columns; first += kPanelColumns) {
    const auto load = [&](auto& tile, const Operand& operand, const Rows& rows) {
      block_copy<kThreads>(tile, format_of(operand, columns - first), [&](int index) {
        const T* row = operand.at<T>(rows.outer, rows.range.begin + index, rows.head);
        return GlobalRow<const T>{row + first * operand.stride[kColumn], index < rows.range.size()};
      });
    };
    __syncthreads();
    load(shared.rows, a, a_rows);
    load(shared.columns, b, b_rows);
    block_wait_for_copies();
    warp_mma_nt(accum, shared.rows, 16 * warp_index(), shared.columns);
  }
}

}  // namespace instride::attention::recompute
