// Writes the output rows that belong to no sequence.
#pragma once

#include "attention/gpu/prepare.hpp"
#include "device/numeric.cuh"

namespace instride::attention {

INSTRIDE_DEVICE void warp_clear_row(const GappedOutput& output, int outer, int row) {
  const unsigned lane = device::lane_index();
  const bool in_chunks = output.rows.has_aligned_rows() && output.columns % 8 == 0;
  const unsigned pieces = in_chunks ? output.columns / 8 : output.columns;
#pragma unroll 1
  for (unsigned piece = lane; piece < output.heads * pieces; piece += 32) {
    auto* head = output.rows.at<std::uint16_t>(outer, row, piece / pieces);
    if (in_chunks) {
      reinterpret_cast<uint4*>(head)[piece % pieces] = uint4{};
    } else {
      head[piece % pieces * output.rows.column] = 0;
    }
  }
  if (output.lse.data == nullptr) return;
#pragma unroll 1
  for (int head = lane; head < output.heads; head += 32) {
    *output.lse.at<float>(outer, row, head) = -device::kInfinity;
  }
}

/// The share of warp number `warp` among `warps`. Few gaps are each split between several warps.
INSTRIDE_DEVICE void warp_clear_gaps(const GappedOutput& output, int batch, unsigned warp,
                                     unsigned warps) {
  const Range gaps = Gap::possible(output.side, batch);
  if (gaps.size() == 0) return;
  const unsigned across = lesser<unsigned>(gaps.size(), warps);
  const unsigned down = warps / across;
  if (warp / across >= down) return;
#pragma unroll 1
  for (int index = gaps.begin + warp % across; index < gaps.end; index += across) {
    const Gap gap = Gap::of(output.side, batch, index);
#pragma unroll 1
    for (int row = gap.rows.begin + warp / across; row < gap.rows.end; row += down) {
      warp_clear_row(output, gap.outer, row);
    }
  }
}

}  // namespace instride::attention
