// The main loop and epilogue of both GEMM kernels for Ampere and later GPUs, in any layout.
//
// Warp roles. A block for each tile. Its four warps copy together, then each multiplies a quarter
// of the tile, and at the end they run the epilogue together.
//
// Tiles. 128 rows by 128 columns, 64 of K at a step, in two stages. The results are staged over the
// operands.
//
// Barriers. One block-wide barrier a step: this step's operands have landed, and the other stage is
// free.
#pragma once

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "gemm/epilogue/bias.cuh"
#include "gemm/epilogue/tile_epilogue.cuh"
#include "gemm/host/engines.hpp"
#include "gemm/sm80/loader.cuh"
#include "gemm/sm80/tiling.hpp"

namespace instride::gemm::sm80 {

static_assert(kThreads == kEpilogueThreads);

template <class T>
union Storage {
  struct Stage {
    Tile64<T> a[2], b[2];
  };

  Stage stages[2];
  Subtile<T> subtiles[kRows / Subtile<T>::kWideRows];
};

template <class T>
INSTRIDE_DEVICE void stage_results(Storage<T>& shared, const EpilogueParams& epilogue,
                                   const Accumulator<64> (&acc)[4], int down, int across) {
  const bool wide = Subtile<T>::is_wide(epilogue);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Accumulator<64>& rows16 = acc[i / 2];
    const int row = 16 * (i / 2) + rows16.row(i % 2);
#pragma unroll
    for (int entry = 0; entry < rows16.kPerRow; entry += 2) {
      const int column = 64 * across + rows16.column(entry);
      const float2 two{rows16.at(i % 2, entry), rows16.at(i % 2, entry + 1)};
      auto& narrow = shared.subtiles[0].narrow;
      if (wide) {
        reinterpret_cast<float2&>(shared.subtiles[down].wide_at(row, column)) = two;
      } else {
        auto* chunk = narrow.bytes + narrow.offset(64 * down + row, 8 * across + entry / 2);
        reinterpret_cast<std::uint32_t*>(chunk)[lane_index() % 4] = pack<T>(two.x, two.y);
      }
    }
  }
}

/// Adds a tile's steps to the warp's 64 by 64 accumulators.
template <class T, class Load>
INSTRIDE_DEVICE void main_loop(Accumulator<64> (&acc)[4], const Work& work, const Tile& tile,
                               int first_k, Load& load_a, Load& load_b) {
  auto& shared = shared_storage<Storage<T>>();
  const int down = warp_index() / 2, across = warp_index() % 2;
#pragma unroll 1
  for (int step = -1; step < tile.steps; ++step) {
    // Wait for this step's stage, and start the next step's loads.
    block_wait_for_copies();
    auto& next = shared.stages[(step + 1) % 2];
    const int k = first_k + (step + 1) * kStepK;
    if (step + 1 < tile.steps) {
      load_b.start(next.b, k);
      load_a.start(next.a, k);
    }
    // MMA.
    if (step >= 0 && 64 * down < tile.rows) {
      const Tile64<T>&a = shared.stages[step % 2].a[down], &b = shared.stages[step % 2].b[across];
      if (work.a.mn_major) {
        work.b.mn_major ? warp_mma_nt<true, true>(acc, a, 0, b)
                        : warp_mma_nt<true, false>(acc, a, 0, b);
      } else {
        work.b.mn_major ? warp_mma_nt<false, true>(acc, a, 0, b)
                        : warp_mma_nt<false, false>(acc, a, 0, b);
      }
    }
    // Dequantise the next step into its stage, if it is quantised.
    if (step + 1 < tile.steps) {
      load_b.finish(next.b, k);
      load_a.finish(next.a, k);
    }
  }
}

/// A kernel's body. `add(tile, acc)` runs the main loop, and gives the accumulators' scale.
template <class T, class Add>
INSTRIDE_DEVICE void multiply_tile(const Work& work, Add add) {
  auto& shared = shared_storage<Storage<T>>();
  const Tile tile = work.schedule.tile(static_cast<int>(blockIdx.x));
  const TileEpilogue<T> tile_epilogue(work.epilogue, tile, tile.column,
                                      static_cast<int>(threadIdx.x));
  if (tile.rows == 0) return;
  if (tile.steps == 0) return tile_epilogue.clear();

  Accumulator<64> acc[4] = {};
  const float scale = add(tile, acc) * group_scale<T>(work.epilogue, tile.group);
  // Epilogue: scale and bias in registers, stage over the operands, and store along rows.
  const int down = warp_index() / 2, across = warp_index() % 2;
#pragma unroll
  for (Accumulator<64>& rows16 : acc) rows16.scale_rows({scale, scale});
  add_bias<T, false>(acc, work.epilogue, tile, [&](int rows16, int lane) {
    const int row = 64 * down + 16 * rows16 + lane / 4;
    return AccumulatorPlace{tile.column, {row, row + 8}, 64 * across};
  });
  __syncthreads();
  stage_results(shared, work.epilogue, acc, down, across);
  __syncthreads();
  Subtile<T>* subtile = shared.subtiles;
  tile_epilogue.run(
      [&]() -> auto& { return *subtile; }, [&] { ++subtile; });
}

template <class T>
Grid grid_of(const Work& work) {
  return {dim3(work.schedule.bound()), kThreads, kPortableBytes<Storage<T>>};
}

}  // namespace instride::gemm::sm80
