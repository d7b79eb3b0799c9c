// A pass of backward, on every GPU engine.
//
// A pass keeps a tile of one side resident, and streams the other side through it. Each side has an
// operand of the GEMM for S, and one of the GEMM for dP:
//
//                resident_s  resident_dp  streamed_s  streamed_dp
//   dQ pass      Q           dO           K           V             dQ += dS streamed_s
//   dK/dV pass   K           V            Q           dO            dK += dS streamed_s
//                                                                   dV += P streamed_dp
//
// The second is the first on the transposed problem, so one kernel serves both. A transposed
// problem's "queries" are the real keys, and its "keys" the real queries.
#pragma once

#include <utility>

#include "attention/common/backward/lse_delta.cuh"
#include "attention/common/backward/workspace.hpp"
#include "attention/common/warp_rows.cuh"

namespace instride::attention {

/// The gradients that a pass computes.
enum class Pass { dq, dk, dv, dk_dv, paired, fused };

template <Pass Which>
struct PassTraits {
  static constexpr bool kTransposed = Which != Pass::dq;
  static constexpr bool kHasDs = Which != Pass::dv;  ///< Computes dS, and from it dQ or dK.
  static constexpr bool kHasDv = Which != Pass::dq && Which != Pass::dk;
  static constexpr bool kFused = Which == Pass::fused;  ///< Also adds dSᵀ K to dQ's accumulator.
  static constexpr bool kPaired = Which == Pass::paired;  ///< dK and dV, by a warpgroup each.
  /// False gives the gradient of the bias instead of that of S.
  static constexpr bool kThroughSoftcap = true;
  static constexpr bool kPackHeads = true;
};

template <class Each>
struct PassOperands {
  Each resident_s, streamed_s, streamed_dp, resident_dp;
};

struct PassParams {
  Problem problem;  ///< Transposed if the pass is. Its q, k and v are not read.
  PassOperands<Operand> operands;
  Schedule schedule;
  int step_heads;  ///< Each key block is taken for this many heads.
  int sweeps = 1;  ///< The key blocks are walked this many times, for other heads each time.
  LseDeltaRows lse_delta;
  float lse_unit;
  Operand dqk, dv;  ///< The first is dq or dk.
  ResultFormat dqk_format, dv_format;
  bool in_chunks;                          ///< So is every gradient of the pass, and none is split.
  PartialGradient partial_dk, partial_dv;  ///< Null without splits.

  template <class Traits>
  static PassParams of(const BackwardProblem& backward, const BackwardScratch& scratch,
                       const DeviceFacts& device) {
    PassParams params{};
    params.problem = backward.forward;
    params.step_heads =
        Traits::kTransposed ? backward.forward.heads / backward.forward.kv_heads : 1;
    params.lse_delta = scratch.lse_delta;
    params.lse_unit = LseDelta::unit_of(backward.forward);
    params.dqk = Traits::kTransposed ? backward.dk : backward.dq;
    params.dv = backward.dv;
    Problem& p = params.problem;
    params.operands = {p.q, p.k, p.v, backward.dout};
    if (Traits::kTransposed) {
      p.heads = p.kv_heads;
      std::swap(p.queries, p.keys);
      params.operands = {p.k, p.q, backward.dout, p.v};
      std::swap(p.window.left, p.window.right);
      std::swap(p.bias.stride[kQuery], p.bias.stride[kKey]);
      std::swap(p.bias.last_query, p.bias.last_key);
      params.partial_dk = scratch.partial_dk;
      params.partial_dv = scratch.partial_dv;
    }
    const Tiling tiling{.block_m = Traits::kBlockM,
                        .block_n = Traits::kBlockN,
                        .pack_heads = Traits::kPackHeads,
                        .from_start = Traits::kTransposed,
                        .common_grid = Traits::kFused,
                        .splits = Traits::kTransposed ? scratch.wanted.splits : 1};
    params.schedule = Schedule::make(p, tiling, device);
    if (p.queries.rows == 0) params.schedule.tiles = 0;
    params.dqk_format = ResultFormat::of(params.dqk, p.head_size);
    params.dv_format = ResultFormat::of(params.dv, p.value_size);
    params.in_chunks = params.partial_dk.data == nullptr &&
                       (!Traits::kHasDs || params.dqk_format.in_chunks) &&
                       (!Traits::kHasDv || params.dv_format.in_chunks);
    return params;
  }
};

template <int Keys>
struct Step {
  KeyBlock<Keys> block;
  int head;
};

/// A tile's steps: its key blocks, each for every head of a GQA group if the pass is transposed.
/// Heads change fastest, so that the tiles of a sequence that run together read the same rows at
/// the same time.
///
/// Under a causal mask the long tiles start together and the short ones, which follow them, end
/// together. With `MayRise` the short ones therefore walk the other way.
template <class Config, bool MayRise = false>
class StepWalk {
 public:
  INSTRIDE_DEVICE StepWalk(const PassParams& params, const Tile& tile, int sweep = 0)
      : heads_(Config::kTransposed ? params.step_heads : 1),
        head_end_(
            ((Config::kTransposed ? tile.kv_head * params.sweeps + sweep : tile.kv_head) + 1) *
            heads_),
        head_(head_end_ - heads_),
        blocks_(tile, MayRise && tile.steps * Config::kBlockN <= tile.mask.keys / 2) {}

  INSTRIDE_DEVICE const auto& blocks() const { return blocks_; }
  INSTRIDE_DEVICE Step<Config::kBlockN> step() const { return {blocks_.current(), head_}; }
  INSTRIDE_DEVICE bool more() const { return blocks_.more(); }

