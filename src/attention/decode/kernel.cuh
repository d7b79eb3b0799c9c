// Attention of a few rows over one split of their keys, on Ampere and later. Its speed is that of
// the memory. docs/kernels.md has its timeline.
//
// Warp roles. A block is one warp, which takes tasks from a counter: a tile and a split each.
// Neighbouring tasks are the heads and tiles of one split, which lie together in memory.
//
// Tiles. Q stays in shared memory. Each stage of K and of V is filled again as soon as it has been
// read, so all but one are in flight.
//
// Barriers. None across warps.
#pragma once

#include "attention/common/kv_copy.cuh"
#include "attention/common/warp_rows.cuh"
#include "attention/decode/e4m3_mma.cuh"
#include "attention/decode/params.cuh"

namespace instride::attention::decode {

inline constexpr int kStages = 2;

template <class Config>
struct Storage {
  using T = typename Config::Element;
  using Source = PrefetchingKvSource<Config::kBlockN, kStages>;
  /// E4M3 lies in a tile two to an element.
  using Stage = SharedTile<T, Config::kBlockN, Config::kHeadSize / (Config::kE4m3 ? 2 : 1)>;

  SharedTile<T, Config::kBlockM, Config::kHeadSize> q;
  Stage k[kStages], v[kStages];
  typename Source::Entries entries;
};

struct Task {
  Tile tile;
  int mma_tiles;
  Placement placement;
  int split;
  Range keys;

  static INSTRIDE_DEVICE Task warp_find(const Params& params, int number) {
    const Problem& problem = params.problem;
    const Packing& packing = params.packing;
    const int place = packing.packs.divide(number);
    const int pack = number - place * packing.packs.value();
    Task task{};
    Tile& tile = task.tile;
    tile.batch = params.warp_find_sequence<&Placement::first_tile>(place);
    task.placement = params.placement(tile.batch);
    const Request request = Request::of(problem, tile.batch);
    const int tiles = packing.tiles(request.queries);
    const int local = place - task.placement.first_tile;
    task.split = local / tiles;
    task.keys.begin = request.keys.begin + task.split * task.placement.splits.keys;
    task.keys.end = min(task.keys.begin + task.placement.splits.keys, request.keys.end);

    tile.query_outer = request.query_outer;
    tile.key_outer = request.key_outer;
    tile.mask = request.mask;
    tile.kv_head = packing.group_packs.divide(pack);
    const int pack_in_group = pack - tile.kv_head * packing.group_packs.value();
    tile.first_head = tile.kv_head * packing.group + (pack_in_group << packing.head_shift);
    tile.head_end = (tile.kv_head + 1) * packing.group;
    const int end = request.queries - ((local - task.split * tiles) << packing.query_shift);
    const Range used{max(end - (1 << packing.query_shift), 0), end};
    const int heads = min(tile.head_end - tile.first_head, 1 << packing.head_shift);
    task.mma_tiles = ceil_div(((used.size() - 1) << packing.head_shift) + heads, 16);
    tile.first_query = end - max(16 * task.mma_tiles >> packing.head_shift, 1);
    tile.unmasked = tile.mask.seen_by_all(problem.window, used);
    return task;
  }
};

/// Leaves the 16 rows from `first_row` to the combine.
template <int Size>
INSTRIDE_DEVICE void warp_write_split(const Params& params, const Task& task, int first_row,
                                      const Accumulator<Size>& out, const OnlineSoftmax& softmax) {
  const int columns = params.splitter.columns();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Not the LSE: beside a huge score it loses the row sum.
    const MaxSum max_sum{softmax.running_max(half), softmax.row_sum(half)};
    const QueryRow row = params.schedule.row(task.tile, first_row + out.row(half));
    if (!row.used) continue;
    const std::int64_t index =
        params.first_result(task.placement, row.query, row.head) + task.split;
    if (lane_index() % 4 == 0) params.scratch.max_sums[index] = max_sum;
    float* values = params.scratch.partial_out + index * columns;
#pragma unroll
    for (int entry = 0; entry < out.kPerRow; entry += 2) {
      if (out.column(entry) < columns) {
        reinterpret_cast<float2&>(values[out.column(entry)]) = {out.at(half, entry),
                                                                out.at(half, entry + 1)};
      }
    }
  }
}

