// What the roles of the Hopper backward kernel share, and its producer.
#pragma once

#include "attention/common/backward/pass.cuh"
#include "attention/sm90/backward/pre_post.cuh"
#include "attention/sm90/tile_scheduler.cuh"

namespace instride::attention::sm90 {

struct BackwardParams {
  PassOperands<CUtensorMap> maps;
  PassParams pass;
  TileCounter tile_counter;
  /// Forward's output, for a dQ pass that preprocesses. Else null.
  Operand forward_out, dlse;
  bool reads_previous_kernel;
  BiasStaging bias_staging;
  /// False under a window so narrow that each consumer sees few of a tile's steps. The tile then
  /// takes a sweep for each head, and a consumer that is through one starts the next.
  bool ping_pong;
  PrePostParams pre_post;  ///< Of the fused pass.
};

template <class Config>
struct BackwardStorage {
  using T = typename Config::Element;
  static constexpr int kWarpgroups = Config::kWarpgroups;
  static constexpr int kBlockN = Config::kBlockN;
  static constexpr int kResidentGroups = Config::kResidentGroups, kHeld = Config::kHeldColumns;

  SharedTile<T, 64, Config::kHeadSize - kHeld> resident_s[kResidentGroups][Config::kResidentStages];
  SharedTile<T, kBlockN, Config::kHeadSize> streamed_s[Config::kSStages];
  SharedTile<T, kBlockN, Config::kValueSize> streamed_dp[Config::kDpStages];
  SharedTile<T, 64, Config::kValueSize - kHeld> resident_dp[kResidentGroups]
                                                           [Config::kResidentStages];
  Optional<Config::kFused, SharedTile<T, 64, kBlockN>[2][kWarpgroups]> ds;
  Optional<Config::kFused, SharedAdder<64>[4 * kWarpgroups]> adders;
  Optional<Config::kPaired, SharedAccumulator<kBlockN>[4]> p;
  std::conditional_t<Config::kTransposeInShared, SharedTranspose, ShuffleTranspose>
      transposes[4 * kWarpgroups];
  Optional<Config::kTransposed, SharedLseDelta<kBlockN, Config::kGeneral>[Config::kSStages]>
      lse_delta;
  Optional<Config::kStagesBias, SharedBias<kBlockN, Config::kTransposed>[4 * kWarpgroups]> bias;
  /// The general fused pass has no shared memory to spare.
  TileScheduler<Config::kResidentStages,
                Config::kFused && Config::kGeneral ? Config::kResidentStages + 5 : 8>
      tiles;
  Optional<Config::kFused, Tile[PrePostTasks::kWarps]> pre_post;
  Pipeline<Config::kResidentStages> resident_pipeline[kResidentGroups];
  Pipeline<Config::kSStages> s_pipeline;
  Pipeline<Config::kDpStages> dp_pipeline;
  Pipeline<2> ds_pipeline;
  Pipeline<1> p_pipeline;
  /// For each resident stage: the end of the preprocess tasks that its tile waits for, or 0.
  int late_tasks[Config::kResidentStages];
  int out_of_tiles;
  Barrier tile_added[2];  ///< For every other tile: its additions to dQ are complete.

  static constexpr int kResidentTiles = 2;

  /// Each tile is one arrival. A step's `LseDelta`s come as one from each producer lane. Each lane
  /// that reads those, or a resident dO, releases their stage.
  INSTRIDE_DEVICE void initialize() {
    tiles.initialize();
    for (auto& pipeline : resident_pipeline) {
      pipeline.initialize(Config::kFused || Config::kPaired ? 8
                          : Config::kTransposed             ? 4
                                                            : 128,
                          kResidentTiles);
    }
    s_pipeline.initialize((Config::kTransposed ? 128 : 4) * kWarpgroups,
                          Config::kTransposed ? 33 : 1);
    dp_pipeline.initialize(4 * kWarpgroups);
    ds_pipeline.initialize(4 * kWarpgroups, 4 * kWarpgroups);
    if (Config::kPaired) p_pipeline.initialize(128, 128);
    out_of_tiles = 0;
    for (Barrier& barrier : tile_added) barrier.initialize(4 * kWarpgroups);
    publish_barriers();
  }
};

/// A whole warp.
template <class Config>
class BackwardProducer {
 public:
  INSTRIDE_DEVICE BackwardProducer(const BackwardParams& params, BackwardStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned nth = 0;; ++nth) {
      const Tile& tile = shared_.tiles.wait(nth);
      if (tile.steps == 0) return stop_consumers();
      // A lone resident stage is the last to come free, and must not hold up a step.
      int steps_before_resident = Config::kResidentStages > 1 || nth == 0 ? 0 : 1;
      if constexpr (Config::kPaired) prefetch_held(tile);
      if constexpr (Config::kFused) {
        if (wait_for_preprocess(tile)) steps_before_resident = -1;
      }
      const int sweeps = Config::kMaySweep ? params_.pass.sweeps : 1;
      for (int sweep = 0; sweep < sweeps; ++sweep) {
        StepWalk<Config, Config::kMayRise> walk(params_.pass, tile, sweep);
        const bool asks = sweep + 1 == sweeps;
        if (asks && walk.steps_left() < kPrefetchSteps) prefetch_next();
        for (; walk.more(); walk.advance()) {
          if (asks && walk.steps_left() == kPrefetchSteps) prefetch_next();
          if (steps_before_resident-- == 0) load_resident(tile);
          load_streamed(tile, walk.step());
        }
      }
      if (steps_before_resident == 0) load_resident(tile);
    }
  }