  /// With this one. Large counts are only roughly right.
  INSTRIDE_DEVICE int steps_left() const {
    return min(blocks_.left() - 1, 64) * heads_ + head_end_ - head_;
  }

  INSTRIDE_DEVICE void advance() {
    if (Config::kTransposed && ++head_ < head_end_) return;
    if (Config::kTransposed) head_ -= heads_;
    blocks_.advance();
  }

 private:
  int heads_, head_end_, head_;
  KeyBlocks<Config::kBlockN, MayRise> blocks_;
};

/// Turns logits into P = exp(logit - LSE).
///
/// The LSE was rounded, so with large logits P can come out far above 1, and is capped. The cap
/// that costs no instruction turns NaN into 0. That serves where dS is computed too, which gets the
/// NaN from delta, and hands it to dV in `PassAccum::store`.
template <class Traits, bool General, bool Transposed, int Keys>
INSTRIDE_DEVICE void exponentiate(const Problem& problem, const WarpLseDelta<Transposed>& lse_delta,
                                  Accumulator<Keys>& scores) {
  const auto capped_exp2 = [](float exponent) {
    const float power = fast_exp2(exponent);
    return Traits::kHasDs ? __saturatef(power) : at_most(power, 1.0f);
  };
  if constexpr (General) {
    const float to_nats = problem.has_plain_scores() ? kLn2 : 1.0f;
    lse_delta.neg_lses.combine(
        scores, [&](float score, float neg_lse) { return fmaf(neg_lse, to_nats, score); });
    lse_delta.residuals.combine(scores, [&](float score, float residual) {
      return capped_exp2(fmaf(score, kLog2E, residual));
    });
  } else {
    const float scale2 = problem.scale * kLog2E;
    lse_delta.neg_lses.combine(scores, [&](float score, float neg_lse) {
      return capped_exp2(fmaf(score, scale2, neg_lse));
    });
  }
}

/// Turns S, in `scores`, into P, and dP, in `dp`, into dS = P (dP - delta).
template <class Traits, class T, bool General, bool Transposed, int Keys>
INSTRIDE_DEVICE void differentiate(const WarpRows<T, General, Transposed>& rows,
                                   KeyBlock<Keys> block, const EntryMask<Keys>& mask,
                                   const EntryMask<Keys>& dropout_mask,
                                   const WarpLseDelta<Transposed>& lse_delta,
                                   Accumulator<Keys>& scores, Accumulator<Keys>& dp) {
  const auto subtract_delta = [&] {
    dropout_mask.fill_others(dp, 0.0f);
    const float gain = General ? rows.problem.dropout.gain : 1.0f;
    lse_delta.deltas.combine(dp, [&](float entry, float delta) { return entry * gain - delta; });
  };
  // Softcap needs dP - delta first. Otherwise that waits, to run under the exponentials.
  if (Traits::kHasDs && General) subtract_delta();
  rows.make_logits(scores, block, mask, Traits::kHasDs && Traits::kThroughSoftcap ? &dp : nullptr);
  exponentiate<Traits, General>(rows.problem, lse_delta, scores);
  if constexpr (Traits::kHasDs) {
    if (!General) subtract_delta();
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) dp.values[i] *= scores.values[i];
  }
  if (Traits::kHasDv) dropout_mask.fill_others(scores, 0.0f);
}

/// A warp's 16 rows of the gradients that a pass computes.
template <class Traits, int DqkColumns, int DvColumns>
struct PassAccum {
  Accumulator<DqkColumns> dqk{};
  Accumulator<DvColumns> dv{};

  /// The epilogue. The accumulators hold the `run`-th run of columns.
  template <class Rows, class Transpose>
  INSTRIDE_DEVICE void store(const Rows& rows, const PassParams& params, Transpose&& transpose,
                             int run = 0) const {
    const auto gain = [&](int half) {
      const float of_dk = Traits::kHasDs ? dqk.at(half, 0) : 0.0f;
      return isnan(of_dk) ? of_dk : params.problem.dropout.gain;
    };
    const float gains[2] = {gain(0), gain(1)};
    const float scales[2] = {params.problem.scale, params.problem.scale};
    const auto store_whole = [&]<bool InChunks>() INSTRIDE_INLINED {
      if constexpr (Traits::kHasDv) {
        rows.template store_as<InChunks>(dv, gains, params.dv, params.dv_format, transpose,
                                         run * DvColumns);
      }
      if constexpr (Traits::kHasDs) {
        rows.template store_as<InChunks>(dqk, scales, params.dqk, params.dqk_format, transpose,
                                         run * DqkColumns);
      }
    };
    if (params.in_chunks) {
      store_whole.template operator()<true>();
    } else if (Traits::kTransposed && params.partial_dk.data != nullptr) {
      if constexpr (Traits::kHasDv) store_split(rows, dv, gains, params.partial_dv);
      if constexpr (Traits::kHasDs) store_split(rows, dqk, scales, params.partial_dk);
    } else {
      store_whole.template operator()<false>();
    }
  }

 private:
  template <class Rows, int Columns>
  static INSTRIDE_DEVICE void store_split(const Rows& rows, const Accumulator<Columns>& accum,
                                          const float (&factors)[2],
                                          const PartialGradient& splits) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = rows.own_row(half);
      float* target = splits.at(rows.tile.split, rows.tile.query_outer, row.query, row.head) +
                      lane_index() % 4 * 4;
#pragma unroll
      for (int run = 0; run < Columns / PartialGradient::kRun; ++run) {
        const auto value = [&](int i) { return accum.at(half, 4 * run + i) * factors[half]; };
        Chunk<float>::round({value(0), value(1), value(2), value(3)})
            .store_global_if(row.used && run < splits.runs, target);
        target += splits.run_stride();
      }
    }
  }
};

}  // namespace instride::attention
