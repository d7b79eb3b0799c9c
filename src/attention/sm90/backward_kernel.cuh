// A pass of attention backward (see gpu/pass.cuh) on Hopper. docs/kernels.md gives the reasons.
//
// Warp roles. One block a multiprocessor, which lives until the tiles run out. In warpgroup 0 one
// thread claims tiles and one warp loads. Each consumer warpgroup owns 64 rows of the tile. In the
// fused pass the two consumers exchange dS, and a step later each adds half of dq to sums in L2.
//
// Tiles. The rows' two operands are 64 rows a consumer; a step takes kStep rows of the other two. A
// consumer's step is two products, arithmetic, and one or two more; the other consumers' products
// fill the tensor cores meanwhile.
//
// Barriers. A full and an empty barrier for the next tile's description and for each stage of the
// rows' operands (a ring for each consumer), of k, of v and of dS.
#pragma once

#include "attention/sm90/backward_loader.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

template <class Config>
class BackwardConsumer {
 public:
  INSTRIDE_DEVICE BackwardConsumer(const BackwardParams& params, BackwardStorage<Config>& shared, int warp)
      : pass_(params.pass), dq_sums_(params.dq_sums), shared_(shared), warp_(warp), turns_(warp / 4) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned ordinal = 0;; ++ordinal) {
      shared_.row_ring[warp_ / 4].wait(row_cursor_);
      const Tile& tile = shared_.tiles[ordinal];
      if (tile.steps == 0) break;
      if (Config::kFused) shared_.row_ring[1 - warp_ / 4].wait(row_cursor_);
      run_tile(tile);
    }
    if constexpr ((Config::kX & 32) != 0) shared_.adders[warp_].warp_finish();
  }

 private:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral, Config::kTransposed>;
  using Sums = PassSums<Config, Config::kHeadSize, Config::kValueSize>;
  using Values = std::conditional_t<Config::kTransposed, ColumnValues, RowValues>;
  static constexpr int kStep = Config::kStep;
  /// A step's dq is two squares of 64, one for each consumer: side by side, or else one above the
  /// other.
  using DqPart = Accumulator<64>;
  static constexpr bool kDqSideBySide = kStep == 64;
  static_assert(!Config::kFused || (Config::kWarpgroups == 2 && kStep * Config::kHeadSize == 2 * 64 * 64));

  INSTRIDE_DEVICE void run_tile(const Tile& tile) {
    Rows rows{pass_.problem, pass_.schedule, tile, 16 * warp_};
    const Range own{pass_.schedule.row(tile, warp_ / 4 * 64).query,
                    pass_.schedule.row(tile, warp_ / 4 * 64 + 63).query + 1};
    // In the fused pass each consumer needs the other's dS, so neither skips a step.
    const Range seen = Config::kFused               ? Range{0, tile.key_end}
                       : own.end > tile.first_used ? tile.mask.seen_by_any(pass_.problem.window, own)
                                                   : Range{};
    const Range unmasked = Config::kTransposed && own.begin < tile.first_used
                               ? Range{}
                               : tile.mask.seen_by_all(pass_.problem.window, own);
    Sums sums;
    StepWalk<Config> walk(pass_, tile);
    while (walk.more() && walk.place().first_key >= seen.end) skip(walk);
    if (walk.more() && walk.place().first_key + kStep > seen.begin) {
      run_steps(sums, rows, walk, seen.begin, unmasked);
    } else {
      release_rows();
      turns_.wait();
      turns_.pass();
    }
    while (walk.more()) skip(walk);
    sums.store(rows, pass_, shared_.transposes[warp_]);
  }

  INSTRIDE_DEVICE void skip(StepWalk<Config>& walk) {
    turns_.wait();
    turns_.pass();
    shared_.k_ring.wait(k_cursor_);
    shared_.k_ring.warp_release(k_cursor_);
    shared_.v_ring.wait(v_cursor_);
    shared_.v_ring.warp_release(v_cursor_);
    walk.advance();
  }

  /// Takes the steps down to the one that holds `lowest_key`, in one turn more than their number.
  INSTRIDE_DEVICE void run_steps(Sums& sums, Rows& rows, StepWalk<Config>& walk, int lowest_key, Range unmasked) {
    Accumulator<kStep> scores, slopes;
    Fragment<T, kStep> p, ds;
    const Values row_shifts(statistics().shifts, warp_ % 4 * 16);
    const Values row_deltas(statistics().deltas, warp_ % 4 * 16);
    turns_.wait();
    start_scores(scores, k_cursor_);
    start_slopes(slopes, v_cursor_);
    turns_.pass();
    StepPlace place;
    for (;;) {
      place = walk.place();
      rows.step_head = place.head;
      const auto kept = rows.template kept_entries<kStep>(place.first_key, unmasked);
      warpgroup_wait<0>(scores);
      if constexpr (Config::kFromSlopes) pin(slopes);
      if (!Config::kFromWeights) shared_.v_ring.warp_release(v_cursor_);
      if constexpr (Config::kTransposed) {
        differentiate<Config>(rows, place.first_key, kept, Values(statistics().shifts, 0), Values(statistics().deltas, 0), scores, slopes);
      } else {
        differentiate<Config>(rows, place.first_key, kept, row_shifts, row_deltas, scores, slopes);
      }
      if constexpr (Config::kFromWeights) p.round_from(scores);
      if constexpr (Config::kFromSlopes) ds.round_from(slopes);
      if (!Config::kFromSlopes) {
        __syncwarp();
        shared_.k_ring.warp_release(k_cursor_);
      }
      walk.advance();
      if (!walk.more() || walk.place().first_key + kStep <= lowest_key) break;

      turns_.wait();
      start_sums(sums, p, ds, rows.tile, scores);
      if (Config::kX & 64) warpgroup_wait<0>();
      start_scores(scores, Config::kFromSlopes ? k_cursor_.next() : k_cursor_);
      if (!Config::kFromSlopes || (Config::kX & 1)) turns_.pass();
      if constexpr (Config::kFused) send_dq(rows.tile, place);
      finish_sums<1>(sums);
      start_slopes(slopes, v_cursor_);
      if (Config::kFromSlopes && !(Config::kX & 1)) turns_.pass();
    }
    if (!Config::kFused) release_rows();
    turns_.wait();
    start_sums(sums, p, ds, rows.tile, scores);
    turns_.pass();
    if constexpr (Config::kFused) send_dq(rows.tile, place);
    finish_sums<0>(sums);
    if constexpr (Config::kFused) {
      DqPart dq;
      start_dq(dq);
      stage_dq<0>(dq, rows.tile);
      release_rows();
      if constexpr ((Config::kX & 32) != 0) {
        warp_publish_stores();
        if (dq_target(rows.tile)) shared_.adders[warp_].warp_add(dq_target(rows.tile));
      }
      dq_due_ = false;
    }
  }

  INSTRIDE_DEVICE void release_rows() {
    if (Config::kFused && lane_index() == 0) shared_.row_ring[1 - warp_ / 4].release(row_cursor_);
    shared_.row_ring[warp_ / 4].warp_release(row_cursor_);
  }

  INSTRIDE_DEVICE void start_scores(Accumulator<kStep>& scores, Cursor<Config::kKeyStages> cursor) {
    shared_.k_ring.wait(cursor);
    warpgroup_multiply_transposed(scores, shared_.q[warp_ / 4][row_cursor_.stage()], shared_.k[cursor.stage()]);
  }

  INSTRIDE_DEVICE void start_slopes(Accumulator<kStep>& slopes, Cursor<Config::kValueStages> cursor) {
    shared_.v_ring.wait(cursor);
    if constexpr (Config::kFromSlopes) {
      warpgroup_multiply_transposed(slopes, shared_.out[warp_ / 4][row_cursor_.stage()], shared_.v[cursor.stage()]);
    }
  }

  INSTRIDE_DEVICE void start_sums(Sums& sums, const Fragment<T, kStep>& p, const Fragment<T, kStep>& ds, const Tile& tile, Accumulator<kStep>& spare) {
    DqPart own_dq;
    DqPart& dq = kStep == 64 ? reinterpret_cast<DqPart&>(spare) : own_dq;
    if constexpr (Config::kFused) start_dq(dq);
    if constexpr (Config::kFromWeights) {
      warpgroup_multiply<0, kStep / 16>(sums.from_weights, p, shared_.v[v_cursor_.stage()], true);
    }
    if constexpr (Config::kFromSlopes) {
      warpgroup_multiply<0, kStep / 16>(sums.from_slopes, ds, shared_.k[k_cursor_.stage()], true);
    }
    if constexpr (Config::kFused) {
      shared_.slope_ring.acquire(share_cursor_);
      warp_store(shared_.slopes[share_cursor_.stage()][warp_ / 4], warp_ % 4 * 16, ds);
      stage_dq<2>(dq, tile);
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
      shared_.k_ring.warp_release(k_cursor_);
    }
  }

  /// With no dS due this multiplies whatever the buffer holds, and `stage_dq` drops it.
  INSTRIDE_DEVICE void start_dq(DqPart& dq) {
    if (dq_due_) shared_.slope_ring.wait(dq_cursor_);
    const auto slopes = [&](int owner) -> auto& {
      return shared_.slopes[dq_cursor_.stage()][owner].template part<64>(kDqSideBySide ? 0 : warp_ / 4);
    };
    const auto keys = [&](int owner) -> auto& {
      return shared_.q[owner][row_cursor_.stage()].template part<64>(kDqSideBySide ? warp_ / 4 : 0);
    };
    warpgroup_transposed_multiply<T, 64, 2>(dq, slopes, keys);
  }

  INSTRIDE_DEVICE float* dq_target(const Tile& tile) const {
    const int end = dq_place_.first_key + (kDqSideBySide ? 64 : 64 + warp_ / 4 * 64);
    if (!dq_due_ || end <= 0) return nullptr;
    return dq_sums_.block(tile.batch, tile.key_outer, dq_place_.head, tile.mask.keys - end) + (kDqSideBySide ? warp_ : warp_ % 4) * 16 * 64;
  }

  template <int Pending>
  INSTRIDE_DEVICE void stage_dq(DqPart& dq, const Tile& tile) {
    float* own = (Config::kX & 32) ? nullptr : dq_target(tile);
    warpgroup_wait<Pending>(dq);
    if (!dq_due_) return;
    if constexpr ((Config::kX & 32) != 0) {
      shared_.adders[warp_].warp_stage(dq);
    } else if (own != nullptr) {
#pragma unroll
      for (int i = 0; i < 8; ++i) add_atomically(reinterpret_cast<float4*>(own) + 32 * i + lane_index(), dq.values + 4 * i);
    }
    shared_.slope_ring.warp_release(dq_cursor_);
  }

  INSTRIDE_DEVICE void send_dq(const Tile& tile, const StepPlace& place) {
    warp_publish_stores();
    if (lane_index() == 0) shared_.slope_ring.announce(share_cursor_);
    share_cursor_.advance();
    if constexpr ((Config::kX & 32) != 0) {
      if (float* own = dq_target(tile)) shared_.adders[warp_].warp_add(own);
    }
    dq_due_ = true;
    dq_place_ = place;
  }

  INSTRIDE_DEVICE const auto& statistics() const {
    if constexpr (Config::kTransposed) {
      return shared_.statistics[k_cursor_.stage()];
    } else {
      return shared_.statistics[warp_ / 4][row_cursor_.stage()];
    }
  }

  const PassParams& pass_;
  const DqSums& dq_sums_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const Turns<Config::kWarpgroups> turns_;
  Cursor<Config::kRowStages> row_cursor_;
  Cursor<Config::kKeyStages> k_cursor_;
  Cursor<Config::kValueStages> v_cursor_;
  Cursor<2> share_cursor_, dq_cursor_;
  bool dq_due_ = false;  ///< Whether the step at dq_place_ has yet to add its dq.
  StepPlace dq_place_{};
};