/// Once Q and the first page entries have arrived.
template <class Config, int MmaTiles>
INSTRIDE_DEVICE void warp_attend(const Params& params, const Task& task, Storage<Config>& shared,
                                 Accumulator<Config::kHeadSize>* out, OnlineSoftmax* softmax) {
  using T = typename Config::Element;
  constexpr int kBlockN = Config::kBlockN;
  const Problem& problem = params.problem;
  const Tile& tile = task.tile;
  const typename Storage<Config>::Source source(problem, shared.entries, tile, task.keys.end);
  const KeyBlocks<kBlockN, true> blocks(task.keys);
  const Softcap softcap{problem.softcap};
  float scale = problem.scale * problem.k_scale.of(tile.kv_head);
  if (softcap.on()) scale = softcap.inner_scale(scale);
  // A general kernel leaves this to `make_logits`.
  const auto scale_and_cap = [&](Accumulator<kBlockN>& scores) {
    scores.scale_rows({scale, scale});
    if (!softcap.on()) return;
#pragma unroll
    for (float& score : scores.values) score = softcap.logit(score);
  };
  const auto rows = [&](int m) {
    return WarpRows<T, Config::kGeneral>{problem, params.schedule, tile, 16 * m};
  };
  const auto wait_for_stage = [] {
    wait_for_earlier_copies<2 * kStages - 1>();
    __syncwarp();
  };

  // Steps below 0 only fill the pipeline.
  const int steps = blocks.left();
#pragma unroll 1
  for (int step = -kStages; step < steps; ++step) {
    const int coming = step + kStages, stage = coming % kStages;

    // S = Q Kᵀ. Then refill K's stage, and fetch the page entries for the refill after that.
    wait_for_stage();
    const Pages::Place place = source.locate(blocks.ahead(coming), stage);
    const auto refill = [&](auto& target, const KvRows& operand) {
      using Stored = std::conditional_t<Config::kE4m3, std::uint8_t, std::uint16_t>;
      warp_copy_stored<Stored, Config::kGeneral>(target, operand, operand.row(place, tile.kv_head),
                                                 source.keys_from(blocks.ahead(coming)));
    };
    Accumulator<kBlockN> scores[MmaTiles] = {};
    if (step >= 0) {
      if constexpr (Config::kE4m3) {
        warp_qk_e4m3(scores, shared.q, shared.k[stage]);
      } else {
        warp_mma_nt(scores, shared.q, 0, shared.k[stage]);
      }
      __syncwarp();
    }
    if (coming < steps) {
      refill(shared.k[stage], params.k);
      source.prefetch(blocks.ahead(coming + kStages), (coming + kStages) % kStages);
    }

    // Mask, row max and rescale, P, and O += P V. Then refill V's stage.
    wait_for_stage();
    if (step >= 0) {
      const KeyBlock<kBlockN> block = blocks.ahead(step);
#pragma unroll
      for (int m = 0; m < MmaTiles; ++m) {
        if constexpr (!Config::kGeneral) scale_and_cap(scores[m]);
        rows(m).make_logits(scores[m], block, rows(m).mask_of(block, tile.unmasked));
        softmax[m].template update_max<false>(scores[m], 1.0f).apply(out[m]);
      }
      Fragment<std::conditional_t<Config::kE4m3, Float16, T>, kBlockN> p[MmaTiles];
#pragma unroll
      for (int m = 0; m < MmaTiles; ++m) {
        StepSums sums;
        softmax[m].template exponentiate<0, kBlockN / 16>(p[m], sums, scores[m], 1.0f);
        softmax[m].add_sums(sums);
        rows(m).dropout_mask_of(block).clear_others(p[m]);
      }
      if constexpr (Config::kE4m3) {
        warp_pv_e4m3(out, p, shared.v[stage]);
      } else {
        warp_mma_nn<MmaTiles>(out, p, shared.v[stage]);
      }
      __syncwarp();
    }
    if (coming < steps) refill(shared.v[stage], params.v);
  }
}

template <class Config>
INSTRIDE_DEVICE void warp_run(const Params& params, const Task& task, Storage<Config>& shared) {
  using T = typename Config::Element;
  constexpr int kMmaTiles = Config::kMmaTiles;
  const Problem& problem = params.problem;
  const Tile& tile = task.tile;
  Accumulator<Config::kHeadSize> out[kMmaTiles] = {};
  OnlineSoftmax softmax[kMmaTiles];

  if (task.keys.size() > 0) {
    const typename Storage<Config>::Source source(problem, shared.entries, tile, task.keys.end);
    const KeyBlocks<Config::kBlockN, true> blocks(task.keys);
#pragma unroll
    for (int step = 0; step < kStages; ++step) source.prefetch(blocks.ahead(step), step);
    block_copy<32>(shared.q, params.q, [&](int index) {
      const QueryRow row = params.schedule.row(tile, index);
      return GlobalRow<const T>{problem.q.at<T>(tile.query_outer, row.query, row.head),
                                row.used && index < 16 * task.mma_tiles};
    });
    wait_for_copies();
    __syncwarp();
    if constexpr (Config::kE4m3) warp_reorder_queries(shared.q);

    if (task.mma_tiles == kMmaTiles) {
      warp_attend<Config, kMmaTiles>(params, task, shared, out, softmax);
    } else if constexpr (kMmaTiles > 1) {
      warp_attend<Config, 1>(params, task, shared, out, softmax);
    }
  }

// The epilogue. A sequence's only split needs no combine.
#pragma unroll 1
  for (int m = 0; m < min(task.mma_tiles, kMmaTiles); ++m) {
    if constexpr (Config::kE4m3) warp_reorder_output(out[0]);
    if (task.placement.splits.count > 1) {
      warp_write_split(params, task, 16 * m, out[0], softmax[0]);
    } else {
      WarpRows<T, true>{problem, params.schedule, tile, 16 * m}.epilogue(
          out[0], softmax[0], params.out, ShuffleTranspose{});
    }
    // The second 16 rows take the place of the first, so that this code exists once.
    out[0] = out[kMmaTiles - 1];
    softmax[0] = softmax[kMmaTiles - 1];
  }
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    decode_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  release_next_kernel();
  const int tasks = params.read_counts().tasks;
#pragma unroll 1
  for (int number = static_cast<int>(blockIdx.x); number < tasks;) {
    warp_run(params, Task::warp_find(params, number), shared_storage<Storage<Config>>());
    if (tasks <= params.blocks) return;
    if (lane_index() == 0) number = atomicAdd(&params.scratch.counts->next_task, 1);
    number = __shfl_sync(kWholeWarp, number, 0);
  }
}

}  // namespace instride::attention::decode
