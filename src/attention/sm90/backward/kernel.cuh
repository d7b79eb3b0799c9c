// A pass of attention backward (see gpu/pass.cuh) on Hopper. docs/kernels.md gives the reasons.
//
// Warp roles. One block a multiprocessor, which lives until the tiles run out. In warpgroup 0 one
// thread claims tiles, one warp loads, and two may do the fused pass's chores (chores.cuh). Each
// other warpgroup owns 64 rows of the tile, except in the paired pass (paired_consumer.cuh).
//
// Tiles. The rows' two operands are 64 rows a consumer; a step takes kStep rows of the other two.
// In its turn at the tensor cores a consumer adds one step to its gradients and starts the next
// step's scores and slopes. It differentiates them during the others' turns.
//
// Barriers. A full and an empty barrier for the next tile's description and for each stage of the
// rows' operands (a ring for each consumer), of k and of v. Named barriers keep the turns; each
// consumer takes one more than a walk has steps. dq_adder.cuh adds those of the fused pass.
#pragma once

#include "attention/sm90/backward/producer.cuh"
#include "attention/sm90/backward/dq_gemm.cuh"
#include "attention/sm90/backward/paired_consumer.cuh"
#include "attention/sm90/backward/row_lse_delta.cuh"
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
        dq_(params.chores.sums, shared, warp) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned ordinal = 0;; ++ordinal) {
      shared_.row_ring[warp_ / 4].wait(row_cursor_);
      const Tile& tile = shared_.tiles[ordinal];
      if (tile.steps == 0) break;
      if constexpr (Config::kFused) {
        shared_.row_ring[1 - warp_ / 4].wait(row_cursor_);
        const int late_chores =
            __shfl_sync(kWholeWarp, shared_.late_chores[row_cursor_.stage()], 0);
        Tile chore;
        if (late_chores > 0) chores().prepare_up_to(late_chores, chore);
        dq_.begin_tile(tile, row_cursor_.stage());
      }
      run_tile(tile);
      if (Config::kFused && params_.chores.list.claimed != nullptr) {
        wait_for_bulk_writes();
        __syncwarp();
        shared_.tile_added[ordinal % 2].warp_arrive();
      }
    }
    if constexpr (Config::kFused) dq_.finish();
  }

 private:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral, Config::kTransposed>;
  using Walk = StepWalk<Config, Config::kMayRise>;
  using Sums = PassSums<Config, Config::kHeadSize, Config::kValueSize>;
  static constexpr int kStep = Config::kStep;

  INSTRIDE_DEVICE auto chores() const { return Chores<T, Config::kHeadSize>(params_.chores); }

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
      Walk walk(pass_, tile, lap);
      while (walk.is_short_of(seen)) skip(walk);
      if (walk.reaches(seen)) {
        run_steps(sums, rows, walk, seen, unmasked, lap + 1 == laps, row_statistics);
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

  INSTRIDE_DEVICE void skip(Walk& walk) {
    turns_.wait();
    turns_.pass();
    shared_.k_ring.wait(k_cursor_);
    release_keys();
    shared_.v_ring.wait(v_cursor_);
    shared_.v_ring.warp_release(v_cursor_);
    walk.advance();
  }

  /// Takes the steps that hold keys of `seen`.
  template <class Finish>
  INSTRIDE_DEVICE void run_steps(Sums& sums, Rows& rows, Walk& walk, Range seen, Range unmasked,
                                 bool last_lap, Finish& row_statistics) {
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
      wgmma_wait<0>(scores);
      pin(slopes);
      if (!Config::kFromWeights) shared_.v_ring.warp_release(v_cursor_);
      differentiate<Config>(rows, place.first_key, kept, spared, statistics, scores, slopes);
      if constexpr (Config::kFromWeights) p.round_from(scores);
      ds.round_from(slopes);
      walk.advance();
      if (!walk.reaches(seen)) break;
      stage_bias(rows, walk.place());

      // P and dS lie in the slopes' registers, so the next slopes wait for the sums.
      turns_.wait();
      start_sums(sums, p, ds, place, scores);
      if (Config::kFused && !DqAdder<Config>::kBorrowsScores) wgmma_wait<0>();
      start_scores(scores, k_cursor_.next());
      finish_sums<1>(sums);
      start_slopes(slopes);
      turns_.pass();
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
    rows.step_head = place.head;
    if constexpr (Config::kStagesBias) {
      rows.stage_bias(params_.bias_staging, &shared_.bias[warp_], place.first_key);
    } else if constexpr (Config::kGeneral && Config::kFused) {
      rows.template stage_bias<kStep>(params_.bias_staging, nullptr, place.first_key);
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

  INSTRIDE_DEVICE void start_scores(Accumulator<kStep>& scores,
                                    PipelineState<Config::kKeyStages> cursor) {
    shared_.k_ring.wait(cursor);
    wgmma_start(scores, k_major(shared_.q[warp_ / 4][row_cursor_.stage()]),
                k_major(shared_.k[cursor.stage()]), false);
  }

  INSTRIDE_DEVICE void start_slopes(Accumulator<kStep>& slopes) {
    shared_.v_ring.wait(v_cursor_);
    wgmma_start(slopes, k_major(shared_.out[warp_ / 4][row_cursor_.stage()]),
                k_major(shared_.v[v_cursor_.stage()]), false);
  }

  /// `scores` is dead here, and the fused pass may use its registers.
  INSTRIDE_DEVICE void start_sums(Sums& sums, const Fragment<T, kStep>& p,
                                  const Fragment<T, kStep>& ds, const StepPlace& place,
                                  Accumulator<kStep>& scores) {
    const auto start_products = [&] {
      if constexpr (Config::kFromWeights) {
        wgmma_start(sums.from_weights, p, mn_major(shared_.v[v_cursor_.stage()]), true);
      }
      wgmma_start(sums.from_slopes, ds, mn_major(shared_.k[k_cursor_.stage()]), true);
    };
    if constexpr (Config::kFused) {
      dq_.step(place, ds, scores, start_products);
    } else {
      start_products();
    }
  }

  template <int Pending>
  INSTRIDE_DEVICE void finish_sums(Sums& sums) {
    wgmma_wait<Pending>();
    if constexpr (Config::kFromWeights) {
      pin(sums.from_weights);
      shared_.v_ring.warp_release(v_cursor_);
    }
    pin(sums.from_slopes);
    release_keys();
  }

  const BackwardParams& params_;
  const PassParams& pass_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups> turns_;
  DqAdder<Config> dq_;
  PipelineState<Config::kRowStages> row_cursor_;
  PipelineState<Config::kKeyStages> k_cursor_;
  PipelineState<Config::kValueStages> v_cursor_;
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

  // Where the consumers can spare registers, the chores get them.
  using Own = Roles<Config::kWarpgroups,
                    (Config::kFused && Config::kHeadSize > 64 && !Config::kGeneral ? 40 : 24)>;
  if (warp < 4) {
    Own::become_producer();
    if (warp == 0) BackwardLoader<Config>(params, shared).run();
    if (warp == 1 && elect_one()) {
      // The fence of a report takes a microsecond, which no consumer can spare.
      const auto report = [&](unsigned ordinal) {
        if (!Config::kFused || params.chores.list.claimed == nullptr) return;
        const Tile& tile = shared.tiles[ordinal];
        shared.tile_added[ordinal % 2].wait_idly(ordinal / 2 % 2);
        count_after_writes(params.chores.list.finished_of(tile.batch, tile.kv_head));
      };
      shared.tiles.template run<Config::kTransposed>(params.pass.problem, params.pass.schedule,
                                                     params.claims, report);
    }
    if constexpr (Config::kFused) {
      if (warp >= 2 && params.chores.list.claimed != nullptr) {
        const Chores<typename Config::Element, Config::kHeadSize> chores(params.chores);
        chores.prepare_up_to(params.chores.list.schedule.tiles, shared.chores[warp - 2]);
        chores.round_share(ChoreList::kWarps * blockIdx.x + warp - 2, shared.out_of_tiles,
                           shared.chores[warp - 2]);
      }
    }
  } else {
    Own::become_consumer();
    if constexpr (!Config::kPaired) {
      BackwardConsumer<Config>(params, shared, warp - 4).run();
    } else if (warp < 8) {
      PairedConsumer<Config, Pass::dv>(params, shared, warp - 4).run();
    } else {
      PairedConsumer<Config, Pass::dk>(params, shared, warp - 8).run();
    }
  }
}

/// Launches the passes of one call. They write different gradients, so the second starts on the
/// multiprocessors that the first has left, unless that computes the statistics.
class PassLauncher {
 public:
  PassLauncher(const BackwardProblem& problem, const BackwardScratch& scratch, const Launch& launch)
      : problem_(problem), scratch_(scratch), launch_(launch) {}

  /// The pass for dq has the shorter tiles, so it comes last if it can.
  template <class ForQueries, class ForKeys>
  Status launch() {
    if (scratch_.wanted.statistics_in_pass) INSTRIDE_TRY(launch_one<ForQueries>());
    INSTRIDE_TRY(launch_one<ForKeys>());
    return scratch_.wanted.statistics_in_pass ? Status{} : launch_one<ForQueries>();
  }

  template <class Config>
  Status launch_one(const ChoreParams* chores = nullptr) {
    BackwardParams params;
    params.pass = PassParams::of<Config>(problem_, scratch_, 64 * Config::kRowGroups, Config::kStep,
                                         launch_.device);
    params.claims =
        Claims::of(params.pass.schedule, launch_.device, scratch_.counters + launched_, false);
    if (params.claims.blocks == 0) return {};
    if (chores != nullptr) params.chores = *chores;
    if (Config::kFused) narrow_sections(params.pass.schedule);
    const bool computes_statistics = scratch_.wanted.statistics_in_pass && !Config::kTransposed;
    params.forward_out = computes_statistics ? problem_.forward.out : Operand{};
    params.dlse = problem_.dlse;
    params.bias_staging =
        StagedBias::form_for(problem_.forward.bias, params.pass.schedule.pack_shift > 0);
    const Window& window = problem_.forward.window;
    params.takes_turns = !Config::kMayLap || window.left + window.right >= 64 * Config::kWarpgroups;
    if (!params.takes_turns) params.pass.laps = std::exchange(params.pass.step_heads, 1);
    params.reads_previous_kernel = launched_++ <= (scratch_.wanted.statistics_in_pass ? 1 : 0);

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
  /// The sums of dq take as much of L2 as q and dO do. They stay there while a section's tiles meet
  /// on the same rows, which ends at about two and a half waves.
  void narrow_sections(Schedule& schedule) const {
    const Side& keys = problem_.forward.keys;
    const int blocks = max(ceil_div(keys.rows, schedule.tile_queries.value()), 1);
    // The schedule rounds a lane's blocks down to a power of two.
    const double rounding = keys.packed() ? 2 : 1.0 * blocks / (1 << floor_log2(blocks));
    const double most = 2.5 * launch_.device.sm_count / schedule.parts.value();
    schedule.level_tiles = static_cast<int>(most / rounding);
    schedule.cached_keys /= 2;
  }

  const BackwardProblem& problem_;
  const BackwardScratch& scratch_;
  const Launch& launch_;
  int launched_ = 0;
};

}  // namespace instride::attention::sm90
