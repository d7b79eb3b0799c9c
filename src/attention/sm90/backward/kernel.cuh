// A pass of attention backward (see common/backward/pass.cuh) on Hopper. docs/kernels.md has its
// timeline, and the reasons for this design.
//
// Warp roles. One persistent block an SM. In warpgroup 0 one thread is the tile scheduler, one warp
// the producer, and two may preprocess and postprocess for the fused pass (pre_post.cuh). Each
// other warpgroup is a consumer of 64 rows, except in the paired pass (paired_consumer.cuh).
//
// Tiles. The resident operands are 64 rows a consumer; a step takes kBlockN rows of the streamed
// ones. In its turn of the ping-pong a consumer adds one step to its gradients and starts the next
// step's S and dP. It computes P and dS during the others' turns.
//
// Barriers. A full and an empty barrier for the next tile's description and for each stage of the
// resident operands (a pipeline for each consumer) and of each streamed one. The ping-pong is on
// named barriers; each consumer takes one more turn than a walk has steps. dq_gemm.cuh adds those
// of the fused pass.
#pragma once

#include "attention/sm90/backward/dq_gemm.cuh"
#include "attention/sm90/backward/paired_consumer.cuh"
#include "attention/sm90/backward/producer.cuh"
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
        ping_pong_(warp / 4, !Config::kMaySweep || params.ping_pong),
        dq_(params.pre_post.dq_accum, shared, warp) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned nth = 0;; ++nth) {
      shared_.resident_pipeline[warp_ / 4].wait(resident_state_);
      const Tile& tile = shared_.tiles[nth];
      if (tile.steps == 0) break;
      if constexpr (Config::kFused) {
        shared_.resident_pipeline[1 - warp_ / 4].wait(resident_state_);
        const int late_tasks =
            __shfl_sync(kWholeWarp, shared_.late_tasks[resident_state_.stage()], 0);
        Tile task;
        if (late_tasks > 0) pre_post().preprocess_up_to(late_tasks, task);
        dq_.begin_tile(tile, resident_state_.stage());
      }
      run_tile(tile);
      if (Config::kFused && params_.pre_post.tasks.claimed != nullptr) {
        wait_for_bulk_writes();
        __syncwarp();
        shared_.tile_added[nth % 2].warp_arrive();
      }
    }
    if constexpr (Config::kFused) dq_.finish();
  }

 private:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral, Config::kTransposed>;
  using Walk = StepWalk<Config, Config::kMayRise>;
  using Accum = PassAccum<Config, Config::kHeadSize, Config::kValueSize>;
  static constexpr int kBlockN = Config::kBlockN;

  INSTRIDE_DEVICE auto pre_post() const { return PrePost<T, Config::kHeadSize>(params_.pre_post); }

  INSTRIDE_DEVICE void run_tile(const Tile& tile) {
    Rows rows{pass_.problem, pass_.schedule, tile, 16 * warp_};
    auto row_lse_delta = load_lse_delta(rows);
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
    Accum accum;
    const int sweeps = Config::kMaySweep ? pass_.sweeps : 1;
    for (int sweep = 0; sweep < sweeps; ++sweep) {
      Walk walk(pass_, tile, sweep);
      while (walk.blocks().is_short_of(seen)) skip(walk);
      if (walk.blocks().reaches(seen)) {
        run_steps(accum, rows, walk, seen, unmasked, sweep + 1 == sweeps, row_lse_delta);
      } else {
        row_lse_delta();
        if (sweep + 1 == sweeps) release_resident();
        ping_pong_.wait();
        ping_pong_.pass();
      }
      while (walk.more()) skip(walk);
    }
    accum.store(rows, pass_, shared_.transposes[warp_]);
  }

  INSTRIDE_DEVICE void skip(Walk& walk) {
    ping_pong_.wait();
    ping_pong_.pass();
    shared_.s_pipeline.wait(s_state_);
    release_streamed_s();
    shared_.dp_pipeline.wait(dp_state_);
    shared_.dp_pipeline.warp_release(dp_state_);
    walk.advance();
  }

  /// Takes the steps that hold keys of `seen`.
  template <class Finish>
  INSTRIDE_DEVICE void run_steps(Accum& accum, Rows& rows, Walk& walk, Range seen, Range unmasked,
                                 bool last_sweep, Finish& row_lse_delta) {
    Accumulator<kBlockN> scores, dp;
    Fragment<T, kBlockN> p, ds;
    // Prologue: the first step's S and dP.
    ping_pong_.wait();
    start_s(scores, s_state_);
    start_dp(dp);
    ping_pong_.pass();
    stage_bias(rows, walk.step());
    auto lse_delta = row_lse_delta();
    Step<kBlockN> step;
    for (;;) {
      // P and dS, under the other consumers' GEMMs.
      step = walk.step();
      rows.step_head = step.head;
      if constexpr (Config::kTransposed) lse_delta = {shared_.lse_delta[s_state_.stage()], 0};
      const auto mask = rows.mask_of(step.block, unmasked);
      const auto dropout_mask = rows.dropout_mask_of(step.block);
      wgmma_wait<0>(scores);
      pin(dp);
      if (!Config::kHasDv) shared_.dp_pipeline.warp_release(dp_state_);
      differentiate<Config>(rows, step.block, mask, dropout_mask, lse_delta, scores, dp);
      if constexpr (Config::kHasDv) p.round_from(scores);
      ds.round_from(dp);
      walk.advance();
      if (!walk.blocks().reaches(seen)) break;
      stage_bias(rows, walk.step());

      // Tensor cores: this step's gradients, and the next one's S and dP. P and dS lie in dP's
      // registers, so the next dP waits for the gradients.
      ping_pong_.wait();
      start_gradients(accum, p, ds, step, scores);
      if (Config::kFused && !DqGemm<Config>::kBorrowsScores) wgmma_wait<0>();
      start_s(scores, s_state_.next());
      finish_gradients<1>(accum);
      start_dp(dp);
      ping_pong_.pass();
    }
    // The last step's gradients.
    if (!Config::kFused && last_sweep) release_resident();
    ping_pong_.wait();
    start_gradients(accum, p, ds, step, scores);
    ping_pong_.pass();
    finish_gradients<0>(accum);
    if constexpr (Config::kFused) {
      dq_.end_tile();
      release_resident();
    }
  }

  /// Returns the function that gives them. A transposed pass streams them instead.
  INSTRIDE_DEVICE auto load_lse_delta(const Rows& rows) const {
    if constexpr (Config::kTransposed) {
      return [] { return WarpLseDelta<true>{}; };
    } else {
      return [&, pending = RowLseDelta<Config>(params_, rows)]() mutable {
        return pending.finish(params_, rows,
                              shared_.resident_dp[warp_ / 4][resident_state_.stage()]);
      };
    }
  }

  INSTRIDE_DEVICE void stage_bias(Rows& rows, const Step<kBlockN>& step) const {
    rows.step_head = step.head;
    if constexpr (Config::kStagesBias) {
      rows.stage_bias(params_.bias_staging, &shared_.bias[warp_], step.block);
    } else if constexpr (Config::kGeneral && Config::kFused) {
      rows.template stage_bias<kBlockN>(params_.bias_staging, nullptr, step.block);
    }
  }

  INSTRIDE_DEVICE void release_streamed_s() {
    shared_.s_pipeline.template warp_release<Config::kTransposed>(s_state_);
  }

  INSTRIDE_DEVICE void release_resident() {
    __syncwarp();
    if (Config::kFused && lane_index() == 0)
      shared_.resident_pipeline[1 - warp_ / 4].release(resident_state_);
    shared_.resident_pipeline[warp_ / 4].template warp_release<!Config::kTransposed>(
        resident_state_);
  }

  INSTRIDE_DEVICE void start_s(Accumulator<kBlockN>& scores,
                               PipelineState<Config::kSStages> state) {
    shared_.s_pipeline.wait(state);
    wgmma_start(scores, k_major(shared_.resident_s[warp_ / 4][resident_state_.stage()]),
                k_major(shared_.streamed_s[state.stage()]), false);
  }

  INSTRIDE_DEVICE void start_dp(Accumulator<kBlockN>& dp) {
    shared_.dp_pipeline.wait(dp_state_);
    wgmma_start(dp, k_major(shared_.resident_dp[warp_ / 4][resident_state_.stage()]),
                k_major(shared_.streamed_dp[dp_state_.stage()]), false);
  }

  /// `scores` is dead here, and the fused pass may use its registers.
  INSTRIDE_DEVICE void start_gradients(Accum& accum, const Fragment<T, kBlockN>& p,
                                       const Fragment<T, kBlockN>& ds, const Step<kBlockN>& step,
                                       Accumulator<kBlockN>& scores) {
    const auto start_gemms = [&] {
      if constexpr (Config::kHasDv) {
        wgmma_start(accum.dv, p, mn_major(shared_.streamed_dp[dp_state_.stage()]), true);
      }
      wgmma_start(accum.dqk, ds, mn_major(shared_.streamed_s[s_state_.stage()]), true);
    };
    if constexpr (Config::kFused) {
      dq_.step(step, ds, scores, start_gemms);
    } else {
      start_gemms();
    }
  }

  template <int Pending>
  INSTRIDE_DEVICE void finish_gradients(Accum& accum) {
    wgmma_wait<Pending>();
    if constexpr (Config::kHasDv) {
      pin(accum.dv);
      shared_.dp_pipeline.warp_release(dp_state_);
    }
    pin(accum.dqk);
    release_streamed_s();
  }

  const BackwardParams& params_;
  const PassParams& pass_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups> ping_pong_;
  DqGemm<Config> dq_;
  PipelineState<Config::kResidentStages> resident_state_;
  PipelineState<Config::kSStages> s_state_;
  PipelineState<Config::kDpStages> dp_state_;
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

  // Where the consumers can spare registers, the preprocess and postprocess get them.
  using Own = Roles<Config::kWarpgroups,
                    (Config::kFused && Config::kHeadSize > 64 && !Config::kGeneral ? 40 : 24)>;
  if (warp < 4) {
    Own::become_producer();
    if (warp == 0) BackwardProducer<Config>(params, shared).run();
    if (warp == 1 && elect_one()) {
      // The fence of a report takes a microsecond, which no consumer can spare.
      const auto report = [&](unsigned nth) {
        if (!Config::kFused || params.pre_post.tasks.claimed == nullptr) return;
        const Tile& tile = shared.tiles[nth];
        shared.tile_added[nth % 2].wait_idly(nth / 2 % 2);
        count_after_writes(params.pre_post.tasks.finished_of(tile.batch, tile.kv_head));
      };
      shared.tiles.template run<Config::kTransposed>(params.pass.problem, params.pass.schedule,
                                                     params.tile_counter, report);
    }
    if constexpr (Config::kFused) {
      if (warp >= 2 && params.pre_post.tasks.claimed != nullptr) {
        const PrePost<typename Config::Element, Config::kHeadSize> pre_post(params.pre_post);
        pre_post.preprocess_up_to(params.pre_post.tasks.schedule.tiles, shared.pre_post[warp - 2]);
        pre_post.postprocess_share(PrePostTasks::kWarps * blockIdx.x + warp - 2,
                                   shared.out_of_tiles, shared.pre_post[warp - 2]);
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

}  // namespace instride::attention::sm90
