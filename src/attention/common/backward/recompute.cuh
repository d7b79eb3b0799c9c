// Recomputes 64 x 64 products for the kernels around the main passes. Heads go through shared
// memory 64 columns at a time, so one kernel serves every head size.
#pragma once

#include "attention/common/warp_rows.cuh"
#include "device/mma.cuh"

namespace instride::attention::recompute {

using namespace device;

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

/// The product of two operands' rows, over all their columns. It starts with a block-wide barrier.
template <class T>
INSTRIDE_DEVICE void multiply(Accumulator<kSide> (&product)[1], Panels<T>& shared, int columns,
                              const Operand& left, const Rows& left_rows, const Operand& right,
                              const Rows& right_rows) {
  for (int first = 0; first < columns; first += kPanelColumns) {
    const auto load = [&](auto& tile, const Operand& operand, const Rows& rows) {
      block_copy<kThreads>(tile, format_of(operand, columns - first), [&](int index) {
        const T* row = operand.at<T>(rows.outer, rows.range.begin + index, rows.head);
        return GlobalRow<const T>{row + first * operand.column, index < rows.range.size()};
      });
    };
    __syncthreads();
    load(shared.rows, left, left_rows);
    load(shared.columns, right, right_rows);
    block_wait_for_copies();
    warp_mma_nt(product, shared.rows, 16 * warp_index(), shared.columns);
  }
}

}  // namespace instride::attention::recompute
