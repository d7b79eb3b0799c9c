// Attention forward on Ampere and later.
//
// Warp roles. One block a tile. Its four warps all load, and each owns kSlabs times 16 rows. A
// value head wider than kValueSize is split across the grid's y, and each part recomputes the
// scores.
//
// Tiles. Q stays in shared memory; a step takes kKeys rows of K and of V, with one buffer for each.
// V loads under Q * K, and the next K under the softmax and weights * V.
//
// Barriers. Two block-wide ones a step, each after a wait for the copies in flight.
#pragma once

#include "attention/common/engines.hpp"
#include "attention/common/kv_source.cuh"
#include "attention/common/row_fill.hpp"
#include "attention/common/warp_rows.cuh"
#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"

namespace instride::attention::sm80 {

using namespace device;

inline constexpr int kThreads = 128;

struct Params {
  Problem problem;
  Schedule schedule;
  RowFormat q, k, v;
  ResultFormat out;
  CachedOperand cached_k, cached_v[2];  ///< For each part of the value head.
};

template <class Config>
struct Storage {
  using T = typename Config::Element;
  SharedTile<T, 64 * Config::kSlabs, Config::kHeadSize> q;
  SharedTile<T, Config::kKeys, Config::kHeadSize> k;
  SharedTile<T, Config::kKeys, Config::kValueSize> v;
  Tile tile;
};

template <class Config>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Params params) {
  using T = typename Config::Element;
  constexpr int kSlabs = Config::kSlabs;
  constexpr int kKeys = Config::kKeys;
  const Problem& problem = params.problem;
  auto& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) shared.tile = params.schedule.tile(problem, blockIdx.x);
  __syncthreads();
  const Tile& tile = shared.tile;
  int steps_left = tile.steps;
  if (steps_left == 0) return;

  const int first_column = blockIdx.y * Config::kValueSize;
  const int key_outer = tile.key_outer;
  const int kv_head = tile.kv_head;
  const T* keys = problem.k.at<T>(key_outer, 0, kv_head);
  const T* values = problem.v.at<T>(key_outer, 0, kv_head) + first_column * problem.v.column;
  RowFormat value_format = params.v;
  value_format.columns -= first_column;
  int first_key = tile.key_end - kKeys;

  const WarpCachedRows<kKeys / 4, true> cached{Config::kGeneral && problem.e4m3,
                                               static_cast<int>(threadIdx.x / 32) * (kKeys / 4)};
  const auto copy_cached = [&](auto& target, const CachedOperand& operand, int first) {
    const CachedKeys finder(problem, params.schedule, tile);
    const int key = first + cached.first_row + lane_index() % (kKeys / 4);
    Pages::Place place[1];
    finder.find(place, key);
    const auto own = reinterpret_cast<std::uintptr_t>(finder.row(operand, place[0], key));
    cached.copy(target, operand, [&](int i) {
      return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, own, 4 * i + lane_index() / 8));
    });
  };
  const auto copy_keys = [&](int first) {
    if constexpr (Config::kCached) {
      copy_cached(shared.k, params.cached_k, first);
    } else {
      block_copy<kThreads>(shared.k, params.k, keys, problem.k.row, first);
    }
  };
  const auto copy_values = [&] {
    if constexpr (Config::kCached) {
      copy_cached(shared.v, params.cached_v[blockIdx.y], first_key);
    } else {
      block_copy<kThreads>(shared.v, value_format, values, problem.v.row, first_key);
    }
  };
  const auto wait_for = [&](auto& target) {
    wait_for_copies();
    if constexpr (Config::kCached) cached.expand(target);
    __syncthreads();
  };

  block_copy<kThreads>(shared.q, params.q, [&](int index) {
    const QueryRow row = params.schedule.row(tile, index);
    return GlobalRow<const T>{problem.q.at<T>(tile.query_outer, row.query, row.head), row.used};
  });
  copy_keys(first_key);

  const int first_row = warp_index() * 16 * kSlabs;
  const auto rows = [&](int slab) {
    return WarpRows<T, Config::kGeneral>{problem, params.schedule, tile, first_row + 16 * slab};
  };
  const Range unmasked = tile.unmasked;
  const float scale = rows(0).softmax_scale();
  OnlineSoftmax softmax[kSlabs];
  Accumulator<Config::kValueSize> out[kSlabs] = {};

  for (; steps_left > 0; --steps_left, first_key -= kKeys) {
    wait_for(shared.k);
    copy_values();
    Accumulator<kKeys> scores[kSlabs] = {};
    warp_mma_nt(scores, shared.q, first_row, shared.k);

    wait_for(shared.v);
    if (steps_left > 1) copy_keys(first_key - kKeys);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      rows(slab).prepare(scores[slab], first_key,
                         rows(slab).template kept_entries<kKeys>(first_key, unmasked));
      softmax[slab].template update_max<false>(scores[slab], scale).apply(out[slab]);
    }
    // Apart from the branches above, so that the exponentials interleave with the product.
    Fragment<T, kKeys> weights[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      StepSums sums;
      softmax[slab].template exponentiate<0, kKeys / 16>(weights[slab], sums, scores[slab], scale);
      softmax[slab].add_sums(sums);
      rows(slab).template spared_entries<kKeys>(first_key).clear_others(weights[slab]);
    }
    warp_mma_nn<kSlabs>(out, weights, shared.v);
  }

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    rows(slab).write(out[slab], softmax[slab], params.out, ShuffleTranspose{}, first_column);
  }
}

template <class Config>
Status launch_forward(const Problem& problem, const Launch& launch) {
  const Params params{
      problem,
      Schedule::make(problem, Tiling::of_forward(problem, 64 * Config::kSlabs, Config::kKeys),
                     launch.device),
      format_of(problem.q, problem.head_size),
      format_of(problem.k, problem.head_size),
      format_of(problem.v, problem.value_size),
      ResultFormat::of(problem.out, problem.value_size),
      CachedOperand::of(problem, problem.k, problem.head_size),
      {CachedOperand::of(problem, problem.v, problem.value_size),
       CachedOperand::of(problem, problem.v, problem.value_size, Config::kValueSize)}};
  Leftovers leftovers = Leftovers::of_forward(problem);
  leftovers.gaps_are_clear = problem.most_split_queries > 0;
  if (problem.most_split_queries > 0) INSTRIDE_TRY(forward_split(problem, launch));
  if (params.schedule.tiles > 0) {
    const dim3 blocks(params.schedule.tiles, ceil_div(problem.value_size, Config::kValueSize));
    INSTRIDE_TRY(launch_kernel<forward_kernel<Config>>(
        {blocks, kThreads, kPortableBytes<Storage<Config>>}, params, launch));
  }
  return conclude(leftovers, launch);
}

}  // namespace instride::attention::sm80
