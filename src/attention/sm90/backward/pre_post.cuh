// Before the fused pass adds to a block of the sums of dq, the block is zeroed and its rows'
// statistics are computed. Afterwards it is rounded. These chores are bound by memory and the pass
// is not, so in a long call two of its idle warps do them.
//
// Preparing is claimed from a counter. The loader waits for its tile's chores, and consumers that
// would wait with it take chores too. Whoever waits thus waits for warps that are running, however
// few blocks the card admits. Rounding is dealt out in advance, and a warp drops the rest of its
// share when its block runs out of tiles. round_dq_kernel does what is left.
#pragma once

#include "attention/common/backward/pass.cuh"
#include "attention/sm90/backward/pre_post_tasks.hpp"
#include "device/counter.cuh"
#include "device/launch.cuh"
#include "device/tma.cuh"

namespace instride::attention::sm90 {

struct ChoreParams {
  ChoreList list;
  StatisticsWork statistics;
  DqSums sums;
  Operand dq;
  ResultFormat format;
  int parts;

  static ChoreParams of(const BackwardProblem& backward, const BackwardScratch& scratch,
                        const DeviceFacts& device) {
    const Problem& p = backward.forward;
    int* counters = scratch.counters + BackwardScratch::kPassCounters;
    return {ChoreList::of(p, device, scratch.wanted.statistics_in_pass ? counters : nullptr),
            StatisticsWork::of(backward, scratch),
            DqSums::of(p, scratch.sums),
            backward.dq,
            ResultFormat::of(backward.dq, p.head_size),
            scratch.wanted.parts};
  }
};

/// Every function is for a whole warp. A `Tile&` is room for a chore's description, which the idle
/// warps have no registers for.
template <class T, int Columns>
class Chores {
 public:
  static constexpr int kTileKeys = 128;

  INSTRIDE_DEVICE explicit Chores(const ChoreParams& params)
      : params_(params), list_(params.list) {}

  /// Prepares until the chores below `end` are all claimed.
  INSTRIDE_DEVICE void prepare_up_to(int end, Tile& tile) const {
    using namespace device;
#pragma unroll 1
    while (warp_any(read_counter(list_.claimed) < end)) {
      const int number = warp_claim(list_.claimed);
      if (number >= list_.schedule.tiles) break;
      describe(tile, number);
      if (tile.steps > 0) prepare(tile);
      warp_count_after_writes(list_.prepared + number / ChoreList::kRun);
    }
  }

  INSTRIDE_DEVICE bool are_prepared(Range numbers) const {
    bool all = true;
#pragma unroll 1
    for (int run = numbers.begin / ChoreList::kRun + device::lane_index();
         run * ChoreList::kRun < numbers.end; run += 32) {
      all &= device::acquire_counter(list_.prepared + run) == list_.run_size(run);
    }
    __syncwarp();
    return !device::warp_any(!all);
  }

  /// Rounds this warp's share as its sums become complete, until `stop` is set.
  INSTRIDE_DEVICE void round_share(int warp, const int& stop, Tile& tile) const {
    using namespace device;
    const auto stopped = [&] { return warp_any(read_counter(&stop) != 0); };
#pragma unroll 1
    for (int number = warp; number < list_.schedule.tiles; number += list_.warps) {
      describe(tile, number);
      if (tile.steps > 0) {
        const int* finished = list_.finished_of(tile.batch, tile.kv_head);
        const int reports = ceil_div(tile.mask.keys, kTileKeys) * params_.parts;
        while (warp_any(acquire_counter(finished) < reports) ||
               (reports == 0 && !are_prepared({number, number + 1}))) {
          if (stopped()) return;
          __nanosleep(2000);
        }
        const char* sums = reinterpret_cast<const char*>(block_of(tile));
#pragma unroll
        for (int line = 0; line < kBlockBytes / 128; line += 32) {
          prefetch_to_l2(sums + (line + lane_index()) * 128);
        }
#pragma unroll 1
        for (int piece = 0; piece < 4 * (Columns / 32); ++piece) {
          if (stopped()) return;
          round<32>(tile, piece % 4, piece / 4 * 32);
        }
      }
      if (lane_index() == 0) list_.rounded[warp] = number + list_.warps;
    }
  }

  /// `Width` columns of the block's 16 rows from 16 * `quarter`, held as the fused pass held them.
  template <int Width>
  INSTRIDE_DEVICE void round(const Tile& tile, int quarter, int first_column) const {
    using namespace device;
    const auto place = [](int eighth) { return (eighth / 8 * 32 + eighth % 8) * 32; };
    const float4* source = block_of(tile) + quarter * 256 + place(first_column / 8) + lane_index();
    Accumulator<Width> dq;
#pragma unroll
    for (int i = 0; i < Width / 8; ++i) dq.set_four(i, __ldcs(source + place(i)));
    const float scale = list_.problem.scale;
    WarpRows<T, false>{list_.problem, list_.schedule, tile, 16 * quarter}.store(
        dq, {scale, scale}, params_.dq, params_.format, ShuffleTranspose{}, first_column);
  }

 private:
  static constexpr int kBlockBytes = DqSums::kQueries * Columns * sizeof(float);

  INSTRIDE_DEVICE void describe(Tile& tile, int number) const {
    tile = list_.schedule.tile(list_.problem, number);
    __syncwarp();
  }

  INSTRIDE_DEVICE float4* block_of(const Tile& tile) const {
    const int length = tile.mask.keys - tile.mask.diagonal;
    return reinterpret_cast<float4*>(
        params_.sums.block(tile.first_head, params_.sums.first_block(tile.batch, tile.query_outer),
                           length - tile.first_query - DqSums::kQueries));
  }

  /// The prefetches stand in for the loads in flight that the idle warps have no registers for.
  INSTRIDE_DEVICE void prepare(const Tile& tile) const {
    using namespace device;
#pragma unroll 1
    for (int row = lane_index(); row < DqSums::kQueries; row += 32) {
      params_.statistics.prefetch<T>(tile.query_outer, max(tile.first_query + row, 0),
                                     tile.first_head);
    }
    float4* sums = block_of(tile) + lane_index();
#pragma unroll 8
    for (int i = 0; i < kBlockBytes / 16; i += 32) sums[i] = float4{};
#pragma unroll 1
    for (int row = 0; row < DqSums::kQueries; row += 8) {
      const int query = tile.first_query + row + lane_index() / 4;
      params_.statistics.warp_compute<T>(query >= 0, tile.query_outer, query, tile.first_head);
    }
  }

  const ChoreParams& params_;
  const ChoreList& list_;
};

/// A block for each chore. The last come first, being still in L2.
template <class T, int Columns>
__global__ void __launch_bounds__(128) round_dq_kernel(const __grid_constant__ ChoreParams params) {
  const ChoreList& list = params.list;
  const int number = gridDim.x - 1 - blockIdx.x;
  const Tile tile = list.schedule.tile(list.problem, number);
  device::wait_for_previous_kernel();
  if (tile.steps == 0) return;
  if (list.claimed != nullptr && number < list.rounded[number % list.warps]) return;
  Chores<T, Columns>(params).template round<Columns>(tile, device::warp_index(), 0);
}

template <class T, int Columns>
Status round_dq(const ChoreParams& params, const Launch& launch) {
  if (params.list.schedule.tiles == 0 || params.list.problem.queries.rows == 0) return {};
  return device::launch_kernel<round_dq_kernel<T, Columns>>(
      {dim3(params.list.schedule.tiles), 128, 0, true}, params, launch);
}

}  // namespace instride::attention::sm90
