// What the roles of the Hopper backward kernel share, and the role that loads.
#pragma once

#include "attention/gpu/pass.cuh"
#include "attention/sm90/dq_sums.hpp"
#include "attention/sm90/feed.cuh"

namespace instride::attention::sm90 {

struct BackwardParams {
  CUtensorMap q, k, v, out;
  PassParams pass;
  Claims claims;
  DqSums dq_sums;
  /// Forward's output, for a pass that computes the statistics. Else null.
  Operand forward_out, dlse;
  bool reads_previous_kernel, stages_bias;
  /// False under a window so narrow that each consumer sees few of a tile's steps. The tile then
  /// takes a lap for each head, and a consumer that is through one starts the next.
  bool takes_turns;
};

template <class Config>
struct BackwardStorage {
  using T = typename Config::Element;
  static constexpr int kWarpgroups = Config::kWarpgroups;
  static constexpr int kStep = Config::kStep;
  static_assert(Config::kRowStages + 4 <= TileFeed::kSlots);

  SharedTile<T, 64, Config::kHeadSize> q[kWarpgroups][Config::kRowStages];
  SharedTile<T, kStep, Config::kHeadSize> k[Config::kKeyStages];
  SharedTile<T, kStep, Config::kValueSize> v[Config::kValueStages];
  Optional<Config::kFromSlopes,
           SharedTile<T, 64, Config::kValueSize>[kWarpgroups][Config::kRowStages]>
      out;
  Optional<Config::kFused, SharedTile<T, 64, kStep>[2][kWarpgroups]> slopes;
  Optional<Config::kFused, SharedAdder<64>[4 * kWarpgroups]> adders;
  std::conditional_t<Config::kTransposeInShared, SharedTranspose, ShuffleTranspose>
      transposes[4 * kWarpgroups];
  Optional<Config::kTransposed, SharedStatistics<kStep>[Config::kKeyStages]> statistics;
  Optional<Config::kStagesBias, SharedBias<kStep, Config::kTransposed>[4 * kWarpgroups]> bias;
  TileFeed tiles;
  Ring<Config::kRowStages> row_ring[kWarpgroups];
  Ring<Config::kKeyStages> k_ring;
  Ring<Config::kValueStages> v_ring;
  Ring<2> slope_ring;

  static constexpr int kRowTiles = Config::kFromSlopes ? 2 : 1;

  /// Each tile is one arrival. A step's statistics come as one from each loading lane. Each lane
  /// that reads those, or the rows' dO, releases their stage.
  INSTRIDE_DEVICE void initialize() {
    tiles.initialize();
    for (auto& ring : row_ring) {
      ring.initialize(Config::kFused ? 8 : Config::kTransposed ? 4 : 128, kRowTiles);
    }
    k_ring.initialize((Config::kTransposed ? 128 : 4) * kWarpgroups, Config::kTransposed ? 33 : 1);
    v_ring.initialize(4 * kWarpgroups);
    slope_ring.initialize(4 * kWarpgroups, 4 * kWarpgroups);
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
      const int laps = Config::kMayLap ? params_.pass.laps : 1;
      for (int lap = 0; lap < laps; ++lap) {
        StepWalk<Config> walk(params_.pass, tile, lap);
        const bool asks = lap + 1 == laps;
        if (asks && walk.steps_left() < TileFeed::kClaimSteps) ask_for_next();
        for (; walk.more(); walk.advance()) {
          if (asks && walk.steps_left() == TileFeed::kClaimSteps) ask_for_next();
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

  INSTRIDE_DEVICE void load_rows(const Tile& tile) {
    const int stage = row_cursor_.stage();
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup) {
      Barrier& full = shared_.row_ring[warpgroup].acquire(row_cursor_);
      const QueryRow row = params_.pass.schedule.row(tile, 64 * warpgroup);
      const int3 at{row.head, row.query, tile.query_outer};
      __syncwarp();
      if (elect_one()) {
        load_tile(shared_.q[warpgroup][stage], params_.q, at, full);
        if constexpr (Config::kFromSlopes) {
          load_tile(shared_.out[warpgroup][stage], params_.out, at, full);
        }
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
    for (auto& ring : shared_.row_ring) {
      Barrier& full = ring.acquire(row_cursor_);
      __syncwarp();
      if (lane_index() < shared_.kRowTiles) full.arrive();
    }
    wait_for_copies();
  }

  const BackwardParams& params_;
  BackwardStorage<Config>& shared_;
  Cursor<Config::kRowStages> row_cursor_;
  Cursor<Config::kKeyStages> k_cursor_;
  Cursor<Config::kValueStages> v_cursor_;
};

}  // namespace instride::attention::sm90
