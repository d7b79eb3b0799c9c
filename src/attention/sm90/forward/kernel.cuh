// Attention forward on Hopper. docs/kernels.md gives the reasons for this design.
//
// Warp roles. One block a multiprocessor, which lives until the tiles run out. In warpgroup 0 one
// thread claims tiles, another issues every load, and two warps write the rows of no sequence. With
// a cache three warps load instead. Each other warpgroup owns 64 rows of the tile.
//
// Tiles. Q is 64 x kHeadSize a warpgroup; a step takes kKeys rows of K and of V. The steps of all a
// block's tiles form one stream: a step starts Q * K for its own keys and weights * V for the step
// before, even when that belongs to the previous tile, whose output it then writes.
//
// Barriers. A full and an empty barrier for the next tile's description and for each stage of Q (a
// ring for each warpgroup), K and V. Named barriers make the warpgroups take turns at the products.
// At one more, two warps of warpgroup 0 wait for them to end, to write any NaN after their results.
#pragma once

#include "attention/common/engines.hpp"
#include "attention/common/row_fill.cuh"
#include "attention/common/warp_rows.cuh"
#include "attention/sm90/forward/kv_cache_producer.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

template <class Config>
class Consumer {
 public:
  INSTRIDE_DEVICE Consumer(const Params& params, Storage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turns_(warp / 4) {}

  INSTRIDE_DEVICE void run() {
    for (bool has_previous = false; change_tile(has_previous); has_previous = true) {
      while (steps_left_ > 0) step();
      ++ordinal_;
    }
  }

 private:
  using T = typename Config::Element;
  using Scores = Accumulator<Config::kKeys>;
  static constexpr int kSlices = Config::kKeys / 16;
  /// The new weights of these slices are computed while the product still reads the other old ones.
  static constexpr int kEarlySlices = kSlices / 2;

  /// Finishes one tile and takes the first step of the next. Returns false if there is no next.
  /// With no tile on one side, the product on that side reads whatever its buffers hold and is
  /// dropped, which costs less than more copies of this code.
  INSTRIDE_DEVICE bool change_tile(bool has_previous) {
    if (has_previous) shared_.v_ring.wait(v_cursor_);
    turns_.wait();
    wgmma_start(out_, weights_, mn_major(shared_.v[v_cursor_.stage()]), out_started_);
    out_started_ = false;

    shared_.q_ring[warp_ / 4].wait(q_cursor_);
    const Tile& tile = rows().tile;
    steps_left_ = tile.steps;
    first_key_ = tile.key_end;
    unmasked_ = tile.unmasked;
    const bool has_next = steps_left_ > 0;
    if (has_next) shared_.k_ring.wait(k_cursor_);
    Scores scores;
    start_scores(scores);
    turns_.pass();
    if (has_next) stage_bias(first_key_);

    wgmma_wait<1>(out_);
    if (has_previous) {
      shared_.v_ring.warp_release(v_cursor_);
      rows(1).write(out_, softmax_, params_.out, shared_.transposes[warp_]);
    }
    if (!has_next) {
      wgmma_wait<0>(scores);
      return false;
    }

    take_scores<0>(scores);
    StepSums sums;
    softmax_.update_max<true>(scores, rows().softmax_scale());
    weigh<0, kSlices>(sums, scores);
    accept(sums);
    return true;
  }

  INSTRIDE_DEVICE void step() {
    shared_.k_ring.wait(k_cursor_);
    turns_.wait();
    Scores scores;
    start_scores(scores);
    shared_.v_ring.wait(v_cursor_);
    const auto values = mn_major(shared_.v[v_cursor_.stage()]);
    wgmma_fence();
    wgmma<kEarlySlices>(out_, weights_, values, out_started_);
    wgmma_commit();
    wgmma<kSlices - kEarlySlices>(out_, weights_, values, true, kEarlySlices, kEarlySlices);
    wgmma_commit();
    turns_.pass();
    out_started_ = true;

    take_scores<1>(scores);
    StepSums sums;
    bool done = softmax_.settled();
    // This branch also keeps ptxas from moving the wait below ahead of the early weights.
    if (done) weigh<0, kEarlySlices>(sums, scores);
    wgmma_wait<0>(out_);
    shared_.v_ring.warp_release(v_cursor_);
    if (done) {
      weigh<kEarlySlices, kSlices>(sums, scores);
      done = softmax_.in_range(sums);
    }
    if (__builtin_expect(!done, 0)) {
      softmax_.update_max<false>(scores, rows().softmax_scale()).apply(out_);
      weigh<0, kSlices>(sums, scores);
    }
    accept(sums);
    pin(out_);
  }

  INSTRIDE_DEVICE void start_scores(Scores& scores) {
    --steps_left_;
    first_key_ -= Config::kKeys;
    wgmma_start(scores, k_major(shared_.q[warp_ / 4][q_cursor_.stage()]),
                k_major(shared_.k[k_cursor_.stage()]), false);
  }

  /// Waits until `Pending` products are left, frees the scores' operands and masks them.
  template <int Pending>
  INSTRIDE_DEVICE void take_scores(Scores& scores) {
    const auto kept = rows().template kept_entries<Config::kKeys>(first_key_, unmasked_);
    spared_ = rows().template spared_entries<Config::kKeys>(first_key_);
    wgmma_wait<Pending>(scores);
    shared_.k_ring.warp_release(k_cursor_);
    if (steps_left_ == 0) shared_.q_ring[warp_ / 4].warp_release(q_cursor_);
    rows().prepare(scores, first_key_, kept);
    if (steps_left_ > 0) stage_bias(first_key_ - Config::kKeys);
  }

  INSTRIDE_DEVICE void stage_bias(int first_key) {
    if constexpr (Config::kStagesBias) {
      auto own = rows();
      own.stage_bias(params_.bias_staging, &shared_.bias[warp_], first_key);
      staged_bias_ = own.staged_bias;
    }
  }

  template <int Begin, int End>
  INSTRIDE_DEVICE void weigh(StepSums& sums, const Scores& scores) {
    softmax_.exponentiate<Begin, End>(weights_, sums, scores, rows().softmax_scale());
  }

  INSTRIDE_DEVICE void accept(const StepSums& sums) {
    softmax_.add_sums(sums);
    spared_.clear_others(weights_);
  }

  /// This warp's rows of the tile that is `behind` before the current one.
  INSTRIDE_DEVICE WarpRows<T, Config::kGeneral> rows(int behind = 0) const {
    return {params_.problem, params_.schedule, shared_.tiles[ordinal_ - behind], 16 * warp_, 0,
            staged_bias_};
  }

  const Params& params_;
  Storage<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups> turns_;
  unsigned ordinal_ = 0;
  PipelineState<Config::kQueryStages> q_cursor_;
  PipelineState<Config::kStages> k_cursor_;
  PipelineState<Config::kStages> v_cursor_;

  int steps_left_ = 0;
  int first_key_ = 0;
  Range unmasked_;
  bool out_started_ = false;  ///< Whether out_ holds a part of the current tile.
  StagedBias staged_bias_;
  KeptEntries<Config::kKeys> spared_;
  OnlineSoftmax softmax_;
  Fragment<T, Config::kKeys> weights_{};
  Accumulator<Config::kValueSize> out_{};
};

template <class Config>
__global__ void __launch_bounds__(Roles<Config::kWarpgroups>::kThreads, 1)
    forward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<Storage<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.q);
    if (!Config::kCached) prefetch_tensor_map(params.k), prefetch_tensor_map(params.v);
    const int writers = Config::kCached ? 32 : 1;
    shared.tiles.initialize(writers);
    if constexpr (Config::kCached) shared.found.initialize();
    for (auto& ring : shared.q_ring) ring.initialize(4);
    shared.k_ring.initialize(4 * Config::kWarpgroups, writers);
    shared.v_ring.initialize(4 * Config::kWarpgroups, writers);
    shared.faulty = false;
    publish_barriers();
  }
  __syncthreads();

  constexpr int kConsumers = Config::kWarpgroups * kWarpgroupThreads;
  using Own = Roles<Config::kWarpgroups, Config::kCached || Config::kShort ? 32 : 24>;
  if (warp < 4) {
    Own::become_producer();
    if (warp == 1 && elect_one()) shared.tiles.run(params.problem, params.schedule, params.claims);
    if constexpr (Config::kCached) {
      if (warp == 0) find_cached_rows(params, shared);
      if (warp == 2) copy_cached_rows<0>(params, shared, shared.k, shared.k_ring);
      if (warp == 3) copy_cached_rows<1>(params, shared, shared.v, shared.v_ring);
    } else if (warp == 0) {
      if (elect_one()) Loader<Config>(params, shared).run();
    } else if (warp >= 2 && params.problem.most_split_queries == 0) {
      warp_clear_gaps(params.problem, GappedOutput::of_forward(params.problem),
                      2 * blockIdx.x + warp - 2, 2 * gridDim.x);
    }
    if (warp >= 2) {
      __syncwarp();
      named_sync<kConsumers + 64>(Config::kWarpgroups);
      // Any block may have written a spoiled row, so each ends by writing NaN over all of them.
      if (shared.faulty) {
        warp_mark_faults(params.problem, Faults::of(params.problem),
                         GappedOutput::of_forward(params.problem), warp - 2, 2);
      }
    }
  } else {
    Own::become_consumer();
    // The first loads are under way meanwhile.
    if (Faults::any_among(params.problem, threadIdx.x - kWarpgroupThreads, kConsumers)) {
      shared.faulty = true;
    }
    __syncwarp();
    Consumer<Config>(params, shared, warp - 4).run();
    named_sync<kConsumers + 64>(Config::kWarpgroups);
  }
}

