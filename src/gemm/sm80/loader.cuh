// Copies an operand's two panels of each step, by all of a block's threads.
#pragma once

#include "device/chunk.cuh"
#include "device/copy.cuh"
#include "gemm/sm80/tiling.hpp"

namespace instride::gemm::sm80 {

using namespace device;

inline constexpr int kThreads = 128;

/// What a panel holds past the operand's last line is unspecified: it reaches only results that are
/// not stored.
template <class T>
class Loader {
 public:
  INSTRIDE_DEVICE explicit Loader(const OperandTile& lines) : lines_(lines) {
    const Operand& operand = lines.operand;
    const Tile& tile = lines.tile;
    const int line_end = lines.line_end;
    const Matrix& m = operand.matrix;
    const bool has_ragged_chunk = line_end % 8 != 0 && lines.second_line + 64 > line_end;
    located_ = m.has_aligned_rows() &&
               !(operand.mn_major && (operand.tokens != nullptr || has_ragged_chunk));
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int first = first_line(i / kPasses), row = own_row() + i % kPasses * kRowsAtOnce;
      if (operand.mn_major) {
        const int column = first + 8 * own_chunk();
        sources_[i] = m.at<T>(tile.group, tile.k_origin + row, column < line_end ? column : 0);
      } else {
        const int line = min(first + row, line_end - 1);
        sources_[i] = m.at<T>(tile.group, operand.tokens != nullptr ? operand.tokens[line] : line,
                              8 * own_chunk());
      }
    }
  }

  /// The panels are complete after `finish` and `block_wait_for_copies`.
  INSTRIDE_DEVICE void start(Tile64<T> (&panels)[2], int k) const {
    const Matrix& m = lines_.operand.matrix;
    const int used = lines_.second_line < lines_.line_end ? 2 : 1;
    if (!located_ || k < 0 || k + 64 > lines_.k_end) {
#pragma unroll 1
      for (int i = 0; i < used; ++i) copy_any(panels[i], first_line(i), k);
      return;
    }
    const std::int64_t offset = lines_.operand.mn_major ? k * m.row_stride() : k;
    const std::uint32_t target = panels->address() + panels->offset(own_row(), own_chunk());
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      if (i == kPasses && used == 1) break;
      copy_async(target + i * kRowsAtOnce * kPanelRowBytes, sources_[i] + offset);
    }
  }

  INSTRIDE_DEVICE void finish(Tile64<T> (&/*panels*/)[2], int /*k*/) const {}

 private:
  static constexpr int kRowsAtOnce = kThreads / 8, kPasses = 64 / kRowsAtOnce;

  static INSTRIDE_DEVICE int own_row() { return static_cast<int>(threadIdx.x / 8); }
  static INSTRIDE_DEVICE int own_chunk() { return static_cast<int>(threadIdx.x % 8); }
  INSTRIDE_DEVICE int first_line(int panel) const {
    return panel == 0 ? lines_.first_line : lines_.second_line;
  }

  /// Any layout, and the steps that overhang K.
  INSTRIDE_DEVICE void copy_any(Tile64<T>& panel, int line, int k) const {
    const Matrix& m = lines_.operand.matrix;
    const int* tokens = lines_.operand.tokens;
    const int first_row = lines_.operand.mn_major ? k : line;
    const int row_end = lines_.operand.mn_major ? lines_.k_end : lines_.line_end;
    const int column = lines_.operand.mn_major ? line : k;
    const RowFormat format{column < 0 ? 0 : m.columns - column, m.column_stride(),
                           m.has_aligned_rows()};
    const T* start = m.at<T>(lines_.tile.group, 0, column);
    if (!format.aligned && m.column_stride() == 1 && tokens == nullptr) {
      return copy_unaligned(panel, start + (lines_.tile.k_origin + first_row) * m.row_stride(),
                            m.row_stride(), {-first_row, row_end - first_row}, format.columns);
    }
    block_copy<kThreads>(panel, format, [&](int index) {
      const bool present = first_row + index >= 0 && first_row + index < row_end;
      int row = lines_.tile.k_origin + first_row + index;
      if (present && tokens != nullptr) row = tokens[row];
      return GlobalRow<const T>{start + row * m.row_stride(), present};
    });
  }

  /// Contiguous `rows`, and zeros around them. All of the thread's loads are in flight at once.
  static INSTRIDE_DEVICE void copy_unaligned(Tile64<T>& panel, const T* start, std::int64_t stride,
                                             Range rows, int columns) {
    Chunk<T> chunks[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = own_row() + pass * kRowsAtOnce;
      const int count = row >= rows.begin && row < rows.end ? columns - 8 * own_chunk() : 0;
      const T* first = start + row * stride + 8 * own_chunk();
      chunks[pass] = Chunk<T>::gather(count, [&](int i) { return first + i; });
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int offset = panel.offset(own_row() + pass * kRowsAtOnce, own_chunk());
      reinterpret_cast<Chunk<T>&>(panel.bytes[offset]) = chunks[pass];
    }
  }

  const OperandTile lines_;
  bool located_;
  const T* sources_[2 * kPasses];  ///< The thread's chunks at k = 0, if `located_`.
};

}  // namespace instride::gemm::sm80
