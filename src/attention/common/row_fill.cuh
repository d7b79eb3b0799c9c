// Writes the output rows that belong to no sequence, and those that bad metadata governs.
#pragma once

#include "attention/common/row_fill.hpp"
#include "attention/common/row_format.cuh"

namespace instride::attention {

/// With zeros and an LSE of -inf, or with ones in every bit, which is NaN in every type.
INSTRIDE_DEVICE void warp_fill_row(const GappedOutput& output, int outer, int row, bool is_nan) {
  const Operand& rows = output.rows;
  const unsigned lane = lane_index(), bits = is_nan ? ~0u : 0u;
  const bool in_chunks = !rows.is_float32() && rows.has_aligned_rows(2) && output.columns % 8 == 0;
  const unsigned items = in_chunks ? output.columns / 8 : output.columns;
#pragma unroll 1
  for (unsigned item = lane; item < output.heads * items; item += 32) {
    const unsigned head = item / items, own = item % items;
    if (in_chunks) {
      reinterpret_cast<uint4*>(rows.at<std::uint16_t>(outer, row, head))[own] = {bits, bits, bits,
                                                                                 bits};
    } else if (rows.is_float32()) {
      rows.at<unsigned>(outer, row, head)[own * rows.stride[kColumn]] = bits;
    } else {
      rows.at<std::uint16_t>(outer, row, head)[own * rows.stride[kColumn]] = bits;
    }
  }
  if (!output.lse.present()) return;
#pragma unroll 1
  for (int head = lane; head < output.heads; head += 32) {
    *output.lse.at<unsigned>(outer, row, head) = __float_as_uint(-kInfinity) | bits;
  }
}

/// The share of warp number `warp` among `warps`. If gaps are few, several warps share each.
INSTRIDE_DEVICE void warp_clear_gaps(const Problem& problem, const GappedOutput& output,
                                     unsigned warp, unsigned warps) {
  const Side& side = output.side(problem);
  const Range gaps = Gap::possible(side, problem.batch);
  if (gaps.size() == 0) return;
  const unsigned across = min<unsigned>(gaps.size(), warps);
  const unsigned down = warps / across;
  if (warp / across >= down) return;
#pragma unroll 1
  for (int index = gaps.begin + warp % across; index < gaps.end; index += across) {
    const Gap gap = Gap::of(side, problem.batch, index);
#pragma unroll 1
    for (int row = gap.rows.begin + warp / across; row < gap.rows.end; row += down) {
      warp_fill_row(output, gap.outer, row, false);
    }
  }
}

/// In a call with faults, takes the place of `warp_clear_gaps` or follows it.
INSTRIDE_DEVICE void warp_mark_faults(const Problem& problem, const Faults& faults,
                                      const GappedOutput& output, int warp, int warps) {
  faults.for_each_gap(problem, output.of_keys, [&](const Gap& gap, bool is_nan) {
#pragma unroll 1
    for (int row = gap.rows.begin + warp; row < gap.rows.end; row += warps) {
      warp_fill_row(output, gap.outer, row, is_nan);
    }
  });
}

/// Also a barrier for the block. What it reads stays in L1 for the schedule.
INSTRIDE_DEVICE bool block_finds_fault(const Problem& problem) {
  return __syncthreads_or(Faults::any_among(problem, threadIdx.x, blockDim.x)) != 0;
}

}  // namespace instride::attention
