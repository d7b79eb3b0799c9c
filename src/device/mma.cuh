// GEMMs of whole tiles by one warp, with mma.sync. A warp holds `RowBlocks` times 16 rows.
#pragma once

#include "device/tile.cuh"

namespace instride::device {

/// Adds a 16 x 16 by 16 x 8 product to the four accumulators at `d`.
template <class T>
INSTRIDE_DEVICE void mma_16x8(float* d, const std::uint32_t (&a)[4], std::uint32_t b0,
                              std::uint32_t b1) {
#define INSTRIDE_MMA(types)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32" types                          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBFloat16<T>) {
    INSTRIDE_MMA(".bf16.bf16");
  } else {
    INSTRIDE_MMA(".f16.f16");
  }
#undef INSTRIDE_MMA
}

/// Adds a 16 x 16 by 16 x 16 product to the columns of `d` from 16 * `block`.
template <class T, int N>
INSTRIDE_DEVICE void mma_16x16(Accumulator<N>& d, int block, const std::uint32_t (&a)[4],
                               const std::uint32_t (&b)[4]) {
  mma_16x8<T>(d.values + 8 * block, a, b[0], b[1]);
  mma_16x8<T>(d.values + 8 * block + 4, a, b[2], b[3]);
}

/// d += a * transpose(b), for the rows of `a` from `first_row`. The tile of an operand that is
/// `Transposed` holds its transpose, and is a Tile64.
template <bool TransposedA = false, bool TransposedB = false, int RowBlocks, class T, int M, int N,
          int K>
INSTRIDE_DEVICE void warp_mma_nt(Accumulator<N> (&d)[RowBlocks], const SharedTile<T, M, K>& a,
                                 int first_row, const SharedTile<T, N, K>& b) {
  static_assert((!TransposedA || M == K) && (!TransposedB || N == K));
#pragma unroll
  for (int slice = 0; slice < K / 16; ++slice) {
    std::uint32_t a_words[RowBlocks][4];
#pragma unroll
    for (int m = 0; m < RowBlocks; ++m) {
      if constexpr (TransposedA) {
        warp_load_block<Role::a_m_major>(a_words[m], a, 16 * slice, first_row / 16 + m);
      } else {
        warp_load_block<Role::a_k_major>(a_words[m], a, first_row + 16 * m, slice);
      }
    }
#pragma unroll
    for (int block = 0; block < N / 16; ++block) {
      std::uint32_t b_words[4];
      if constexpr (TransposedB) {
        warp_load_block<Role::b_n_major>(b_words, b, 16 * slice, block);
      } else {
        warp_load_block<Role::b_k_major>(b_words, b, 16 * block, slice);
      }
#pragma unroll
      for (int m = 0; m < RowBlocks; ++m) {
        mma_16x16<T>(d[m], block, a_words[m], b_words);
      }
    }
  }
}

/// d[i] += a[i] * b, for i below `RowBlocks`.
template <int RowBlocks, class T, int N, int K>
INSTRIDE_DEVICE void warp_mma_nn(Accumulator<N>* d, const Fragment<T, K>* a,
                                 const SharedTile<T, K, N>& b) {
#pragma unroll
  for (int slice = 0; slice < K / 16; ++slice) {
#pragma unroll
    for (int block = 0; block < N / 16; ++block) {
      std::uint32_t b_words[4];
      warp_load_block<Role::b_n_major>(b_words, b, 16 * slice, block);
#pragma unroll
      for (int m = 0; m < RowBlocks; ++m) {
        mma_16x16<T>(d[m], block, a[m].slices[slice], b_words);
      }
    }
  }
}

}  // namespace instride::device
