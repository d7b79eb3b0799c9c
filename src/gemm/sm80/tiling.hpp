// The tiles of the Ampere product kernel.
#pragma once

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm::sm80 {

inline constexpr int kRows = 128;

inline Tiling tiling(const Product& product, const DeviceFacts& device) {
  Tiling tiling{kBlockColumns, kRows, kRows, kRows, kRows, 2 * device.sm_count};
  // Compact rows of such a length are unaligned, and a step waits for their elements. The strides
  // are not asked, so that the layout does not change the bits.
  if (product.depth % 8 != 0) tiling.slowness = 8;
  return tiling;
}

/// One operand's share of a tile. A line is a row of a or a column of b, and each square has 64.
struct Side {
  const Operand& operand;
  const Tile& tile;
  int first_line, second_line;  ///< Of the two squares.
  int line_end;
  int depth_end;  ///< Counted from the tile's origin.
};

INSTRIDE_PORTABLE int depth_end_of(const Schedule& schedule, const Tile& tile) {
  return schedule.split == Split::depth ? tile.first_depth + tile.steps * kStepDepth
                                        : schedule.depth;
}

INSTRIDE_PORTABLE Side side_a(const Work& work, const Tile& tile) {
  return {work.a,
          tile,
          tile.first_row,
          tile.first_row + 64,
          tile.first_row + tile.rows,
          depth_end_of(work.schedule, tile)};
}

INSTRIDE_PORTABLE Side side_b(const Work& work, const Tile& tile) {
  const Matrix& b = work.b.matrix;
  return {work.b,
          tile,
          work.finish.b_column(tile.column, 0),
          work.finish.b_column(tile.column, 1),
          work.b.depth_outer ? b.columns : b.rows,
          depth_end_of(work.schedule, tile)};
}

}  // namespace instride::gemm::sm80
