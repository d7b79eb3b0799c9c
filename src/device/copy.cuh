// Fills a SharedTile from any layout, by all of a block's threads, without TMA.
#pragma once

#include "device/tile.cuh"

namespace instride::device {

INSTRIDE_DEVICE void copy_async(std::uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source)
               : "memory");
}

/// Copies `bytes`, at most 16, and fills the rest of the 16 with zeros.
INSTRIDE_DEVICE void copy_async(std::uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

/// The same for a word, of which `bytes` are read.
INSTRIDE_DEVICE void copy_word_async(void* target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(bytes)
               : "memory");
}

/// `source(row)` gives a GlobalRow. Absent rows and columns become 0. The tile is complete after
/// `block_wait_for_copies`.
template <int Threads, class T, int Rows, int Columns, class Source>
INSTRIDE_DEVICE void block_copy(SharedTile<T, Rows, Columns>& tile, const RowFormat& format,
                                Source source) {
  constexpr int kBytes = sizeof(T), kPerChunk = 16 / kBytes;
  using Bits = std::conditional_t<kBytes == 2, std::uint16_t, std::uint8_t>;
  const int own_chunk = static_cast<int>(threadIdx.x % 8);
#pragma unroll 1
  for (int index = static_cast<int>(threadIdx.x / 8); index < Rows; index += Threads / 8) {
    const GlobalRow<const T> row = source(index);
    const int columns = row.present ? format.columns : 0;
    if (format.aligned) {
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        const int column = panel * tile.kPanelWidth + own_chunk * kPerChunk;
        copy_async(tile.address() + tile.offset(index, own_chunk) + panel * tile.kPanelBytes,
                   row.data + column, clamp(kBytes * (columns - column), 0, 16));
      }
      continue;
    }
#pragma unroll 1
    for (int chunk = own_chunk; chunk < Columns / kPerChunk; chunk += 8) {
      auto* target = reinterpret_cast<Bits*>(tile.bytes + tile.offset(index, chunk));
      auto* element =
          reinterpret_cast<const Bits*>(row.data) + kPerChunk * chunk * format.column_stride;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i, element += format.column_stride) {
        target[i] = kPerChunk * chunk + i < columns ? __ldg(element) : Bits{};
      }
    }
  }
}

/// The same for 16-bit rows `row_stride` apart, from row `first_row` of `origin`. Negative rows are
/// absent.
template <int Threads, class T, int Rows, int Columns>
INSTRIDE_DEVICE void block_copy(SharedTile<T, Rows, Columns>& tile, const RowFormat& format,
                                const T* origin, std::int64_t row_stride, int first_row) {
  if (first_row < 0 || !format.aligned || format.columns < Columns) {
    block_copy<Threads>(tile, format, [&](int row) {
      return GlobalRow<const T>{origin + (first_row + row) * row_stride, first_row + row >= 0};
    });
    return;
  }
  constexpr int kRowsAtOnce = Threads / 8;
  static_assert(sizeof(T) == 2 && Rows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
  const int own_row = static_cast<int>(threadIdx.x / 8);
  const int own_chunk = static_cast<int>(threadIdx.x % 8);
  const std::uint32_t target = tile.address() + tile.offset(own_row, own_chunk);
  const T* source =
      origin + static_cast<unsigned>(first_row + own_row) * row_stride + own_chunk * 8;
#pragma unroll
  for (int row = 0; row < Rows; row += kRowsAtOnce, source += kRowsAtOnce * row_stride) {
#pragma unroll
    for (int column = 0; column < Columns; column += kPanelColumns) {
      if (column + kPanelColumns <= Columns || column + own_chunk * 8 < Columns) {
        copy_async(target + tile.offset(row, column / 8), source + column);
      }
    }
  }
}

/// Closes a batch of this thread's copies, and waits for all batches but the last `Pending`.
template <int Pending>
INSTRIDE_DEVICE void wait_for_earlier_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

INSTRIDE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INSTRIDE_DEVICE void block_wait_for_copies() {
  wait_for_copies();
  __syncthreads();
}

}  // namespace instride::device