template <class Config>
__global__ void __launch_bounds__(Roles<Config::kWarpgroups>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = shared_storage<BackwardStorage<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize();
  __syncthreads();
  release_next_kernel();

  if (warp < 4) {
    Roles<Config::kWarpgroups>::become_producer();
    if (warp == 0) BackwardLoader<Config>(params, shared).run();
    if (warp == 1 && elect_one()) shared.tiles.run(params.pass.problem, params.pass.schedule, params.claims);
  } else {
    Roles<Config::kWarpgroups>::become_consumer();
    BackwardConsumer<Config>(params, shared, warp - 4).run();
  }
}

/// Launches the passes of one call. They write different gradients, so each starts on the
/// multiprocessors that the one before has left.
class PassLauncher {
 public:
  PassLauncher(const BackwardProblem& problem, const BackwardScratch& scratch, const Launch& launch)
      : problem_(problem), scratch_(scratch), launch_(launch) {}

  template <class Config>
  Status launch() {
    static_assert(sizeof(BackwardStorage<Config>) <= 227 * 1024);
    BackwardParams params;
    params.pass = PassParams::of<Config>(problem_, scratch_, 64 * Config::kWarpgroups, Config::kStep, launch_.device);
    params.claims = Claims::of(params.pass.schedule, launch_.device, scratch_.counters + launched_, false);
    if (params.claims.blocks == 0) return {};
    params.dq_sums = DqSums::of(problem_.forward, scratch_.sums);

    const Problem& p = params.pass.problem;
    const OperandMapper mapper{p, params.pass.schedule};
    const int step_heads = p.kv_heads * params.pass.step_heads;
    INSTRIDE_TRY(mapper.map_queries(params.q, p.q, p.head_size));
    INSTRIDE_TRY(mapper.map_queries(params.out, p.out, p.value_size));
    INSTRIDE_TRY(mapper.map_keys(params.k, p.k, p.head_size, step_heads));
    INSTRIDE_TRY(mapper.map_keys(params.v, p.v, p.value_size, step_heads));
    const Grid grid{dim3(params.claims.blocks), Roles<Config::kWarpgroups>::kThreads,
                    sizeof(BackwardStorage<Config>), launched_++ > 0};
    return launch_kernel<backward_kernel<Config>>(grid, params, launch_);
  }

 private:
  const BackwardProblem& problem_;
  const BackwardScratch& scratch_;
  const Launch& launch_;
  int launched_ = 0;
};

}  // namespace instride::attention::sm90