 private:
  INSTRIDE_DEVICE void prefetch_next() {
    __syncwarp();
    if (elect_one()) shared_.tiles.prefetch_next();
  }

  /// Returns whether it had to. It has then loaded the resident operands, with which the consumers
  /// hear of it.
  INSTRIDE_DEVICE bool wait_for_preprocess(const Tile& tile) {
    if (params_.pre_post.tasks.claimed == nullptr) return false;
    const PrePost<typename Config::Element, Config::kHeadSize> pre_post(params_.pre_post);
    const Range needed = params_.pre_post.tasks.needed_by(tile.batch, tile.kv_head);
    if (pre_post.are_preprocessed(needed)) return false;
    load_resident(tile, needed.end);
    while (!pre_post.are_preprocessed(needed)) __nanosleep(500);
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
      prefetch(params_.pass.operands.resident_s, p.head_size);
      prefetch(params_.pass.operands.resident_dp, p.value_size);
    }
  }

  INSTRIDE_DEVICE void load_resident(const Tile& tile, int late_tasks = 0) {
    const int stage = resident_state_.stage();
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < Config::kResidentGroups; ++warpgroup) {
      Barrier& full = shared_.resident_pipeline[warpgroup].acquire(resident_state_);
      const QueryRow row = params_.pass.schedule.row(tile, 64 * warpgroup);
      const int3 at{row.head, row.query, tile.query_outer};
      __syncwarp();
      if (elect_one()) {
        if (Config::kFused && warpgroup == 0) shared_.late_tasks[stage] = late_tasks;
        load_tile(shared_.resident_s[warpgroup][stage], params_.maps.resident_s, at, full);
        load_tile(shared_.resident_dp[warpgroup][stage], params_.maps.resident_dp, at, full);
      }
    }
    resident_state_.advance();
  }

  INSTRIDE_DEVICE void load_streamed(const Tile& tile, const Step<Config::kBlockN>& step) {
    const int3 at{step.head, step.block.first_key, tile.key_outer};
    Barrier& s_full = shared_.s_pipeline.acquire(s_state_);
    __syncwarp();
    if (elect_one())
      load_tile(shared_.streamed_s[s_state_.stage()], params_.maps.streamed_s, at, s_full);
    if constexpr (Config::kTransposed) {
      shared_.lse_delta[s_state_.stage()].template copy_step<32>(
          lane_index(), params_.pass.lse_delta, at.z, at.y, at.x);
      s_full.arrive_after_copies();
    }
    s_state_.advance();
    Barrier& dp_full = shared_.dp_pipeline.acquire(dp_state_);
    __syncwarp();
    if (elect_one())
      load_tile(shared_.streamed_dp[dp_state_.stage()], params_.maps.streamed_dp, at, dp_full);
    dp_state_.advance();
  }

  INSTRIDE_DEVICE void stop_consumers() {
    if (Config::kFused && lane_index() == 0) atomicExch(&shared_.out_of_tiles, 1);
    for (auto& pipeline : shared_.resident_pipeline) {
      Barrier& full = pipeline.acquire(resident_state_);
      __syncwarp();
      if (lane_index() < shared_.kResidentTiles) full.arrive();
    }
    wait_for_copies();
  }

  const BackwardParams& params_;
  BackwardStorage<Config>& shared_;
  PipelineState<Config::kResidentStages> resident_state_;
  PipelineState<Config::kSStages> s_state_;
  PipelineState<Config::kDpStages> dp_state_;
};

}  // namespace instride::attention::sm90
