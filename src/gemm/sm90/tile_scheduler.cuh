// What Hopper's persistent GEMM kernels have in common: how a cluster of two blocks starts, and how
// its warps learn of their tiles.
#pragma once

#include "device/launch.cuh"
#include "device/tma.cuh"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm::sm90 {

using namespace device;

inline constexpr int kConsumerWarps = 8;

/// The block of columns that this block loads, of the two in a cluster's tile.
INSTRIDE_DEVICE int own_block(const Tile& tile) { return 2 * tile.column + cluster_rank(); }

/// The tiles of a cluster, the last of which has no rows. One thread of the first block writes them
/// to both, and each warp that reads keeps its own pipeline state.
class TileScheduler {
 public:
  static constexpr int kSlots = 4;
  /// The producer asks for the next tile with this many steps left: soon enough to hide the atomic,
  /// and no sooner, since a tile taken early may wait while another cluster is idle.
  static constexpr int kLookAheadSteps = 6;

  INSTRIDE_DEVICE void initialize(int reading_warps) {
    pipeline_.initialize(2 * reading_warps);
    asked_.initialize(1);
  }

  INSTRIDE_DEVICE Tile warp_take(PipelineState<kSlots>& state) {
    pipeline_.wait(state);
    Tile tile = tiles_[state.stage()];
    // A reduction's result lies in a uniform register, and so does all that follows from it.
    const auto make_uniform = [](auto&... fields) {
      ((fields = __reduce_max_sync(kWholeWarp, fields)), ...);
    };
    auto& [rows, first_row, column, group, tallest, steps, first_k, k_origin] = tile;
    make_uniform(rows, first_row, column, group, tallest, steps, first_k, k_origin);
    __syncwarp();
    pipeline_.warp_release_in(0, state);
    state.advance();
    return tile;
  }

  /// From one warp of each block, once for each tile that has rows.
  INSTRIDE_DEVICE void warp_ask_for_next() {
    if (cluster_rank() == 0 && elect_one()) asked_.arrive();
  }

  /// A cluster's first tile is its own index. Without a counter they go on round-robin.
  INSTRIDE_DEVICE void run(const Work& work, Tile tile) {
    const int clusters = static_cast<int>(gridDim.x / 2);
    int number = static_cast<int>(blockIdx.x / 2);
    PipelineState<kSlots> state;
    for (;; state.advance()) {
      Barrier& full = pipeline_.acquire(state);
      for (int rank = 0; rank < 2; ++rank) full.send_to(rank, tiles_[state.stage()], tile);
      if (tile.rows == 0) break;
      asked_.wait_idly(state.stage() % 2);
      number = clusters + (work.counter != nullptr ? atomicAdd(work.counter, 1) : number);
      tile = work.schedule.tile(number);
    }
    // This block must outlive the other's last signal to it.
    pipeline_.acquire_idly(PipelineState<kSlots>(state.stage() + kSlots * (state.parity() + 1)));
  }

 private:
  Tile tiles_[kSlots];
  Pipeline<kSlots> pipeline_;
  Barrier asked_;
};

/// Every thread calls this first, once thread 0 has initialised the barriers. Warp 1 must then pass
/// the result to `schedule_tiles`.
INSTRIDE_DEVICE Tile begin_cluster(const Work& work, int warp) {
  __syncwarp();
  cluster_arrive();
  // The first tile is found under the kernel before, if it can be. The next kernel is released
  // after the wait, so that an independent GEMM starts only once what both read is written.
  Tile first;
  if (warp == 1 && cluster_rank() == 0) {
    if (!work.scheduled) wait_for_previous_kernel();
    first = work.schedule.tile(static_cast<int>(blockIdx.x / 2));
  }
  __syncthreads();
  cluster_wait();
  if (!work.independent) wait_for_previous_kernel();
  release_next_kernel();
  return first;
}

INSTRIDE_DEVICE void schedule_tiles(const Work& work, TileScheduler& tiles, const Tile& first) {
  if (cluster_rank() == 0 && elect_one()) tiles.run(work, first);
  __syncwarp();
  wait_for_previous_kernel();
}

template <auto Kernel, class Storage, class AnyParams>
Status launch_clusters(int warpgroups, const AnyParams& params, const Launch& launch) {
  const int clusters = min(params.work.schedule.bound(), clusters_of(launch.device));
  return launch_kernel<Kernel>(
      {dim3(2 * clusters), warpgroups * kWarpgroupThreads, kHopperBytes<Storage>, true}, params,
      launch);
}

}  // namespace instride::gemm::sm90
