// Every matrix product on Ampere and later cards, in any layout.
//
// Warp roles. A block for each tile. Its four warps copy together, then each multiplies one square
// of the tile, and at the end they run the epilogue together.
//
// Tiles. 128 rows by 128 columns, 64 of the depth at a step, in two stages. The results are staged
// over the operands.
//
// Barriers. One block-wide barrier a step: this step's copies have landed, and the other stage is
// free.
#pragma once

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "gemm/gpu/piece.cuh"
#include "gemm/sm80/tiling.hpp"

namespace instride::gemm::sm80 {

inline constexpr int kThreads = kFinishThreads;

template <class T>
union Storage {
  struct Stage {
    Square<T> a[2], b[2];
  };

  Stage stages[2];
  Piece<T> pieces[kRows / Piece<T>::kWideRows];
};

/// Copies a square of an operand: its lines from `line` up to `line_end`, at one step's depth.
template <class T>
INSTRIDE_DEVICE void copy_square(Square<T>& square, const Operand& operand, int group, int origin,
                                 int line, int line_end, int depth) {
  const Matrix& m = operand.matrix;
  const int first_row = operand.depth_outer ? depth : line;
  const int row_end =
      operand.depth_outer ? (operand.tokens != nullptr ? depth + 64 : m.rows) : line_end;
  const int column = operand.depth_outer ? line : depth;
  const RowFormat format{column < 0 ? 0 : m.columns - column, m.column, m.has_aligned_rows()};
  const T* start = m.at<T>(group, 0, column);
  if (operand.tokens == nullptr && first_row + 64 <= row_end) {
    return block_copy<kThreads>(square, format, start + origin * m.row, m.row, first_row);
  }
  block_copy<kThreads>(square, format, [&](int index) {
    const bool present = first_row + index >= 0 && first_row + index < row_end;
    int row = origin + first_row + index;
    if (present && operand.tokens != nullptr) row = operand.tokens[row];
    return GlobalRow<const T>{start + row * m.row, present};
  });
}

template <class T>
INSTRIDE_DEVICE void copy_step(typename Storage<T>::Stage& stage, const Work& work,
                               const Tile& tile, int step) {
  const int depth = tile.first_depth + step * kStepDepth;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    if (64 * half < tile.rows) {
      copy_square(stage.a[half], work.a, 0, tile.depth_origin, tile.first_row + 64 * half,
                  tile.first_row + tile.rows, depth);
    }
    copy_square(stage.b[half], work.b, tile.group, tile.depth_origin,
                work.finish.b_column(tile.column, half), work.b.matrix.rows, depth);
  }
}

template <class T>
INSTRIDE_DEVICE void stage_results(Storage<T>& shared, const Finish& finish,
                                   const Accumulator<64> (&sums)[4], int down, int across) {
  const bool wide = Piece<T>::is_wide(finish);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Accumulator<64>& slab = sums[i / 2];
    const int row = 16 * (i / 2) + slab.row(i % 2);
#pragma unroll
    for (int entry = 0; entry < slab.kPerRow; entry += 2) {
      const int column = 64 * across + slab.column(entry);
      const float2 two{finish.alpha * slab.at(i % 2, entry),
                       finish.alpha * slab.at(i % 2, entry + 1)};
      auto& narrow = shared.pieces[0].narrow;
      if (wide) {
        reinterpret_cast<float2&>(shared.pieces[down].wide_at(row, column)) = two;
      } else {
        auto* chunk = narrow.bytes + narrow.offset(64 * down + row, 8 * across + entry / 2);
        reinterpret_cast<std::uint32_t*>(chunk)[lane_index() % 4] = pack<T>(two.x, two.y);
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) product_kernel(const __grid_constant__ Work work) {
  auto& shared = shared_storage<Storage<T>>();
  const Tile tile = work.schedule.tile(static_cast<int>(blockIdx.x));
  const Finisher<T> finisher(work.finish, tile, tile.column, static_cast<int>(threadIdx.x));
  if (tile.rows == 0) return;
  if (tile.steps == 0) return finisher.clear();

  const int down = warp_index() / 2, across = warp_index() % 2;
  Accumulator<64> sums[4] = {};
#pragma unroll 1
  for (int step = -1; step < tile.steps; ++step) {
    block_wait_for_copies();
    if (step + 1 < tile.steps) copy_step<T>(shared.stages[(step + 1) % 2], work, tile, step + 1);
    if (step < 0 || 64 * down >= tile.rows) continue;
    const Square<T>&a = shared.stages[step % 2].a[down], &b = shared.stages[step % 2].b[across];
    if (work.a.depth_outer) {
      work.b.depth_outer ? warp_multiply_transposed<true, true>(sums, a, 0, b)
                         : warp_multiply_transposed<true, false>(sums, a, 0, b);
    } else {
      work.b.depth_outer ? warp_multiply_transposed<false, true>(sums, a, 0, b)
                         : warp_multiply_transposed<false, false>(sums, a, 0, b);
    }
  }

  __syncthreads();
  stage_results(shared, work.finish, sums, down, across);
  __syncthreads();
  Piece<T>* piece = shared.pieces;
  finisher.finish(
      [&]() -> auto& { return *piece; }, [&] { ++piece; });
}

template <class T>
Status multiply(const Work& work, const Launch& launch) {
  return launch_kernel<product_kernel<T>>(
      {dim3(work.schedule.bound()), kThreads, sizeof(Storage<T>)}, work, launch);
}

}  // namespace instride::gemm::sm80
