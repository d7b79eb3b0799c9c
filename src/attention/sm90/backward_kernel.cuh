// A pass of attention backward (see gpu/pass.cuh) on Hopper. docs/kernels.md gives the reasons.
//
// Warp roles. One block a multiprocessor, which lives until the tiles run out. In warpgroup 0 one
// thread claims tiles and one warp loads. Each other warpgroup owns 64 rows of the tile.
//
// Tiles. The rows' two operands are 64 rows a consumer; a step takes kStep rows of the other two.
// In its turn at the tensor cores a consumer adds one step to its gradients and starts the next
// step's scores and slopes. It differentiates them during the others' turns.
//
// Barriers. A full and an empty barrier for the next tile's description and for each stage of the
// rows' operands (a ring for each consumer), of k and of v. Named barriers keep the turns; each
// consumer takes one more than a walk has steps. dq_adder.cuh adds those of the fused pass.
#pragma once

#include "attention/sm90/backward_loader.cuh"
#include "attention/sm90/dq_adder.cuh"
#include "attention/sm90/row_statistics.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

template <class Config>
class BackwardConsumer {
 public:
  INSTRIDE_DEVICE BackwardConsumer(const BackwardParams& params, BackwardStorage<Config>& shared,
                                   int warp)
      : params_(params),
        pass_(params.pass),
        shared_(shared),
        warp_(warp),
        turns_(warp / 4, !Config::kMayLap || params.takes_turns),
        dq_(params.dq_sums, shared, warp) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned ordinal = 0;; ++ordinal) {
      shared_.row_ring[warp_ / 4].wait(row_cursor_);
      const Tile& tile = shared_.tiles[ordinal];
      if (tile.steps == 0) break;
      if constexpr (Config::kFused) {
        shared_.row_ring[1 - warp_ / 4].wait(row_cursor_);
        dq_.begin_tile(tile, row_cursor_.stage());
      }
      run_tile(tile);
    }
    if constexpr (Config::kFused) dq_.finish();
  }

 private:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral, Config::kTransposed>;
  using Sums = PassSums<Config, Config::kHeadSize, Config::kValueSize>;
  static constexpr int kStep = Config::kStep;

  INSTRIDE_DEVICE void run_tile(const Tile& tile) {
    Rows rows{pass_.problem, pass_.schedule, tile, 16 * warp_};
    auto row_statistics = load_statistics(rows);
    const Range own{pass_.schedule.row(tile, warp_ / 4 * 64).query,
                    pass_.schedule.row(tile, warp_ / 4 * 64 + 63).query + 1};
    // In the fused pass each consumer needs the other's dS, so neither skips a step.
    const Range seen = Config::kFused ? Range{0, tile.key_end}
                       : own.end > tile.first_used
                           ? tile.mask.seen_by_any(pass_.problem.window, own)
                           : Range{};
    const Range unmasked = Config::kTransposed && own.begin < tile.first_used
                               ? Range{}
                               : tile.mask.seen_by_all(pass_.problem.window, own);
    Sums sums;
    const int laps = Config::kMayLap ? pass_.laps : 1;
    for (int lap = 0; lap < laps; ++lap) {
      StepWalk<Config> walk(pass_, tile, lap);
      while (walk.more() && walk.place().first_key >= seen.end) skip(walk);
      if (walk.reaches(seen.begin)) {
        run_steps(sums, rows, walk, seen.begin, unmasked, lap + 1 == laps, row_statistics);
      } else {
        row_statistics();
        if (lap + 1 == laps) release_rows();
        turns_.wait();
        turns_.pass();
      }
      while (walk.more()) skip(walk);
    }
    sums.store(rows, pass_, shared_.transposes[warp_]);
  }

  INSTRIDE_DEVICE void skip(StepWalk<Config>& walk) {
    turns_.wait();
    turns_.pass();
    shared_.k_ring.wait(k_cursor_);
    release_keys();
    shared_.v_ring.wait(v_cursor_);
    shared_.v_ring.warp_release(v_cursor_);
    walk.advance();
  }

  /// Takes the steps down to the one that holds `lowest_key`.
  template <class Finish>
  INSTRIDE_DEVICE void run_steps(Sums& sums, Rows& rows, StepWalk<Config>& walk, int lowest_key,
                                 Range unmasked, bool last_lap, Finish& row_statistics) {
    Accumulator<kStep> scores, slopes;
    Fragment<T, kStep> p, ds;
    turns_.wait();
    start_scores(scores, k_cursor_);
    start_slopes(slopes);
    turns_.pass();
    stage_bias(rows, walk.place());
    auto statistics = row_statistics();
    StepPlace place;
    for (;;) {
      place = walk.place();
      rows.step_head = place.head;
      if constexpr (Config::kTransposed) statistics = {shared_.statistics[k_cursor_.stage()], 0};
      const auto kept = rows.template kept_entries<kStep>(place.first_key, unmasked);
      const auto spared = rows.template spared_entries<kStep>(place.first_key);
      warpgroup_wait<0>(scores);
      if constexpr (Config::kFromSlopes) pin(slopes);
      if (!Config::kFromWeights) shared_.v_ring.warp_release(v_cursor_);
      differentiate<Config>(rows, place.first_key, kept, spared, statistics, scores, slopes);
      if constexpr (Config::kFromWeights) p.round_from(scores);
      if constexpr (Config::kFromSlopes) ds.round_from(slopes);
      if (!Config::kFromSlopes) release_keys();
      walk.advance();
      if (!walk.reaches(lowest_key)) break;
      stage_bias(rows, walk.place());

      // P and dS lie in the slopes' registers, so the next slopes wait for the sums.
      turns_.wait();
      start_sums(sums, p, ds, place, scores);
      if (Config::kFused && !DqAdder<Config>::kBorrowsScores) warpgroup_wait<0>();
      start_scores(scores, Config::kFromSlopes ? k_cursor_.next() : k_cursor_);
      if (!Config::kFromSlopes) turns_.pass();
      finish_sums<1>(sums);
      start_slopes(slopes);
      if (Config::kFromSlopes) turns_.pass();
    }
    if (!Config::kFused && last_lap) release_rows();
    turns_.wait();
    start_sums(sums, p, ds, place, scores);
    turns_.pass();
    finish_sums<0>(sums);
    if constexpr (Config::kFused) {
      dq_.end_tile();
      release_rows();
    }
  }

  /// Returns the function that gives them. A transposed pass has statistics for each step instead.
  INSTRIDE_DEVICE auto load_statistics(const Rows& rows) const {
    if constexpr (Config::kTransposed) {
      return [] { return WarpStatistics<true>{}; };
    } else {
      return [&, pending = RowStatistics<Config>(params_, rows)]() mutable {
        return pending.finish(params_, rows, shared_.out[warp_ / 4][row_cursor_.stage()]);
      };
    }
  }

  INSTRIDE_DEVICE void stage_bias(Rows& rows, const StepPlace& place) const {
    if constexpr (Config::kStagesBias) {
      rows.step_head = place.head;
      if (params_.stages_bias)
        rows.staged_bias = rows.stage_bias(shared_.bias[warp_], place.first_key);
      rows.staged_bias.bytes = shared_.bias[warp_].bytes;
    }
  }

  INSTRIDE_DEVICE void release_keys() {
    shared_.k_ring.template warp_release<Config::kTransposed>(k_cursor_);
  }

  INSTRIDE_DEVICE void release_rows() {
    __syncwarp();
    if (Config::kFused && lane_index() == 0) shared_.row_ring[1 - warp_ / 4].release(row_cursor_);
    shared_.row_ring[warp_ / 4].template warp_release<!Config::kTransposed>(row_cursor_);
  }

  INSTRIDE_DEVICE void start_scores(Accumulator<kStep>& scores, Cursor<Config::kKeyStages> cursor) {
    shared_.k_ring.wait(cursor);
    warpgroup_multiply_transposed(scores, shared_.q[warp_ / 4][row_cursor_.stage()],
                                  shared_.k[cursor.stage()]);
  }

  INSTRIDE_DEVICE void start_slopes(Accumulator<kStep>& slopes) {
    shared_.v_ring.wait(v_cursor_);
    if constexpr (Config::kFromSlopes) {
      warpgroup_multiply_transposed(slopes, shared_.out[warp_ / 4][row_cursor_.stage()],
                                    shared_.v[v_cursor_.stage()]);
    }
  }

  /// `scores` is dead here, and the fused pass may use its registers.
  INSTRIDE_DEVICE void start_sums(Sums& sums, const Fragment<T, kStep>& p,
                                  const Fragment<T, kStep>& ds, const StepPlace& place,
                                  Accumulator<kStep>& scores) {
    const auto start_products = [&] {
      if constexpr (Config::kFromWeights) {
        warpgroup_multiply<0, kStep / 16>(sums.from_weights, p, shared_.v[v_cursor_.stage()], true);
      }
      if constexpr (Config::kFromSlopes) {
        warpgroup_multiply<0, kStep / 16>(sums.from_slopes, ds, shared_.k[k_cursor_.stage()], true);
      }
    };
    if constexpr (Config::kFused) {
      dq_.step(place, ds, scores, start_products);
    } else {
      start_products();
    }
  }

  template <int Pending>
  INSTRIDE_DEVICE void finish_sums(Sums& sums) {
    warpgroup_wait<Pending>();
    if constexpr (Config::kFromWeights) {
      pin(sums.from_weights);
      shared_.v_ring.warp_release(v_cursor_);
    }
    if constexpr (Config::kFromSlopes) {
      pin(sums.from_slopes);
      release_keys();
    }
  }

  const BackwardParams& params_;
  const PassParams& pass_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const Turns<Config::kWarpgroups> turns_;
  DqAdder<Config> dq_;
  Cursor<Config::kRowStages> row_cursor_;
  Cursor<Config::kKeyStages> k_cursor_;
  Cursor<Config::kValueStages> v_cursor_;
};

