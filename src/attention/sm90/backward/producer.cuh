// What the roles of the Hopper backward kernel share, and the role that loads.
#pragma once

#include "attention/common/backward/pass.cuh"
#include "attention/sm90/backward/pre_post.cuh"
#include "attention/sm90/tile_scheduler.cuh"

namespace instride::attention::sm90 {

struct BackwardParams {
  CUtensorMap q, k, v, out;
  PassParams pass;
  Claims claims;
  /// Forward's output, for a pass that computes the statistics. Else null.
  Operand forward_out, dlse;
  bool reads_previous_kernel;
  BiasStaging bias_staging;
  /// False under a window so narrow that each consumer sees few of a tile's steps. The tile then
  /// takes a lap for each head, and a consumer that is through one starts the next.
  bool takes_turns;
  ChoreParams chores;  ///< Of the fused pass.
};

template <class Config>
struct BackwardStorage {
  using T = typename Config::Element;
  static constexpr int kWarpgroups = Config::kWarpgroups;
  static constexpr int kStep = Config::kStep;
  static constexpr int kRowGroups = Config::kRowGroups, kHeld = Config::kHeldColumns;

  SharedTile<T, 64, Config::kHeadSize - kHeld> q[kRowGroups][Config::kRowStages];
  SharedTile<T, kStep, Config::kHeadSize> k[Config::kKeyStages];
  SharedTile<T, kStep, Config::kValueSize> v[Config::kValueStages];
  SharedTile<T, 64, Config::kValueSize - kHeld> out[kRowGroups][Config::kRowStages];
  Optional<Config::kFused, SharedTile<T, 64, kStep>[2][kWarpgroups]> slopes;
  Optional<Config::kFused, SharedAdder<64>[4 * kWarpgroups]> adders;
  Optional<Config::kPaired, SharedAccumulator<kStep>[4]> weights;
  std::conditional_t<Config::kTransposeInShared, SharedTranspose, ShuffleTranspose>
      transposes[4 * kWarpgroups];
  Optional<Config::kTransposed, SharedStatistics<kStep, Config::kGeneral>[Config::kKeyStages]>
      statistics;
  Optional<Config::kStagesBias, SharedBias<kStep, Config::kTransposed>[4 * kWarpgroups]> bias;
  /// The general fused pass has no shared memory to spare.
  TileFeed<Config::kRowStages, Config::kFused && Config::kGeneral ? Config::kRowStages + 5 : 8>
      tiles;
  Optional<Config::kFused, Tile[ChoreList::kWarps]> chores;
  Pipeline<Config::kRowStages> row_ring[kRowGroups];
  Pipeline<Config::kKeyStages> k_ring;
  Pipeline<Config::kValueStages> v_ring;
  Pipeline<2> slope_ring;
  Pipeline<1> weight_ring;
  /// For each stage of the rows: the end of the chores that its tile waits for, or 0.
  int late_chores[Config::kRowStages];
  int out_of_tiles;
  Barrier tile_added[2];  ///< For every other tile: its additions to dq are complete.

  static constexpr int kRowTiles = 2;

  /// Each tile is one arrival. A step's statistics come as one from each loading lane. Each lane
  /// that reads those, or the rows' dO, releases their stage.
  INSTRIDE_DEVICE void initialize() {
    tiles.initialize();
    for (auto& ring : row_ring) {
      ring.initialize(Config::kFused || Config::kPaired ? 8
                      : Config::kTransposed             ? 4
                                                        : 128,
                      kRowTiles);
    }
    k_ring.initialize((Config::kTransposed ? 128 : 4) * kWarpgroups, Config::kTransposed ? 33 : 1);
    v_ring.initialize(4 * kWarpgroups);
    slope_ring.initialize(4 * kWarpgroups, 4 * kWarpgroups);
    if (Config::kPaired) weight_ring.initialize(128, 128);
    out_of_tiles = 0;
    for (Barrier& barrier : tile_added) barrier.initialize(4 * kWarpgroups);
    publish_barriers();
  }
};

/// A whole warp.
template <class Config>
class BackwardLoader {
 public:
  INSTRIDE_DEVICE BackwardLoader(const BackwardParams& params, BackwardStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned ordinal = 0;; ++ordinal) {
      const Tile& tile = shared_.tiles.wait(ordinal);
      if (tile.steps == 0) return stop_consumers();
      // With one buffer the rows' operands are the last to come free, and must not hold up a step.
      int steps_before_rows = Config::kRowStages > 1 || ordinal == 0 ? 0 : 1;
      if constexpr (Config::kPaired) prefetch_held(tile);
      if constexpr (Config::kFused) {
        if (wait_for_chores(tile)) steps_before_rows = -1;
      }
      const int laps = Config::kMayLap ? params_.pass.laps : 1;
      for (int lap = 0; lap < laps; ++lap) {
        StepWalk<Config, Config::kMayRise> walk(params_.pass, tile, lap);
        const bool asks = lap + 1 == laps;
        if (asks && walk.steps_left() < kClaimSteps) ask_for_next();
        for (; walk.more(); walk.advance()) {
          if (asks && walk.steps_left() == kClaimSteps) ask_for_next();
          if (steps_before_rows-- == 0) load_rows(tile);
          load_step(tile, walk.place());
        }
      }
      if (steps_before_rows == 0) load_rows(tile);
    }
  }

