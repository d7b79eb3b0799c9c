// Every matrix product on Ampere and later cards, in any layout.
//
// Warp roles. A block for each tile. Its four warps copy together, then each multiplies one square
// of the tile, and at the end they run the epilogue together.
//
// Tiles. 128 rows by 128 columns, 64 of the depth at a step, in two stages. The results are staged
// over the operands.
//
// Barriers. One block-wide barrier a step: this step's operands have landed, and the other stage is
// free.
#pragma once

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "gemm/epilogue/bias.cuh"
#include "gemm/epilogue/tile_epilogue.cuh"
#include "gemm/sm80/loader.cuh"
#include "gemm/sm80/tiling.hpp"

namespace instride::gemm::sm80 {

static_assert(kThreads == kFinishThreads);

template <class T>
union Storage {
  struct Stage {
    Tile64<T> a[2], b[2];
  };

  Stage stages[2];
  Piece<T> pieces[kRows / Piece<T>::kWideRows];
};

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
      const float2 two{slab.at(i % 2, entry), slab.at(i % 2, entry + 1)};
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

/// Adds the products of a tile's steps to the warp's square of sums.
template <class T, class Load>
INSTRIDE_DEVICE void add_steps(Accumulator<64> (&sums)[4], const Work& work, const Tile& tile,
                               int first_depth, Load& load_a, Load& load_b) {
  auto& shared = shared_storage<Storage<T>>();
  const int down = warp_index() / 2, across = warp_index() % 2;
#pragma unroll 1
  for (int step = -1; step < tile.steps; ++step) {
    block_wait_for_copies();
    auto& next = shared.stages[(step + 1) % 2];
    const int depth = first_depth + (step + 1) * kStepDepth;
    if (step + 1 < tile.steps) {
      load_b.start(next.b, depth);
      load_a.start(next.a, depth);
    }
    if (step >= 0 && 64 * down < tile.rows) {
      const Tile64<T>&a = shared.stages[step % 2].a[down], &b = shared.stages[step % 2].b[across];
      if (work.a.depth_outer) {
        work.b.depth_outer ? warp_mma_nt<true, true>(sums, a, 0, b)
                           : warp_mma_nt<true, false>(sums, a, 0, b);
      } else {
        work.b.depth_outer ? warp_mma_nt<false, true>(sums, a, 0, b)
                           : warp_mma_nt<false, false>(sums, a, 0, b);
      }
    }
    if (step + 1 < tile.steps) {
      load_b.finish(next.b, depth);
      load_a.finish(next.a, depth);
    }
  }
}

/// A kernel's body. `add(tile, sums)` runs the steps, and gives the factor for their sums.
template <class T, class Add>
INSTRIDE_DEVICE void multiply_tile(const Work& work, Add add) {
  auto& shared = shared_storage<Storage<T>>();
  const Tile tile = work.schedule.tile(static_cast<int>(blockIdx.x));
  const Finisher<T> finisher(work.finish, tile, tile.column, static_cast<int>(threadIdx.x));
  if (tile.rows == 0) return;
  if (tile.steps == 0) return finisher.clear();

  Accumulator<64> sums[4] = {};
  const float factor = add(tile, sums) * group_factor<T>(work.finish, tile.group);
  const int down = warp_index() / 2, across = warp_index() % 2;
#pragma unroll
  for (Accumulator<64>& slab : sums) slab.scale_rows({factor, factor});
  add_bias<T, false>(sums, work.finish, tile, [&](int slab, int lane) {
    const int row = 64 * down + 16 * slab + lane / 4;
    return SumsPlace{tile.column, {row, row + 8}, 64 * across};
  });
  __syncthreads();
  stage_results(shared, work.finish, sums, down, across);
  __syncthreads();
  Piece<T>* piece = shared.pieces;
  finisher.finish(
      [&]() -> auto& { return *piece; }, [&] { ++piece; });
}

template <class T>
__global__ void __launch_bounds__(kThreads) product_kernel(const __grid_constant__ Work work) {
  multiply_tile<T>(work, [&](const Tile& tile, Accumulator<64>(&sums)[4]) {
    const Loader<T> a(side_a(work, tile)), b(side_b(work, tile));
    add_steps<T>(sums, work, tile, tile.first_depth, a, b);
    return work.finish.alpha;
  });
}

template <class T>
Grid grid_of(const Work& work) {
  return {dim3(work.schedule.bound()), kThreads, kPortableBytes<Storage<T>>};
}

/// In expander.cuh, which is compiled apart.
template <class T>
Status multiply_quantized(const Work& work, const Product& product, const Launch& launch);

template <class T>
Status multiply(const Work& work, const Product& product, const Launch& launch) {
  if (product.a_codes || product.b_codes) return multiply_quantized<T>(work, product, launch);
  return launch_kernel<product_kernel<T>>(grid_of<T>(work), work, launch);
}

}  // namespace instride::gemm::sm80
