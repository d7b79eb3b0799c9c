// Attention forward on Hopper. docs/kernels.md has its timeline, and the reasons for this design.
//
// Warp roles. One persistent block an SM. In warpgroup 0 one thread is the tile scheduler, another
// the TMA producer, and two warps write the rows of no sequence. With a KV cache three warps are
// producers instead. Each other warpgroup is a consumer, and owns 64 rows of the tile.
//
// Tiles. Q is 64 x kHeadSize a consumer; a step takes kBlockN rows of K and of V. The steps of all
// a block's tiles form one stream: a step starts Q Kᵀ for its own keys and P V for the step before,
// even when that belongs to the previous tile, whose epilogue it then runs.
//
// Barriers. A full and an empty barrier for the next tile's description and for each stage of Q (a
// pipeline for each consumer), K and V. The consumers ping-pong on named barriers. At one more, two
// warps of warpgroup 0 wait for them to end, to write any NaN after their results.
#pragma once

#include "attention/common/row_fill.cuh"
#include "attention/common/warp_rows.cuh"
#include "attention/sm90/forward/kv_cache_producer.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

template <class Config>
class Consumer {
 public:
  INSTRIDE_DEVICE Consumer(const Params& params, Storage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(warp / 4) {}

  INSTRIDE_DEVICE void run() {
    for (bool has_previous = false; change_tile(has_previous); has_previous = true) {
      while (blocks_.more()) step();
      ++nth_;
    }
  }

 private:
  using T = typename Config::Element;
  using Scores = Accumulator<Config::kBlockN>;
  static constexpr int kSlices = Config::kBlockN / 16;
  /// These slices of the new P are computed while P V still reads the old one's others.
  static constexpr int kEarlySlices = kSlices / 2;

  /// Finishes one tile and takes the first step of the next. Returns false if there is no next.
  /// With no tile on one side, the GEMM on that side reads whatever its buffers hold and is
  /// dropped, which costs less than more copies of this code.
  INSTRIDE_DEVICE bool change_tile(bool has_previous) {
    // Tensor cores: the old tile's last P V, and the new one's first Q Kᵀ.
    if (has_previous) shared_.v_pipeline.wait(v_state_);
    ping_pong_.wait();
    wgmma_start(out_, p_, mn_major(shared_.v[v_state_.stage()]), out_started_);
    out_started_ = false;

    shared_.q_pipeline[warp_ / 4].wait(q_state_);
    const Tile& tile = rows().tile;
    blocks_ = blocks_.before(tile);
    unmasked_ = tile.unmasked;
    const bool has_next = blocks_.more();
    if (has_next) shared_.k_pipeline.wait(k_state_);
    Scores scores;
    start_qk(scores);
    ping_pong_.pass();
    if (has_next) stage_bias(blocks_.current());

    // The old tile's epilogue, under that Q Kᵀ.
    wgmma_wait<1>(out_);
    if (has_previous) {
      shared_.v_pipeline.warp_release(v_state_);
      rows(1).epilogue(out_, softmax_, params_.out, shared_.transposes[warp_]);
    }
    if (!has_next) {
      wgmma_wait<0>(scores);
      return false;
    }

    // The new tile's first row max and P.
    finish_qk<0>(scores);
    StepSums sums;
    softmax_.update_max<true>(scores, rows().softmax_scale());
    exponentiate<0, kSlices>(sums, scores);
    commit_p(sums);
    return true;
  }

  INSTRIDE_DEVICE void step() {
    // Tensor cores: this step's S = Q Kᵀ, and the last one's O += P V in two halves.
    shared_.k_pipeline.wait(k_state_);
    ping_pong_.wait();
    Scores scores;
    start_qk(scores);
    shared_.v_pipeline.wait(v_state_);
    const auto values = mn_major(shared_.v[v_state_.stage()]);
    wgmma_fence();
    wgmma<kEarlySlices>(out_, p_, values, out_started_);
    wgmma_commit();
    wgmma<kSlices - kEarlySlices>(out_, p_, values, true, kEarlySlices, kEarlySlices);
    wgmma_commit();
    ping_pong_.pass();
    out_started_ = true;

    // P = exp(S - running max), under the other consumers' GEMMs. No row max is taken.
    finish_qk<1>(scores);
    StepSums sums;
    bool done = softmax_.settled();
    // This branch also keeps ptxas from moving the wait below ahead of the early slices.
    if (done) exponentiate<0, kEarlySlices>(sums, scores);
    wgmma_wait<0>(out_);
    shared_.v_pipeline.warp_release(v_state_);
    if (done) {
      exponentiate<kEarlySlices, kSlices>(sums, scores);
      done = softmax_.in_range(sums);
    }
    // If P grew too large: row max, rescale O, and exp again.
    if (__builtin_expect(!done, 0)) {
      softmax_.update_max<false>(scores, rows().softmax_scale()).apply(out_);
      exponentiate<0, kSlices>(sums, scores);
    }
    commit_p(sums);
    pin(out_);
  }

  INSTRIDE_DEVICE void start_qk(Scores& scores) {
    blocks_.advance();
    wgmma_start(scores, k_major(shared_.q[warp_ / 4][q_state_.stage()]),
                k_major(shared_.k[k_state_.stage()]), false);
  }

  /// Waits until `Pending` GEMMs are left, frees Q Kᵀ's operands, and turns S into logits.
  template <int Pending>
  INSTRIDE_DEVICE void finish_qk(Scores& scores) {
    const auto mask = rows().mask_of(blocks_.current(), unmasked_);
    dropout_mask_ = rows().dropout_mask_of(blocks_.current());
    wgmma_wait<Pending>(scores);
    shared_.k_pipeline.warp_release(k_state_);
    if (blocks_.left() == 0) shared_.q_pipeline[warp_ / 4].warp_release(q_state_);
    rows().make_logits(scores, blocks_.current(), mask);
    if (blocks_.more()) stage_bias(blocks_.ahead(1));
  }

  INSTRIDE_DEVICE void stage_bias(KeyBlock<Config::kBlockN> block) {
    if constexpr (Config::kStagesBias) {
      auto own = rows();
      own.stage_bias(params_.bias_staging, &shared_.bias[warp_], block);
      staged_bias_ = own.staged_bias;
    }
  }

  template <int Begin, int End>
  INSTRIDE_DEVICE void exponentiate(StepSums& sums, const Scores& scores) {
    softmax_.exponentiate<Begin, End>(p_, sums, scores, rows().softmax_scale());
  }

  INSTRIDE_DEVICE void commit_p(const StepSums& sums) {
    softmax_.add_sums(sums);
    dropout_mask_.clear_others(p_);
  }

  /// This warp's rows of the tile that is `behind` before the current one.
  INSTRIDE_DEVICE WarpRows<T, Config::kGeneral> rows(int behind = 0) const {
    return {params_.problem, params_.schedule, shared_.tiles[nth_ - behind], 16 * warp_, 0,
            staged_bias_};
  }

  const Params& params_;
  Storage<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups> ping_pong_;
  unsigned nth_ = 0;
  PipelineState<Config::kQueryStages> q_state_;
  PipelineState<Config::kStages> k_state_, v_state_;

  KeyBlocks<Config::kBlockN> blocks_;
  Range unmasked_;
  bool out_started_ = false;  ///< Whether out_ holds any P V of the current tile.
  StagedBias staged_bias_;
  EntryMask<Config::kBlockN> dropout_mask_;
  OnlineSoftmax softmax_;
  Fragment<T, Config::kBlockN> p_{};
  Accumulator<Config::kValueSize> out_{};
};

template <class Config>
__global__ void __launch_bounds__(Roles<Config::kWarpgroups>::kThreads, 1)
    forward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<Storage<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.q);
    if (!Config::kKvCache) prefetch_tensor_map(params.k), prefetch_tensor_map(params.v);
    const int writers = Config::kKvCache ? 32 : 1;
    shared.tiles.initialize(writers);
    if constexpr (Config::kKvCache) shared.located.pipeline.initialize(2 * 32, 32);
    for (auto& pipeline : shared.q_pipeline) pipeline.initialize(4);
    shared.k_pipeline.initialize(4 * Config::kWarpgroups, writers);
    shared.v_pipeline.initialize(4 * Config::kWarpgroups, writers);
    shared.faulty = false;
    publish_barriers();
  }
  __syncthreads();

  constexpr int kConsumers = Config::kWarpgroups * kWarpgroupThreads;
  using Own = Roles<Config::kWarpgroups, Config::kKvCache || Config::kShort ? 32 : 24>;
  if (warp < 4) {
    Own::become_producer();
    // With code after these two, their loops would lose the uniform registers.
    if (warp == 0) {
      if constexpr (Config::kKvCache) {
        locate_kv_rows(params, shared);
      } else if (elect_one()) {
        Producer<Config>(params, shared).run();
      }
      return;
    }
    if (warp == 1) {
      if (elect_one()) shared.tiles.run(params.problem, params.schedule, params.tile_counter);
      return;
    }
    if constexpr (Config::kKvCache) {
      if (warp == 2) copy_kv_rows<0>(params, shared, shared.k, shared.k_pipeline);
      if (warp == 3) copy_kv_rows<1>(params, shared, shared.v, shared.v_pipeline);
    } else if (params.problem.max_decode_queries == 0) {
      warp_clear_gaps(params.problem, GappedOutput::of_forward(params.problem),
                      2 * blockIdx.x + warp - 2, 2 * gridDim.x);
    }
    __syncwarp();
    named_sync<kConsumers + 64>(Config::kWarpgroups);
    // Any block may have written a spoiled row, so each ends by writing NaN over all of them.
    if (shared.faulty) {
      warp_mark_faults(params.problem, Faults::of(params.problem),
                       GappedOutput::of_forward(params.problem), warp - 2, 2);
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

}  // namespace instride::attention::sm90