 private:
  INSTRIDE_DEVICE void ask_for_next() {
    __syncwarp();
    if (elect_one()) shared_.tiles.ask_for_next();
  }

  /// Returns whether it had to. It has then loaded the rows, with which the consumers hear of it.
  INSTRIDE_DEVICE bool wait_for_chores(const Tile& tile) {
    if (params_.chores.list.claimed == nullptr) return false;
    const Chores<typename Config::Element, Config::kHeadSize> chores(params_.chores);
    const Range needed = params_.chores.list.needed_by(tile.batch, tile.kv_head);
    if (chores.are_prepared(needed)) return false;
    load_rows(tile, needed.end);
    while (!chores.are_prepared(needed)) __nanosleep(500);
    return true;
  }

  INSTRIDE_DEVICE void prefetch_held(const Tile& tile) const {
    const Problem& p = params_.pass.problem;
    using T = typename Config::Element;
#pragma unroll 1
    for (int line = lane_index(); line < Config::kHeldColumns; line += 32) {
      const int row = max(tile.first_query + line % 64, 0);
      const int column = Config::kHeadSize - Config::kHeldColumns + line / 64 * 64;
      const auto prefetch = [&](const Operand& operand, int columns) {
        if (column < columns)
          prefetch_to_l2(operand.at<T>(tile.query_outer, row, tile.first_head) + column);
      };
      prefetch(p.q, p.head_size);
      prefetch(p.out, p.value_size);
    }
  }

  INSTRIDE_DEVICE void load_rows(const Tile& tile, int late_chores = 0) {
    const int stage = row_cursor_.stage();
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < Config::kRowGroups; ++warpgroup) {
      Barrier& full = shared_.row_ring[warpgroup].acquire(row_cursor_);
      const QueryRow row = params_.pass.schedule.row(tile, 64 * warpgroup);
      const int3 at{row.head, row.query, tile.query_outer};
      __syncwarp();
      if (elect_one()) {
        if (Config::kFused && warpgroup == 0) shared_.late_chores[stage] = late_chores;
        load_tile(shared_.q[warpgroup][stage], params_.q, at, full);
        load_tile(shared_.out[warpgroup][stage], params_.out, at, full);
      }
    }
    row_cursor_.advance();
  }

  INSTRIDE_DEVICE void load_step(const Tile& tile, const StepPlace& place) {
    const int3 at{place.head, place.first_key, tile.key_outer};
    Barrier& k_full = shared_.k_ring.acquire(k_cursor_);
    __syncwarp();
    if (elect_one()) load_tile(shared_.k[k_cursor_.stage()], params_.k, at, k_full);
    if constexpr (Config::kTransposed) {
      shared_.statistics[k_cursor_.stage()].template copy_step<32>(
          lane_index(), params_.pass.statistics, at.z, at.y, at.x);
      k_full.arrive_after_copies();
    }
    k_cursor_.advance();
    Barrier& v_full = shared_.v_ring.acquire(v_cursor_);
    __syncwarp();
    if (elect_one()) load_tile(shared_.v[v_cursor_.stage()], params_.v, at, v_full);
    v_cursor_.advance();
  }

  INSTRIDE_DEVICE void stop_consumers() {
    if (Config::kFused && lane_index() == 0) atomicExch(&shared_.out_of_tiles, 1);
    for (auto& ring : shared_.row_ring) {
      Barrier& full = ring.acquire(row_cursor_);
      __syncwarp();
      if (lane_index() < shared_.kRowTiles) full.arrive();
    }
    wait_for_copies();
  }

  const BackwardParams& params_;
  BackwardStorage<Config>& shared_;
  PipelineState<Config::kRowStages> row_cursor_;
  PipelineState<Config::kKeyStages> k_cursor_;
  PipelineState<Config::kValueStages> v_cursor_;
};

}  // namespace instride::attention::sm90
