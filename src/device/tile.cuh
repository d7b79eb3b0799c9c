// Tiles in shared memory and in registers. mma.sync and wgmma use the same ones.
#pragma once

#include "core/portable.hpp"
#include "device/numeric.cuh"

namespace instride::device {

INSTRIDE_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// How the rows of a matrix lie in global memory.
struct RowFormat {
  int columns;
  std::int64_t column_stride;
  bool aligned;  ///< Rows are contiguous and start on 16-byte boundaries.
};

/// One such row. The address of a row that is not `present` is never used.
template <class T>
struct GlobalRow {
  T* data;
  bool present;
};

inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelColumns = 64;  ///< Of a 16-bit type.

/// A slice is the part of K that one mma or wgmma instruction takes: 32 bytes.
template <class T>
inline constexpr int kSliceColumns = 32 / sizeof(T);

/// Elements in panels of 128 bytes a row, with TMA's 128-byte swizzle: in each row of a panel the
/// 16-byte chunks are permuted by the row's low three bits.
template <class T, int Rows, int Columns>
struct alignas(1024) SharedTile {
  static_assert(Rows % 8 == 0 && Columns % kSliceColumns<T> == 0);
  using Element = T;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kPanelWidth = kPanelRowBytes / sizeof(T);
  static constexpr int kPanels = ceil_div(Columns, kPanelWidth);
  static constexpr int kPanelBytes = Rows * kPanelRowBytes;

  unsigned char bytes[kPanels * kPanelBytes];

  INSTRIDE_DEVICE std::uint32_t address() const { return shared_address(bytes); }

  /// The `index`-th run of `Width` columns, as a tile.
  template <int Width>
  INSTRIDE_DEVICE const SharedTile<T, Rows, Width>& part(int index) const {
    static_assert(Width == Columns || Width % kPanelWidth == 0);
    return reinterpret_cast<const SharedTile<T, Rows, Width>*>(bytes)[index];
  }

  /// The byte offset of a row's `chunk`-th 16 bytes.
  static INSTRIDE_DEVICE int offset(int row, int chunk) {
    return chunk / 8 * kPanelBytes + row * kPanelRowBytes + ((chunk ^ row) & 7) * 16;
  }
};

/// One panel of 64 rows: the unit in which a GEMM's operands are held, in either major order.
template <class T>
using Tile64 = SharedTile<T, 64, kPanelRowBytes / sizeof(T)>;

/// A warp's 16 rows of float32 results. A thread holds rows `row(0)` and `row(1)`, and in each of
/// them `kPerRow` entries, at rising columns.
template <int Columns>
struct Accumulator {
  static constexpr int kPerRow = Columns / 4;

  float values[2 * kPerRow];

  static INSTRIDE_DEVICE int row(int half) { return lane_index() / 4 + 8 * half; }
  static INSTRIDE_DEVICE int column(int entry) { return lane_index() % 4 * 2 + column_step(entry); }
  /// How far an entry lies from the thread's first.
  static INSTRIDE_DEVICE int column_step(int entry) { return entry / 2 * 8 + entry % 2; }

  /// How many of this thread's entries lie left of `bound`, were the row endless both ways.
  static INSTRIDE_DEVICE int entries_before(int bound) {
    return ((bound - column(0) + 7) >> 3) + ((bound - column(0) + 6) >> 3);
  }

  INSTRIDE_DEVICE float& at(int half, int entry) { return values[index(half, entry)]; }
  INSTRIDE_DEVICE float at(int half, int entry) const { return values[index(half, entry)]; }

  /// The thread's entries of the eight columns from 8 * `index`.
  INSTRIDE_DEVICE void set_four(int index, const float4& four) {
    values[4 * index] = four.x;
    values[4 * index + 1] = four.y;
    values[4 * index + 2] = four.z;
    values[4 * index + 3] = four.w;
  }

  template <int Width>
  INSTRIDE_DEVICE Accumulator<Width>& first_columns() {
    static_assert(Width <= Columns);
    return reinterpret_cast<Accumulator<Width>&>(*this);
  }

  INSTRIDE_DEVICE void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * kPerRow; ++i) values[i] *= factors[i / 2 % 2];
  }

 private:
  static INSTRIDE_DEVICE int index(int half, int entry) {
    return entry / 2 * 4 + half * 2 + entry % 2;
  }
};

/// Where a column goes if each thread's four entries of a row and slice are to lie side by side.
INSTRIDE_PORTABLE int place_by_thread(int column) {
  return (column & ~14) | (column & 6) * 2 | (column & 8) / 4;
}

/// A warp's 16 rows of operand A, in registers.
template <class T, int Columns>
struct Fragment {
  using Element = T;
  static constexpr int kSlices = Columns / kSliceColumns<T>;

  std::uint32_t slices[kSlices][4];

  INSTRIDE_DEVICE auto& slice(int index) const { return slices[index]; }

  INSTRIDE_DEVICE void round_from(const Accumulator<Columns>& source) {
    static_assert(sizeof(T) == 2);
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) {
      slices[i / 4][i % 4] = pack<T>(source.values[2 * i], source.values[2 * i + 1]);
    }
  }
};

/// Which operand of an M x K by K x N GEMM a tile holds, and which axis runs along its rows.
enum class Role { a_k_major, a_m_major, b_k_major, b_n_major };

/// This lane's address for ldmatrix or stmatrix on the 16 x 16 block at (`first_row`, 16 *
/// `slice`).
template <Role As, class Shared>
INSTRIDE_DEVICE std::uint32_t block_address(const Shared& tile, int first_row, int slice) {
  const int lane = lane_index();
  const int own = As == Role::b_k_major || As == Role::a_m_major
                      ? Shared::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2)
                      : Shared::offset(lane % 16, lane / 16);
  // A lane's own offset, an xor and a constant, so that few addresses stay in registers.
  return tile.address() + (own ^ (slice % 4 * 32)) + slice / 4 * Shared::kPanelBytes +
         first_row * kPanelRowBytes;
}

/// Loads four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed>
INSTRIDE_DEVICE void load_matrices(std::uint32_t (&words)[4], std::uint32_t address) {
#define INSTRIDE_LDMATRIX(form)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (Transposed) {
    INSTRIDE_LDMATRIX(".trans");
  } else {
    INSTRIDE_LDMATRIX("");
  }
#undef INSTRIDE_LDMATRIX
}

/// Loads the block of `block_address` as a slice of a Fragment, or as two B operands of 8
/// columns in two words each.
template <Role As, class Shared>
INSTRIDE_DEVICE void warp_load_block(std::uint32_t (&words)[4], const Shared& tile, int first_row,
                                     int slice) {
  load_matrices<As == Role::b_n_major || As == Role::a_m_major>(
      words, block_address<As>(tile, first_row, slice));
}

}  // namespace instride::device
