// Attention of a few rows over one piece of their keys, on Ampere and later. Its speed is that of
// the memory.
//
// Warp roles. A block is one warp, which takes tasks from a counter: a tile and a piece each.
// Neighbouring tasks are the heads and tiles of one piece, which lie together in memory.
//
// Tiles. Q stays in shared memory. Each stage of K and of V is filled again as soon as it has been
// read, so all but one are in flight.
//
// Barriers. None across warps.
#pragma once

#include "attention/common/warp_rows.cuh"
#include "attention/decode/e4m3_mma.cuh"
#include "attention/decode/loads.cuh"

namespace instride::attention::split {

/// Serves heads up to `Size`. Only a `General` one has ALiBi, a bias, dropout and unaligned keys.
template <class T, int Size, bool E4m3, bool General = false>
struct Config {
  using Element = T;
  static constexpr int kSize = Size;
  static constexpr bool kE4m3 = E4m3;
  static constexpr bool kGeneral = General;
  static constexpr int kSlabs = most_slabs(Size);
  static constexpr int kRowBytes = E4m3 ? Size : 2 * Size;
  static constexpr int kKeys = kRowBytes <= 128 ? 32 : 16;
  static_assert(kKeyUnit % kKeys == 0);
  /// Where it costs no spills, a block of the merging kernel has room to start early.
  static constexpr int kRegisters = E4m3 || General ? 255 : 224;
};

template <class Config>
struct Storage {
  SharedTile<typename Config::Element, 16 * Config::kSlabs, Config::kSize> q;
  Ring<Config> ring;
  Entries entries;
};

struct Task {
  Tile tile;
  int slabs;
  Placement placement;
  int piece;
  Range keys;

  static INSTRIDE_DEVICE Task warp_find(const Params& params, int number) {
    const Problem& problem = params.problem;
    const Packing& packing = params.packing;
    const int place = packing.lanes.divide(number);
    const int lane = number - place * packing.lanes.value();
    Task task{};
    Tile& tile = task.tile;
    tile.batch = params.warp_find_sequence<&Placement::first_tile>(place);
    task.placement = params.placement(tile.batch);
    const Request request = Request::of(problem, tile.batch);
    const int tiles = packing.tiles(request.queries);
    const int local = place - task.placement.first_tile;
    task.piece = local / tiles;
    task.keys.begin = request.keys.begin + task.piece * task.placement.cut.keys;
    task.keys.end = min(task.keys.begin + task.placement.cut.keys, request.keys.end);

    tile.query_outer = request.query_outer;
    tile.key_outer = request.key_outer;
    tile.mask = request.mask;
    tile.kv_head = packing.group_lanes.divide(lane);
    const int lane_in_group = lane - tile.kv_head * packing.group_lanes.value();
    tile.first_head = tile.kv_head * packing.group + (lane_in_group << packing.head_shift);
    tile.head_end = (tile.kv_head + 1) * packing.group;
    const int end = request.queries - ((local - task.piece * tiles) << packing.query_shift);
    const Range used{max(end - (1 << packing.query_shift), 0), end};
    const int heads = min(tile.head_end - tile.first_head, 1 << packing.head_shift);
    task.slabs = ceil_div(((used.size() - 1) << packing.head_shift) + heads, 16);
    tile.first_query = end - max(16 * task.slabs >> packing.head_shift, 1);
    tile.unmasked = tile.mask.seen_by_all(problem.window, used);
    return task;
  }
};

/// What `WarpRows::prepare` does to scores under a scale and softcap alone.
class ScoreScale {
 public:
  INSTRIDE_DEVICE ScoreScale(const Problem& problem, int kv_head)
      : softcap_(problem.softcap), scale_(problem.scale * problem.k_scale.of(kv_head)) {
    if (softcap_ > 0.0f) scale_ = __fdividef(scale_, softcap_);
  }

  template <int Keys>
  INSTRIDE_DEVICE void apply(Accumulator<Keys>& scores) const {
    scores.scale_rows({scale_, scale_});
    if (softcap_ > 0.0f) {
#pragma unroll
      for (float& score : scores.values) score = softcap_ * fast_tanh(score);
    }
  }

 private:
  float softcap_, scale_;
};

/// Leaves the 16 rows from `first_row` to the merging kernel.
template <int Size>
INSTRIDE_DEVICE void warp_write_piece(const Params& params, const Task& task, int first_row,
                                      const Accumulator<Size>& out, const OnlineSoftmax& softmax) {
  const int columns = params.cutter.columns();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Not the LSE: beside a huge score it loses the total.
    const Weight weight{softmax.running_max(half), softmax.row_sum(half)};
    const QueryRow row = params.schedule.row(task.tile, first_row + out.row(half));
    if (!row.used) continue;
    const std::int64_t index =
        params.first_result(task.placement, row.query, row.head) + task.piece;
    if (lane_index() % 4 == 0) params.weights[index] = weight;
    float* values = params.values + index * columns;
#pragma unroll
    for (int entry = 0; entry < out.kPerRow; entry += 2) {
      if (out.column(entry) < columns) {
        reinterpret_cast<float2&>(values[out.column(entry)]) = {out.at(half, entry),
                                                                out.at(half, entry + 1)};
      }
    }
  }
}