template <class Config>
Status launch_forward(const Problem& problem, const Launch& launch) {
  Params params;
  params.problem = problem;
  params.out = ResultFormat::of(problem.out, problem.value_size);
  const Tiling tiling = Tiling::of_forward(problem, 64 * Config::kWarpgroups, Config::kKeys,
                                           Config::kCached ? kBoxKeys : 1);
  params.schedule = Schedule::make(problem, tiling, launch.device);
  params.bias_staging = StagedBias::form_for(problem.bias, params.schedule.pack_shift > 0);
  void* counter = counter_bytes(problem, launch.device) > 0 ? launch.workspace : nullptr;
  const bool splits = problem.most_split_queries > 0;
  params.claims = Claims::of(params.schedule, launch.device, static_cast<int*>(counter), !splits);
  if (params.claims.blocks == 0) return conclude(Leftovers::of_forward(problem), launch);

  const OperandMapper mapper{problem, params.schedule};
  INSTRIDE_TRY(mapper.map_queries(params.q, problem.q, problem.head_size));
  if constexpr (Config::kCached) {
    params.cached_k = CachedOperand::of(problem, problem.k, problem.head_size);
    params.cached_v = CachedOperand::of(problem, problem.v, problem.value_size);
    params.page_boxes = problem.pages.present() && problem.keys.rows > 0 && !problem.e4m3 &&
                        problem.pages.size.value() % kBoxKeys == 0;
    if (params.page_boxes) {
      INSTRIDE_TRY(mapper.map_pages(params.k, problem.k, problem.head_size, kBoxKeys));
      INSTRIDE_TRY(mapper.map_pages(params.v, problem.v, problem.value_size, kBoxKeys));
    }
  } else {
    INSTRIDE_TRY(mapper.map_keys(params.k, problem.k, problem.head_size, problem.kv_heads));
    INSTRIDE_TRY(mapper.map_keys(params.v, problem.v, problem.value_size, problem.kv_heads));
  }
  if (splits) {
    Launch rest = launch;
    rest.workspace = static_cast<char*>(launch.workspace) + counter_bytes(problem, launch.device);
    auto* remainder = reinterpret_cast<Remainder*>(params.claims.counter);
    params.claims.remainder = remainder;
    INSTRIDE_TRY(forward_split(problem, rest, remainder));
  } else {
    INSTRIDE_TRY(prepare({params.claims.counter},
                         Config::kCached ? Leftovers::of_forward(problem) : Leftovers{}, launch));
  }
  return launch_kernel<forward_kernel<Config>>(
      {dim3(params.claims.blocks), Roles<Config::kWarpgroups>::kThreads,
       kHopperBytes<Storage<Config>>, splits || params.claims.counter != nullptr},
      params, launch);
}

}  // namespace instride::attention::sm90
