// Copies an operand's two squares of each step, by all of a block's threads.
#pragma once

#include "device/copy.cuh"
#include "gemm/gpu/work.hpp"

namespace instride::gemm::sm80 {

using namespace device;

inline constexpr int kThreads = 128;

/// A line is a row of a or a column of b. What a square holds past `line_end` is unspecified: it
/// reaches only results that are not stored.
template <class T>
class Loader {
 public:
  INSTRIDE_DEVICE Loader(const Operand& operand, const Tile& tile, int2 first_lines, int line_end)
      : operand_(operand), tile_(tile), first_lines_(first_lines), line_end_(line_end) {
    const Matrix& m = operand.matrix;
    const bool has_ragged_chunk = line_end % 8 != 0 && first_lines.y + 64 > line_end;
    located_ = m.has_aligned_rows() &&
               !(operand.depth_outer && (operand.tokens != nullptr || has_ragged_chunk));
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int first = first_line(i / kPasses), row = own_row() + i % kPasses * kRowsAtOnce;
      if (operand.depth_outer) {
        const int column = first + 8 * own_chunk();
        sources_[i] = m.at<T>(tile.group, tile.depth_origin + row, column < line_end ? column : 0);
      } else {
        const int line = lesser(first + row, line_end - 1);
        sources_[i] = m.at<T>(tile.group, operand.tokens != nullptr ? operand.tokens[line] : line,
                              8 * own_chunk());
      }
    }
  }

  INSTRIDE_DEVICE void operator()(Square<T> (&squares)[2], int depth) const {
    const Matrix& m = operand_.matrix;
    const int used = first_lines_.y < line_end_ ? 2 : 1;
    if (!located_ || depth < 0 || depth + 64 > (operand_.depth_outer ? m.rows : m.columns)) {
#pragma unroll 1
      for (int i = 0; i < used; ++i) copy_any(squares[i], first_line(i), depth);
      return;
    }
    const std::int64_t offset = operand_.depth_outer ? depth * m.row : depth;
    const std::uint32_t target = squares->address() + squares->offset(own_row(), own_chunk());
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      if (i == kPasses && used == 1) break;
      copy_async(target + i * kRowsAtOnce * kPanelRowBytes, sources_[i] + offset);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / 8, kPasses = 64 / kRowsAtOnce;

  static INSTRIDE_DEVICE int own_row() { return static_cast<int>(threadIdx.x / 8); }
  static INSTRIDE_DEVICE int own_chunk() { return static_cast<int>(threadIdx.x % 8); }
  INSTRIDE_DEVICE int first_line(int square) const {
    return square == 0 ? first_lines_.x : first_lines_.y;
  }

  /// Any layout, and the steps that overhang the depth.
  INSTRIDE_DEVICE void copy_any(Square<T>& square, int line, int depth) const {
    const Matrix& m = operand_.matrix;
    const int* tokens = operand_.tokens;
    const int first_row = operand_.depth_outer ? depth : line;
    const int row_end = !operand_.depth_outer ? line_end_ : tokens != nullptr ? depth + 64 : m.rows;
    const int column = operand_.depth_outer ? line : depth;
    const RowFormat format{column < 0 ? 0 : m.columns - column, m.column, m.has_aligned_rows()};
    const T* start = m.at<T>(tile_.group, 0, column);
    block_copy<kThreads>(square, format, [&](int index) {
      const bool present = first_row + index >= 0 && first_row + index < row_end;
      int row = tile_.depth_origin + first_row + index;
      if (present && tokens != nullptr) row = tokens[row];
      return GlobalRow<const T>{start + row * m.row, present};
    });
  }

  const Operand& operand_;
  const Tile& tile_;
  const int2 first_lines_;
  const int line_end_;
  bool located_;
  const T* sources_[2 * kPasses];  ///< The thread's chunks at depth 0, if `located_`.
};

}  // namespace instride::gemm::sm80
