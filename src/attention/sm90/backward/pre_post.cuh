// The fused pass's preprocess and postprocess, in tasks of one m-block. The preprocess zeroes dQ's
// accumulator and computes the rows' deltas, and the postprocess rounds dQ. They are bound by
// memory and the pass is not, so in a long call two of its idle warps do them.
//
// Preprocess tasks are claimed from a counter. The producer waits for its tile's, and consumers
// that would wait with it take tasks too. Whoever waits thus waits for warps that are running,
// however few blocks the GPU admits. Postprocess tasks are dealt out in advance, and a warp drops
// the rest of its share when its block runs out of tiles. postprocess_kernel does what is left.
#pragma once

#include "attention/common/backward/pass.cuh"
#include "attention/sm90/backward/pre_post_tasks.hpp"
#include "device/counter.cuh"
#include "device/launch.cuh"
#include "device/tma.cuh"

namespace instride::attention::sm90 {

struct PrePostParams {
  PrePostTasks tasks;
  Preprocess preprocess;
  DqAccum dq_accum;
  Operand dq;
  ResultFormat format;
  int splits;

  static PrePostParams of(const BackwardProblem& backward, const BackwardScratch& scratch,
                          int columns, const DeviceFacts& device) {
    const Problem& p = backward.forward;
    int* counters = scratch.counters + BackwardScratch::kPassCounters;
    return {PrePostTasks::of(p, device, scratch.wanted.inline_preprocess ? counters : nullptr),
            Preprocess::of(backward, scratch),
            DqAccum::of(p, columns, scratch.dq_accum),
            backward.dq,
            ResultFormat::of(backward.dq, p.head_size),
            scratch.wanted.splits};
  }
};

/// Every function is for a whole warp. A `Tile&` is room for a task's description, which the idle
/// warps have no registers for.
template <class T, int Columns>
class PrePost {
 public:
  static constexpr int kTileKeys = 128;

  INSTRIDE_DEVICE explicit PrePost(const PrePostParams& params)
      : params_(params), tasks_(params.tasks) {}

  /// Preprocesses until the tasks below `end` are all claimed.
  INSTRIDE_DEVICE void preprocess_up_to(int end, Tile& tile) const {
#pragma unroll 1
    while (warp_any(read_counter(tasks_.claimed) < end)) {
      const int number = warp_claim(tasks_.claimed);
      if (number >= tasks_.schedule.tiles) break;
      describe(tile, number);
      if (tile.steps > 0) preprocess(tile);
      warp_count_after_writes(tasks_.preprocessed + number / PrePostTasks::kRun);
    }
  }

  INSTRIDE_DEVICE bool are_preprocessed(Range numbers) const {
    bool all = true;
#pragma unroll 1
    for (int run = numbers.begin / PrePostTasks::kRun + lane_index();
         run * PrePostTasks::kRun < numbers.end; run += 32) {
      all &= acquire_counter(tasks_.preprocessed + run) == tasks_.run_size(run);
    }
    __syncwarp();
    return !warp_any(!all);
  }

  /// Postprocesses this warp's share as the pass completes it, until `stop` is set.
  INSTRIDE_DEVICE void postprocess_share(int warp, const int& stop, Tile& tile) const {
    const auto stopped = [&] { return warp_any(read_counter(&stop) != 0); };
#pragma unroll 1
    for (int number = warp; number < tasks_.schedule.tiles; number += tasks_.warps) {
      describe(tile, number);
      if (tile.steps > 0) {
        const int* finished = tasks_.finished_of(tile.batch, tile.kv_head);
        const int reports = ceil_div(tile.mask.keys, kTileKeys) * params_.splits;
        while (warp_any(acquire_counter(finished) < reports) ||
               (reports == 0 && !are_preprocessed({number, number + 1}))) {
          if (stopped()) return;
          __nanosleep(2000);
        }
        const char* dq_accum = reinterpret_cast<const char*>(block_of(tile));
#pragma unroll
        for (int line = 0; line < kBlockBytes / 128; line += 32) {
          prefetch_to_l2(dq_accum + (line + lane_index()) * 128);
        }
#pragma unroll 1
        for (int i = 0; i < 4 * (Columns / 32); ++i) {
          if (stopped()) return;
          postprocess<32>(tile, i % 4, i / 4 * 32);
        }
      }
      if (lane_index() == 0) tasks_.postprocessed[warp] = number + tasks_.warps;
    }
  }

