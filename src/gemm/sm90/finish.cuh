// The epilogue of the kernels for quantised factors, which the two multiplying warpgroups run
// themselves: their main loops leave no registers for a third.
#pragma once

#include "device/store.cuh"
#include "gemm/gpu/copies.cuh"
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
template <class T, class AnyParams, class Stager>
INSTRIDE_DEVICE void finish_sums(const AnyParams& params, const Tile& tile, Sums& sums, float factor,
                                 ShortPiece<T>& piece, int warpgroup, const Stager& stager) {
  constexpr bool kCopies = requires { params.targets; };
  const Finish& finish = params.work.finish;
  const auto part_of = [&](int first, int most) {
    Tile part = tile;
    part.first_row += first;
    part.rows = clamped(tile.rows - first, 0, most);
    return part;
  };
  // The shuffle keeps every epilogue's addresses from being hoisted, and then spilled.
  const auto thread = [] {
    return __shfl_sync(kWholeWarp, threadIdx.x % kFinishThreads, lane_index()) % kFinishThreads;
  };
  const auto finish_piece = [&]<class Out>(int first, int most) {
    stager.meet();
    const Tile part = part_of(first + 64 * warpgroup, most);
    if constexpr (kCopies && std::is_same_v<Out, T>) {
      if (params.work.copies) {
        CopyingFinisher<T, 64>(finish, params.targets, part, own_block(tile), thread())
            .finish(piece, [&] { __syncwarp(), meet<kFinishThreads>(1 + warpgroup); });
        return __syncwarp();
      }
    }
    Finisher<T, 64>(finish, part, own_block(tile), thread())
        .template finish_as<Out>([&]() -> auto& { return piece; }, [] {});
    __syncwarp();
  };
  if (tile.steps == 0) {
    const Tile part = part_of(128 * warpgroup, 128);
    Finisher<T, 64>(finish, part, own_block(tile), thread()).clear();
    __syncwarp();
    if constexpr (kCopies) {
      if (params.work.copies) {
        CopyingFinisher<T, 64>(finish, params.targets, part, own_block(tile), thread()).clear();
      }
    }
    return __syncwarp();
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
