// Attention of a few rows over one split of their keys, on Ampere and later. Its speed is that of
// the memory. docs/kernels.md has its timeline.
//
// Warp roles. A block is one warp, which takes tasks: a tile and a split each.
// Neighbouring tasks are the heads and tiles of one split, which lie together in memory.
//
// Tiles. Q stays in shared memory. Each stage of K and of V is filled again as soon as it has been
// read, so all but one are in flight.
//
// Barriers. None across warps.
#pragma once

#include "attention/common/kv_copy.cuh"
#include "attention/decode/e4m3_mma.cuh"
#include "attention/decode/task.cuh"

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
    if (task.is_split()) {
      warp_write_max_sums(params, task, 16 * m, softmax[0], 1.0f);
      warp_write_partial_out(params, task, 16 * m, out[0]);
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
#pragma unroll 1
  for (TaskId id;;) {
    const Task task = Task::warp_find<16>(params, id);
    if (task.mma_tiles == 0) return;
    warp_run(params, task, shared_storage<Storage<Config>>());
    if (!TaskId::may_follow(params, task.next_batch)) return;
    id = TaskId::warp_next(params, task.next_batch);
  }
}

}  // namespace instride::attention::decode