  /// `Width` columns of the task's 16 rows from 16 * `quarter`, held as the fused pass held them.
  template <int Width>
  INSTRIDE_DEVICE void postprocess(const Tile& tile, int quarter, int first_column) const {
    const auto place = [](int eighth) { return (eighth / 8 * 32 + eighth % 8) * 32; };
    const float4* source = block_of(tile) + quarter * 256 + place(first_column / 8) + lane_index();
    Accumulator<Width> dq;
#pragma unroll
    for (int i = 0; i < Width / 8; ++i) dq.set_four(i, __ldcs(source + place(i)));
    const float scale = tasks_.problem.scale;
    WarpRows<T, false>{tasks_.problem, tasks_.schedule, tile, 16 * quarter}.store(
        dq, {scale, scale}, params_.dq, params_.format, ShuffleTranspose{}, first_column);
  }

 private:
  static constexpr int kBlockBytes = DqAccum::kQueries * Columns * sizeof(float);

  INSTRIDE_DEVICE void describe(Tile& tile, int number) const {
    tile = tasks_.schedule.tile(tasks_.problem, number);
    __syncwarp();
  }

  INSTRIDE_DEVICE float4* block_of(const Tile& tile) const {
    const int length = tile.mask.keys - tile.mask.diagonal;
    return reinterpret_cast<float4*>(params_.dq_accum.block(
        tile.first_head, params_.dq_accum.first_m_block(tile.batch, tile.query_outer),
        length - tile.first_query - DqAccum::kQueries));
  }

  /// The prefetches stand in for the loads in flight that the idle warps have no registers for.
  INSTRIDE_DEVICE void preprocess(const Tile& tile) const {
#pragma unroll 1
    for (int row = lane_index(); row < DqAccum::kQueries; row += 32) {
      params_.preprocess.prefetch<T>(tile.query_outer, max(tile.first_query + row, 0),
                                     tile.first_head);
    }
    float4* dq_accum = block_of(tile) + lane_index();
#pragma unroll 8
    for (int i = 0; i < kBlockBytes / 16; i += 32) dq_accum[i] = float4{};
#pragma unroll 1
    for (int row = 0; row < DqAccum::kQueries; row += 8) {
      const int query = tile.first_query + row + lane_index() / 4;
      params_.preprocess.warp_compute<T>(query >= 0, tile.query_outer, query, tile.first_head);
    }
  }

  const PrePostParams& params_;
  const PrePostTasks& tasks_;
};

/// A block for each task. The last come first, being still in L2.
template <class T, int Columns>
__global__ void __launch_bounds__(128)
    postprocess_kernel(const __grid_constant__ PrePostParams params) {
  const PrePostTasks& tasks = params.tasks;
  const int number = gridDim.x - 1 - blockIdx.x;
  const Tile tile = tasks.schedule.tile(tasks.problem, number);
  wait_for_previous_kernel();
  if (tile.steps == 0) return;
  if (tasks.claimed != nullptr && number < tasks.postprocessed[number % tasks.warps]) return;
  PrePost<T, Columns>(params).template postprocess<Columns>(tile, warp_index(), 0);
}

template <class T, int Columns>
Status postprocess_dq(const PrePostParams& params, const Launch& launch) {
  if (params.tasks.schedule.tiles == 0 || params.tasks.problem.queries.rows == 0) return {};
  return launch_kernel<postprocess_kernel<T, Columns>>(
      {dim3(params.tasks.schedule.tiles), 128, 0, true}, params, launch);
}

}  // namespace instride::attention::sm90
