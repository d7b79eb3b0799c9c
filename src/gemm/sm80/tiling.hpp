// The tiles of the Ampere GEMM kernels.
#pragma once

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm::sm80 {

inline constexpr int kRows = 128;

inline Tiling tiling(const Gemm& gemm, const DeviceFacts& device) {
  Tiling tiling{kBlockColumns, kRows, kRows, kRows, kRows, 2 * device.sm_count};
  // Compact rows of such a length are unaligned, and a step waits for their elements. The strides
  // are not asked, so that the layout does not change the bits.
  if (gemm.k % 8 != 0) tiling.slowness = 8;
  return tiling;
}

/// One operand's share of a tile. A line is a row of a or a column of b, and each panel has 64.
struct OperandTile {
  const Operand& operand;
  const Tile& tile;
  int first_line, second_line;  ///< Of the two panels.
  int line_end;
  int k_end;  ///< Counted from the tile's origin.
};

INSTRIDE_PORTABLE int k_end_of(const Schedule& schedule, const Tile& tile) {
  return schedule.grouping == Grouping::k ? tile.first_k + tile.steps * kStepK : schedule.k;
}

INSTRIDE_PORTABLE OperandTile a_tile_of(const Work& work, const Tile& tile) {
  const int row = tile.first_row;
  return {work.a, tile, row, row + 64, row + tile.rows, k_end_of(work.schedule, tile)};
}

INSTRIDE_PORTABLE OperandTile b_tile_of(const Work& work, const Tile& tile) {
  const int first = work.epilogue.b_column(tile.column, 0);
  const int second = work.epilogue.b_column(tile.column, 1);
  const int end = work.b.mn_major ? work.b.matrix.columns : work.b.matrix.rows;
  return {work.b, tile, first, second, end, k_end_of(work.schedule, tile)};
}

/// Whether `gemm_dequant` has only its slow path for an operand, whatever the strides.
inline bool is_read_by_elements(const quant::Problem& p) {
  return p.converts_scales() || p.tensor_scale.has_halves();
}

}  // namespace instride::gemm::sm80
