// The epilogue of the kernels for quantised operands, which the two consumer warpgroups run
// themselves: their main loops leave no registers for a third.
#pragma once

#include "device/store.cuh"
#include "gemm/epilogue/bias.cuh"
#include "gemm/epilogue/mxfp8_copies.cuh"
#include "gemm/host/engines.hpp"
#include "gemm/sm90/quantized_operand.cuh"

namespace instride::gemm::sm90 {

/// Each warpgroup has its own. Of every 128 rows of a tile, the first takes the first 64.
template <class T>
using ShortSubtile = Subtile<T, 64>;

/// For the first 128 rows of a tile, and for the rest.
using Accumulators = Accumulator<128>[2];

inline Status map_out(QuantizedParams& params) {
  const EpilogueParams& epilogue = params.work.epilogue;
  const Matrix& out = epilogue.out;
  const auto is_mapped = [](std::int64_t stride) { return stride >= 0 && stride <= kMaxStride; };
  params.stores_boxes = epilogue.epilogue_kind == Epilogue::store && epilogue.aligned &&
                        epilogue.beta == 0 && out.dtype != DType::float32 && out.columns % 8 == 0 &&
                        is_mapped(out.row_stride()) && is_mapped(out.group_stride());
  if (!params.stores_boxes) return {};
  const MapAxis groups{max(params.work.schedule.groups, 1), out.group_stride(), 1};
  return make_tensor_map(params.out, out.data, {out.columns},
                         {{{out.rows, out.row_stride(), 64}, groups, {1, 0, 1}}});
}

/// Takes a tile's accumulators through the epilogue. `wait_for_bulk_reads` must follow the last
/// tile. The stager knows where in the subtiles they belong:
///
///     kCopies                  whether the epilogue can write `params.targets`
///     kTransposed              whether the accumulators are those of the transposed GEMM
///     sync()                   waits for every thread that writes or reads the same subtiles
///     place_of(tile, i, lane)  the `AccumulatorPlace` of half i of the accumulators
///     stage(half)              stages one half of the accumulators, rounded
///     stage_wide(acc, round)   stages 32 of each warpgroup's rows in float32, from `acc[0]`
///     move_on(acc, round)      moves those of the next round there
template <class T, class AnyParams, class Stager>
struct ConsumerEpilogue {
  const AnyParams& params;
  const Tile& tile;
  ShortSubtile<T>& subtile;
  int warpgroup;
  const Stager& stager;

  INSTRIDE_DEVICE void run(Accumulators& acc, float scale) const {
    if (tile.steps == 0) return clear(part_of(128 * warpgroup, 128));
    scale_and_add_bias<T, Stager::kTransposed>(
        acc, scale, params.work.epilogue, tile,
        [&](int half, int lane) { return stager.place_of(tile, half, lane); });
    if (ShortSubtile<T>::is_wide(params.work.epilogue)) {
#pragma unroll 1
      for (int round = 0, first = 0; first < tile.rows; first += round++ % 2 == 0 ? 32 : 96) {
        stager.sync();
        stager.stage_wide(acc, round);
        stager.sync();
        run_subtile<float>(part_of(first + 64 * warpgroup, 32));
        stager.move_on(acc, round);
      }
      return;
    }
    Fragment<T, 128> half, next;
    half.round_from(acc[0]);
    next.round_from(acc[1]);
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += 128, half = next) {
      wait_for_bulk_reads();
      stager.sync();
      stager.stage(half);
      fence_for_async_reads();
      stager.sync();
      const Tile part = part_of(first + 64 * warpgroup, 64);
      if (params.stores_boxes && part.rows == 64) {
        store_boxes(part);
      } else {
        run_subtile<T>(part);
      }
    }
  }

 private:
  /// The shuffle keeps every epilogue's addresses from being hoisted, and then spilled.
  static INSTRIDE_DEVICE int thread() {
    return __shfl_sync(kWholeWarp, threadIdx.x, lane_index()) % kEpilogueThreads;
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
      store_box(subtile.narrow.address() + panel * subtile.narrow.kPanelBytes, params.out,
                own_block(tile) * kBlockColumns + panel * kPanelColumns,
                {part.first_row, part.group, 0});
    }
    __syncwarp();
  }

  /// Each way out ends in `__syncwarp`. Without it the compiler takes the main loop for divergent.
  template <class Element>
  INSTRIDE_DEVICE void run_subtile(const Tile& part) const {
    const EpilogueParams& epilogue = params.work.epilogue;
    if constexpr (Stager::kCopies && std::is_same_v<Element, T>) {
      if (params.work.copies) {
        Mxfp8Epilogue<T, 64>(epilogue, params.targets, part, own_block(tile), thread())
            .run(subtile, [&] { named_sync<kEpilogueThreads>(1 + warpgroup); });
        return __syncwarp();
      }
    }
    TileEpilogue<T, 64>(epilogue, part, own_block(tile), thread())
        .template run_as<Element>(
            [&]() -> auto& { return subtile; }, [] {});
    __syncwarp();
  }

  INSTRIDE_DEVICE void clear(const Tile& part) const {
    const EpilogueParams& epilogue = params.work.epilogue;
    TileEpilogue<T, 64>(epilogue, part, own_block(tile), thread()).clear();
    __syncwarp();
    if constexpr (Stager::kCopies) {
      if (!params.work.copies) return;
      Mxfp8Epilogue<T, 64>(epilogue, params.targets, part, own_block(tile), thread()).clear();
      __syncwarp();
    }
  }
};

}  // namespace instride::gemm::sm90
