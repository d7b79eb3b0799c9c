// The consumers of the dK/dV pass at head sizes where a warpgroup can hold only one accumulator.
//
// Both take the same 64 keys. One computes S, P and dV. The other computes dP, takes P from it
// through shared memory, and computes dS and dK. Passes of their own would each compute P.
//
// Each holds the last kHeldColumns of its resident operand in registers, since shared memory has
// neither the room nor the bandwidth.
#pragma once

#include "attention/sm90/backward/producer.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

/// `Role` is Pass::dv or Pass::dk.
template <class Config, Pass Role>
class PairedConsumer {
 public:
  /// `warp` counts within the warpgroup.
  INSTRIDE_DEVICE PairedConsumer(const BackwardParams& params, BackwardStorage<Config>& shared,
                                 int warp)
      : pass_(params.pass), shared_(shared), warp_(warp), ping_pong_(kComputesP ? 0 : 1) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned nth = 0;; ++nth) {
      shared_.resident_pipeline[0].wait(resident_state_);
      const Tile& tile = shared_.tiles[nth];
      if (tile.steps == 0) break;
      run_tile(tile);
    }
  }

 private:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral, true>;
  static constexpr bool kComputesP = Role == Pass::dv;
  static constexpr int kBlockN = Config::kBlockN, kSize = Config::kHeadSize;
  static constexpr int kHeld = Config::kHeldColumns;
  static_assert(Config::kValueSize == kSize);

  using Traits = PassTraits<Role>;
  using Accum = PassAccum<Traits, kSize, kSize>;

  INSTRIDE_DEVICE void run_tile(const Tile& tile) {
    Rows rows{pass_.problem, pass_.schedule, tile, 16 * warp_};
    Accum accum;
    StepWalk<Config, true> walk(pass_, tile);
    if (tile.key_end > 0) {
      run_steps(accum, rows, walk);
    } else {
      // Rows that face nothing get zeros whatever they hold.
      release_resident();
      for (; walk.more(); walk.advance()) {
        shared_.s_pipeline.wait(s_state_);
        shared_.s_pipeline.template warp_release<true>(s_state_);
        shared_.dp_pipeline.wait(dp_state_);
        shared_.dp_pipeline.warp_release(dp_state_);
      }
    }
    accum.store(rows, pass_, shared_.transposes[kComputesP ? warp_ : 4 + warp_]);
  }

  INSTRIDE_DEVICE void run_steps(Accum& accum, Rows& rows, StepWalk<Config, true>& walk) {
    const Fragment<T, kHeld> held = load_held(rows);
    const Range unmasked = rows.tile.unmasked;
    Accumulator<kBlockN> s_or_dp;
    Fragment<T, kBlockN> a;
    ping_pong_.wait();
    start_gemm(s_or_dp, held);
    ping_pong_.pass();
    for (;;) {
      // P or dS, under the other consumer's GEMMs.
      if constexpr (kComputesP) {
        rows.step_head = walk.step().head;
        compute_p(s_or_dp, rows, walk.step().block, unmasked);
      } else {
        compute_ds(s_or_dp);
      }
      a.round_from(s_or_dp);
      walk.advance();
      if (!walk.more()) break;

      // Tensor cores: this step's dV or dK, and the next one's S or dP.
      ping_pong_.wait();
      start_gradients(accum, a);
      start_gemm(s_or_dp, held);
      ping_pong_.pass();
      finish_gradients<1>(accum);
    }
    release_resident();
    ping_pong_.wait();
    start_gradients(accum, a);
    ping_pong_.pass();
    finish_gradients<0>(accum);
  }

  INSTRIDE_DEVICE Fragment<T, kHeld> load_held(const Rows& rows) const {
    const Problem& p = pass_.problem;
    const int own = kSize - kHeld + Accumulator<16>::column(0);
    Fragment<T, kHeld> held;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = rows.own_row(half);
      const auto* line =
          (kComputesP ? pass_.operands.resident_s : pass_.operands.resident_dp)
              .template at<const std::uint16_t>(rows.tile.query_outer, row.query, row.head) +
          own;
      const int columns = row.used ? (kComputesP ? p.head_size : p.value_size) - own : 0;
#pragma unroll
      for (int i = 0; i < kHeld / 8; ++i) {
        std::uint32_t& word = held.slices[i / 2][i % 2 * 2 + half];
        word = 0;
        if (8 * i + 1 < columns) word = __ldg(reinterpret_cast<const std::uint32_t*>(line + 8 * i));
        if (8 * i + 1 == columns) word = __ldg(line + 8 * i);
      }
    }
    __syncwarp();
    return held;
  }

  /// For S or for dP.
  INSTRIDE_DEVICE void start_gemm(Accumulator<kBlockN>& s_or_dp, const Fragment<T, kHeld>& held) {
    const auto start = [&](const auto& rows, const auto& step) {
      constexpr int kShared = (kSize - kHeld) / 16;
      wgmma_fence();
      const auto a = k_major(rows).unhoisted();
      wgmma<kShared>(s_or_dp, a, k_major(step).unhoisted(), false);
      wgmma<kHeld / 16>(s_or_dp, held, k_major(step).unhoisted(), true, 0, kShared);
      wgmma_commit();
    };
    if constexpr (kComputesP) {
      shared_.s_pipeline.wait(s_state_);
      start(shared_.resident_s[0][resident_state_.stage()], shared_.streamed_s[s_state_.stage()]);
    } else {
      shared_.dp_pipeline.wait(dp_state_);
      start(shared_.resident_dp[0][resident_state_.stage()],
            shared_.streamed_dp[dp_state_.stage()]);
    }
  }

  INSTRIDE_DEVICE void compute_p(Accumulator<kBlockN>& scores, const Rows& rows,
                                 KeyBlock<kBlockN> block, Range unmasked) {
    const auto mask = rows.mask_of(block, unmasked);
    const auto dropout_mask = rows.dropout_mask_of(block);
    const WarpLseDelta<true> lse_delta(shared_.lse_delta[s_state_.stage()], 0);
    wgmma_wait<0>(scores);
    // A general kernel hands over P times softcap's derivative, negated where it is dropped.
    Accumulator<kBlockN> handed;
#pragma unroll
    for (float& value : handed.values) value = 1;
    dropout_mask.fill_others(handed, -1.0f);
    rows.make_logits(scores, block, mask, &handed);
    exponentiate<Traits, Config::kGeneral>(rows.problem, lse_delta, scores);
#pragma unroll
    for (int i = 0; i < kBlockN / 2; ++i) handed.values[i] *= scores.values[i];
    dropout_mask.fill_others(scores, 0.0f);
    shared_.s_pipeline.template warp_release<true>(s_state_);
    Barrier& full = shared_.p_pipeline.acquire(p_state_);
    shared_.p[warp_].warp_stage(handed);
    full.arrive();
    p_state_.advance();
    shared_.dp_pipeline.wait(dp_state_);
  }

  INSTRIDE_DEVICE void compute_ds(Accumulator<kBlockN>& dp) {
    shared_.s_pipeline.wait(s_state_);
    wgmma_wait<0>(dp);
    shared_.dp_pipeline.warp_release(dp_state_);
    shared_.p_pipeline.wait(p_state_);
    Accumulator<kBlockN> p = shared_.p[warp_].warp_load();
    if constexpr (Config::kGeneral) {
      const float gain = pass_.problem.dropout.gain;
#pragma unroll
      for (int i = 0; i < kBlockN / 2; ++i) {
        dp.values[i] = p.values[i] > 0 ? gain * dp.values[i] : 0;
      }
    }
    ColumnValues(shared_.lse_delta[s_state_.stage()].deltas, 0)
        .combine(dp, [](float entry, float delta) { return entry - delta; });
#pragma unroll
    for (int i = 0; i < kBlockN / 2; ++i) dp.values[i] *= fabsf(p.values[i]);
    shared_.p_pipeline.template warp_release<true>(p_state_);
  }

  INSTRIDE_DEVICE void start_gradients(Accum& accum, const Fragment<T, kBlockN>& a) {
    if constexpr (kComputesP) {
      wgmma_start(accum.dv, a, mn_major(shared_.streamed_dp[dp_state_.stage()]), true);
    } else {
      wgmma_start(accum.dqk, a, mn_major(shared_.streamed_s[s_state_.stage()]), true);
    }
  }

  template <int Pending>
  INSTRIDE_DEVICE void finish_gradients(Accum& accum) {
    if constexpr (kComputesP) {
      wgmma_wait<Pending>(accum.dv);
      shared_.dp_pipeline.warp_release(dp_state_);
    } else {
      wgmma_wait<Pending>(accum.dqk);
      shared_.s_pipeline.template warp_release<true>(s_state_);
    }
  }

  INSTRIDE_DEVICE void release_resident() {
    __syncwarp();
    shared_.resident_pipeline[0].warp_release(resident_state_);
  }

  const PassParams& pass_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const PingPong<2> ping_pong_;
  PipelineState<Config::kResidentStages> resident_state_;
  PipelineState<Config::kSStages> s_state_;
  PipelineState<Config::kDpStages> dp_state_;
  PipelineState<1> p_state_;
};

}  // namespace instride::attention::sm90