/// Once q and the first entries have arrived.
template <class Config, int Slabs>
INSTRIDE_DEVICE void warp_attend(const Params& params, const Task& task, Storage<Config>& shared,
                                 Accumulator<Config::kSize>* out, OnlineSoftmax* softmax) {
  using T = typename Config::Element;
  constexpr int kKeys = Config::kKeys;
  const Problem& problem = params.problem;
  const Tile& tile = task.tile;
  const WarpLoader<Config> loader(problem, shared.entries, tile, task.keys);
  const ScoreScale scale(problem, tile.kv_head);
  const auto rows = [&](int slab) {
    return WarpRows<T, Config::kGeneral>{problem, params.schedule, tile, 16 * slab};
  };
  const auto wait_for_stage = [] {
    wait_for_earlier_copies<2 * kStages - 1>();
    __syncwarp();
  };

  // Steps below 0 only fill the ring.
  const int steps = ceil_div(task.keys.size(), kKeys);
#pragma unroll 1
  for (int step = -kStages; step < steps; ++step) {
    const int coming = step + kStages;
    auto& keys = shared.ring.k[coming % kStages];
    auto& values = shared.ring.v[coming % kStages];

    wait_for_stage();
    const Pages::Place place = loader.locate(coming);
    Accumulator<kKeys> scores[Slabs] = {};
    if (step >= 0) {
      if constexpr (Config::kE4m3) {
        warp_multiply_key_codes(scores, shared.q, keys);
      } else {
        warp_mma_nt(scores, shared.q, 0, keys);
      }
      __syncwarp();
    }
    if (coming < steps) {
      loader.copy(keys, params.k, place, coming);
      loader.copy_entries(coming + kStages);
    }

    wait_for_stage();
    if (step >= 0) {
      const int first_key = loader.first_key(step);
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        if constexpr (!Config::kGeneral) scale.apply(scores[slab]);
        rows(slab).prepare(scores[slab], first_key,
                           rows(slab).template kept_entries<kKeys>(first_key, tile.unmasked));
        softmax[slab].template update_max<false>(scores[slab], 1.0f).apply(out[slab]);
      }
      Fragment<std::conditional_t<Config::kE4m3, Float16, T>, kKeys> weights[Slabs];
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        StepSums sums;
        softmax[slab].template exponentiate<0, kKeys / 16>(weights[slab], sums, scores[slab], 1.0f);
        softmax[slab].add_sums(sums);
        rows(slab).template spared_entries<kKeys>(first_key).clear_others(weights[slab]);
      }
      if constexpr (Config::kE4m3) {
        warp_multiply_value_codes(out, weights, values);
      } else {
        warp_mma_nn<Slabs>(out, weights, values);
      }
      __syncwarp();
    }
    if (coming < steps) loader.copy(values, params.v, place, coming);
  }
}

template <class Config>
INSTRIDE_DEVICE void warp_run(const Params& params, const Task& task, Storage<Config>& shared) {
  using T = typename Config::Element;
  constexpr int kSlabs = Config::kSlabs;
  const Problem& problem = params.problem;
  const Tile& tile = task.tile;
  Accumulator<Config::kSize> out[kSlabs] = {};
  OnlineSoftmax softmax[kSlabs];

  if (task.keys.size() > 0) {
    const WarpLoader<Config> loader(problem, shared.entries, tile, task.keys);
#pragma unroll
    for (int step = 0; step < kStages; ++step) loader.copy_entries(step);
    block_copy<32>(shared.q, params.q, [&](int index) {
      const QueryRow row = params.schedule.row(tile, index);
      return GlobalRow<const T>{problem.q.at<T>(tile.query_outer, row.query, row.head),
                                row.used && index < 16 * task.slabs};
    });
    wait_for_copies();
    __syncwarp();
    if constexpr (Config::kE4m3) warp_reorder_queries(shared.q);

    if (task.slabs == kSlabs) {
      warp_attend<Config, kSlabs>(params, task, shared, out, softmax);
    } else if constexpr (kSlabs > 1) {
      warp_attend<Config, 1>(params, task, shared, out, softmax);
    }
  }

#pragma unroll 1
  for (int slab = 0; slab < min(task.slabs, kSlabs); ++slab) {
    if constexpr (Config::kE4m3) warp_reorder_output(out[0]);
    if (task.placement.cut.pieces > 1) {
      warp_write_piece(params, task, 16 * slab, out[0], softmax[0]);
    } else {
      WarpRows<T, true>{problem, params.schedule, tile, 16 * slab}.write(
          out[0], softmax[0], params.out, ShuffleTranspose{});
    }
    // The second slab takes the place of the first, so that this code exists once.
    out[0] = out[kSlabs - 1];
    softmax[0] = softmax[kSlabs - 1];
  }
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    attend_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  release_next_kernel();
  const int tasks = params.read_counts().tasks;
#pragma unroll 1
  for (int number = static_cast<int>(blockIdx.x); number < tasks;) {
    warp_run(params, Task::warp_find(params, number), shared_storage<Storage<Config>>());
    if (tasks <= params.workers) return;
    if (lane_index() == 0) number = atomicAdd(&params.counts->next_task, 1);
    number = __shfl_sync(kWholeWarp, number, 0);
  }
}

template <class Config>
Attender attender_of() {
  return {Config::kSlabs, kPortableBytes<Storage<Config>>,
          launch_kernel<attend_kernel<Config>, Params>};
}

template <class T, bool E4m3>
Attender attender_in(const Params& params) {
  const Problem& p = params.problem;
  if (p.bias.data != nullptr || p.alibi_slopes.data != nullptr || p.dropout.on() ||
      !params.k.aligned || !params.v.aligned) {
    return attender_of<Config<T, kMostHeadSize, E4m3, true>>();
  }
  const int size = max(p.head_size, p.value_size);
  if (size <= 64) return attender_of<Config<T, 64, E4m3>>();
  if (size <= 128) return attender_of<Config<T, 128, E4m3>>();
  return attender_of<Config<T, kMostHeadSize, E4m3>>();
}

template <class T>
Attender attender_in(const Params& params) {
  return params.problem.e4m3 ? attender_in<T, true>(params) : attender_in<T, false>(params);
}

}  // namespace instride::attention::split