template <class Config>
__global__ void __launch_bounds__(Roles<Config::kWarpgroups>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = shared_storage<BackwardStorage<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize();
  __syncthreads();
  if (params.reads_previous_kernel) wait_for_previous_kernel();
  release_next_kernel();

  if (warp < 4) {
    Roles<Config::kWarpgroups>::become_producer();
    if (warp == 0) BackwardLoader<Config>(params, shared).run();
    if (warp == 1 && elect_one()) {
      shared.tiles.template run<Config::kTransposed>(params.pass.problem, params.pass.schedule,
                                                     params.claims);
    }
  } else {
    Roles<Config::kWarpgroups>::become_consumer();
    BackwardConsumer<Config>(params, shared, warp - 4).run();
  }
}

/// Launches the passes of one call. They write different gradients, so each starts on the
/// multiprocessors that the one before has left, unless that computes the statistics.
class PassLauncher {
 public:
  PassLauncher(const BackwardProblem& problem, const BackwardScratch& scratch, const Launch& launch)
      : problem_(problem), scratch_(scratch), launch_(launch) {}

  /// The pass for dq has the shorter tiles, so it comes last if it can.
  template <class ForQueries, class ForKeys, class... More>
  Status launch() {
    if (scratch_.statistics_with_dq) INSTRIDE_TRY(launch_one<ForQueries>());
    INSTRIDE_TRY(launch_one<ForKeys>());
    if constexpr (sizeof...(More) > 0) INSTRIDE_TRY(launch_one<More...>());
    return scratch_.statistics_with_dq ? Status{} : launch_one<ForQueries>();
  }

