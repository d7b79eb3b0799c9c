// The epilogue of the kernels for quantised factors, which the two multiplying warpgroups run
// themselves: their main loops leave no registers for a third.
#pragma once

#include "device/store.cuh"
#include "gemm/epilogue/bias.cuh"
#include "gemm/epilogue/mxfp8_copies.cuh"
#include "gemm/host/engines.hpp"
#include "gemm/sm90/quantized_operand.cuh"

namespace instride::gemm::sm90 {

/// Each warpgroup finishes its own. Of every 128 rows of a tile, the first takes the first 64.
template <class T>
using ShortPiece = Piece<T, 64>;

/// For the first 128 rows of a tile, and for the rest.
using Sums = Accumulator<128>[2];

inline Status map_out(ScaledParams& params) {
  const Finish& finish = params.work.finish;
  const Matrix& out = finish.out;
  const auto is_mapped = [](std::int64_t stride) { return stride >= 0 && stride <= kMaxStride; };
  params.stores_boxes = finish.kind == Epilogue::store && finish.aligned && finish.beta == 0 &&
                        out.dtype != DType::float32 && out.columns % 8 == 0 && is_mapped(out.row) &&
                        is_mapped(out.group);
  if (!params.stores_boxes) return {};
  const MapAxis groups{max(params.work.schedule.groups, 1), out.group, 1};
  return make_tensor_map(params.out, out.data, {out.columns},
                         {{{out.rows, out.row, 64}, groups, {1, 0, 1}}});
}

/// The product's alpha over nvfp4's tensor scales.
INSTRIDE_DEVICE float factor_of(const ScaledParams& params) {
  float factor = params.work.finish.alpha;
  for (const QuantizedSide* side : {&params.a_side, &params.b_side}) {
    if (side->codes.tensor_scale != nullptr) factor /= *side->codes.tensor_scale;
  }
  return factor;
}

/// Takes a tile's sums through the epilogue. `wait_for_bulk_reads` must follow the last tile. The
/// stager knows where in the pieces they belong:
///
///     kCopies                  whether the epilogue can write `params.targets`
///     meet()                   waits for every thread that writes or reads the same pieces
///     kTransposed              whether the sums are those of the transposed product
///     place_of(tile, i, lane)  the `SumsPlace` of half i of the sums
///     stage(half)              stages one half of the sums, rounded
///     stage_wide(sums, round)  stages 32 of each warpgroup's rows in float32, from the first sums
///     move_on(sums, round)     moves those of the next round there
template <class T, class AnyParams, class Stager>
struct SumsFinisher {
  const AnyParams& params;
  const Tile& tile;
  ShortPiece<T>& piece;
  int warpgroup;
  const Stager& stager;

  INSTRIDE_DEVICE void finish(Sums& sums, float factor) const {
    if (tile.steps == 0) return clear(part_of(128 * warpgroup, 128));
    factor *= group_factor<T>(params.work.finish, tile.group);
    if (warp_any(factor != 1)) {
      sums[0].scale_rows({factor, factor});
      sums[1].scale_rows({factor, factor});
    }
    add_bias<T, Stager::kTransposed>(sums, params.work.finish, tile, [&](int half, int lane) {
      return stager.place_of(tile, half, lane);
    });
    if (ShortPiece<T>::is_wide(params.work.finish)) {
#pragma unroll 1
      for (int round = 0, first = 0; first < tile.rows; first += round++ % 2 == 0 ? 32 : 96) {
        stager.meet();
        stager.stage_wide(sums, round);
        stager.meet();
        finish_piece<float>(part_of(first + 64 * warpgroup, 32));
        stager.move_on(sums, round);
      }
      return;
    }
    Fragment<T, 128> half, next;
    half.round_from(sums[0]);
    next.round_from(sums[1]);
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += 128, half = next) {
      wait_for_bulk_reads();
      stager.meet();
      stager.stage(half);
      fence_for_async_reads();
      stager.meet();
      const Tile part = part_of(first + 64 * warpgroup, 64);
      if (params.stores_boxes && part.rows == 64) {
        store_boxes(part);
      } else {
        finish_piece<T>(part);
      }
    }
  }

 private:
  /// The shuffle keeps every epilogue's addresses from being hoisted, and then spilled.
  static INSTRIDE_DEVICE int thread() {
    return __shfl_sync(kWholeWarp, threadIdx.x, lane_index()) % kFinishThreads;
  }

  INSTRIDE_DEVICE Tile part_of(int first, int most) const {
    Tile part = tile;
    part.first_row += first;
    part.rows = clamp(tile.rows - first, 0, most);
    return part;
  }

  INSTRIDE_DEVICE void store_boxes(const Tile& part) const {
    const int panel = warp_index() % 4;
    if (panel < 2 && elect_one()) {
      store_box(piece.narrow.address() + panel * piece.narrow.kPanelBytes, params.out,
                own_block(tile) * kBlockColumns + panel * kPanelColumns,
                {part.first_row, part.group, 0});
    }
    __syncwarp();
  }

  /// Each way out ends in `__syncwarp`. Without it the compiler takes the main loop for divergent.
  template <class Element>
  INSTRIDE_DEVICE void finish_piece(const Tile& part) const {
    const Finish& finish = params.work.finish;
    if constexpr (Stager::kCopies && std::is_same_v<Element, T>) {
      if (params.work.copies) {
        CopyingFinisher<T, 64>(finish, params.targets, part, own_block(tile), thread())
            .finish(piece, [&] { named_sync<kFinishThreads>(1 + warpgroup); });
        return __syncwarp();
      }
    }
    Finisher<T, 64>(finish, part, own_block(tile), thread())
        .template finish_as<Element>(
            [&]() -> auto& { return piece; }, [] {});
    __syncwarp();
  }

  INSTRIDE_DEVICE void clear(const Tile& part) const {
    const Finish& finish = params.work.finish;
    Finisher<T, 64>(finish, part, own_block(tile), thread()).clear();
    __syncwarp();
    if constexpr (Stager::kCopies) {
      if (!params.work.copies) return;
      CopyingFinisher<T, 64>(finish, params.targets, part, own_block(tile), thread()).clear();
      __syncwarp();
    }
  }
};

}  // namespace instride::gemm::sm90
