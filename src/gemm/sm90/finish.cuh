// The epilogue of the kernels for quantised factors, which the two multiplying warpgroups run
// themselves: their main loops leave no registers for a third.
#pragma once

#include "device/store.cuh"
#include "gemm/gpu/piece.cuh"
#include "gemm/sm90/codes.cuh"

namespace instride::gemm::sm90 {

/// Each warpgroup finishes its own. Of every 128 rows of a tile, the first takes the first 64.
template <class T>
using ShortPiece = Piece<T, 64>;

/// For the first 128 rows of a tile, and for the rest.
using Sums = Accumulator<128>[2];

/// The product's alpha over nvfp4's tensor scales.
INSTRIDE_DEVICE float factor_of(const ScaledParams& params) {
  float factor = params.work.finish.alpha;
  for (const QuantizedSide* side : {&params.a_side, &params.b_side}) {
    if (side->codes.tensor_scale != nullptr) factor /= *side->codes.tensor_scale;
  }
  return factor;
}

/// `stager` knows where in the pieces the thread's sums belong:
///
///     meet()                   waits for every thread that writes or reads the same pieces
///     stage(half)              stages one half of the sums, rounded
///     stage_wide(sums, round)  stages 32 of each warpgroup's rows in float32, from the first sums
///     move_on(sums, round)     moves those of the next round there
template <class T, class Stager>
INSTRIDE_DEVICE void finish_sums(const Finish& finish, const Tile& tile, Sums& sums, float factor,
                                 ShortPiece<T>& piece, int warpgroup, const Stager& stager) {
  const auto finisher_of = [&](Tile& part, int first, int most) {
    part.first_row += first;
    part.rows = clamped(tile.rows - first, 0, most);
    // The shuffle keeps every epilogue's addresses from being hoisted, and then spilled.
    const int thread = __shfl_sync(kWholeWarp, threadIdx.x % kFinishThreads, lane_index());
    return Finisher<T, 64>(finish, part, own_block(tile), thread);
  };
  const auto finish_piece = [&]<class Out>(int first, int most) {
    stager.meet();
    Tile part = tile;
    finisher_of(part, first + 64 * warpgroup, most)
        .template finish_as<Out>([&]() -> auto& { return piece; }, [] {});
  };
  if (tile.steps == 0) {
    Tile part = tile;
    return finisher_of(part, 128 * warpgroup, 128).clear();
  }
  if (factor != 1) {
    sums[0].scale_rows({factor, factor});
    sums[1].scale_rows({factor, factor});
  }
  if (ShortPiece<T>::is_wide(finish)) {
#pragma unroll 1
    for (int round = 0, first = 0; first < tile.rows; first += round++ % 2 == 0 ? 32 : 96) {
      stager.meet();
      stager.stage_wide(sums, round);
      finish_piece.template operator()<float>(first, 32);
      stager.move_on(sums, round);
    }
    return;
  }
  Fragment<T, 128> half, next;
  half.round_from(sums[0]);
  next.round_from(sums[1]);
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += 128, half = next) {
    stager.meet();
    stager.stage(half);
    finish_piece.template operator()<T>(first, 64);
  }
}

}  // namespace instride::gemm::sm90