  template <class Config>
  Status launch_one() {
    BackwardParams params;
    params.pass = PassParams::of<Config>(problem_, scratch_, 64 * Config::kWarpgroups,
                                         Config::kStep, launch_.device);
    params.claims =
        Claims::of(params.pass.schedule, launch_.device, scratch_.counters + launched_, false);
    if (params.claims.blocks == 0) return {};
    params.dq_sums = DqSums::of(problem_.forward, scratch_.sums);
    const bool computes_statistics = scratch_.statistics_with_dq && !Config::kTransposed;
    params.forward_out = computes_statistics ? problem_.forward.out : Operand{};
    params.dlse = problem_.dlse;
    params.stages_bias = StagedBias::suits(problem_.forward.bias);
    const Window& window = problem_.forward.window;
    params.takes_turns = !Config::kMayLap || window.left + window.right >= 64 * Config::kWarpgroups;
    if (!params.takes_turns) params.pass.laps = std::exchange(params.pass.step_heads, 1);
    params.reads_previous_kernel = launched_++ <= (scratch_.statistics_with_dq ? 1 : 0);

    const Problem& p = params.pass.problem;
    const OperandMapper mapper{p, params.pass.schedule};
    const int step_heads = p.kv_heads * params.pass.step_heads * params.pass.laps;
    INSTRIDE_TRY(mapper.map_queries(params.q, p.q, p.head_size));
    INSTRIDE_TRY(mapper.map_queries(params.out, p.out, p.value_size));
    INSTRIDE_TRY(mapper.map_keys(params.k, p.k, p.head_size, step_heads));
    INSTRIDE_TRY(mapper.map_keys(params.v, p.v, p.value_size, step_heads));
    const Grid grid{dim3(params.claims.blocks), Roles<Config::kWarpgroups>::kThreads,
                    kHopperBytes<BackwardStorage<Config>>, true};
    return launch_kernel<backward_kernel<Config>>(grid, params, launch_);
  }

 private:
  const BackwardProblem& problem_;
  const BackwardScratch& scratch_;
  const Launch& launch_;
  int launched_ = 0;
};

}  // namespace instride::attention::sm90
