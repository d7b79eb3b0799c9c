// A pass of backward, on every GPU engine.
//
// A pass keeps a tile of rows in place and steps along the other side. The rows have two operands,
// q and out of the pass's problem, and so have the steps, k and v:
//
//                 q    out    k    v      scores = q * k'    slopes = out * v'
//   for dq        Q    dO     K    V      dq += dS * k
//   for dk, dv    K    V      Q    dO     dk += dS * k       dv += P * v
//
// The second is the first on the transposed problem, so one kernel serves both.
#pragma once

#include <utility>

#include "attention/common/backward/workspace.hpp"
#include "attention/common/warp_rows.cuh"
#include "attention/common/backward/lse_delta.cuh"
#include "attention/common/variant.cuh"

namespace instride::attention {

/// The gradients that a pass computes.
enum class Pass { dq, dk, dv, dk_dv, paired, fused };

template <Pass Which>
struct PassTraits {
  static constexpr bool kTransposed = Which != Pass::dq;
  static constexpr bool kFromSlopes = Which != Pass::dv;  ///< Computes dS * k.
  static constexpr bool kFromWeights = Which != Pass::dq && Which != Pass::dk;  ///< Computes P * v.
  static constexpr bool kFused = Which == Pass::fused;    ///< Also adds dS' * q to the sums of dq.
  static constexpr bool kPaired = Which == Pass::paired;  ///< dk and dv, by a warpgroup each.
  /// False gives the gradient of the bias instead of that of the products.
  static constexpr bool kThroughSoftcap = true;
  static constexpr bool kPackHeads = true;
};

struct PassParams {
  Problem problem;
  Schedule schedule;
  int step_heads;  ///< Each step is taken for this many heads.
  int laps = 1;    ///< The steps are walked this many times, for other heads each time.
  StatisticsRows statistics;
  float shift_unit;
  Operand from_slopes, from_weights;
  ResultFormat from_slopes_format, from_weights_format;
  bool in_chunks;                      ///< So is every gradient of the pass, and none has parts.
  PartialSums partial_dk, partial_dv;  ///< Null without parts.

  template <class Traits>
  static PassParams of(const BackwardProblem& backward, const BackwardScratch& scratch, int rows,
                       int step, const DeviceFacts& device) {
    PassParams params{};
    params.problem = backward.forward;
    params.step_heads =
        Traits::kTransposed ? backward.forward.heads / backward.forward.kv_heads : 1;
    params.statistics = scratch.statistics;
    params.shift_unit = Statistics::unit_of(backward.forward);
    params.from_slopes = Traits::kTransposed ? backward.dk : backward.dq;
    params.from_weights = backward.dv;
    Problem& p = params.problem;
    p.out = backward.dout;
    if (Traits::kTransposed) {
      p.heads = p.kv_heads;
      std::swap(p.queries, p.keys);
      std::swap(p.q, p.k);
      std::swap(p.out, p.v);
      std::swap(p.window.left, p.window.right);
      std::swap(p.bias.query, p.bias.key);
      std::swap(p.bias.last_query, p.bias.last_key);
      params.partial_dk = scratch.partial_dk;
      params.partial_dv = scratch.partial_dv;
    }
    const Tiling tiling{.rows = rows,
                        .step_keys = step,
                        .pack_heads = Traits::kPackHeads,
                        .from_start = Traits::kTransposed,
                        .common_steps = Traits::kFused,
                        .parts = Traits::kTransposed ? scratch.wanted.parts : 1};
    params.schedule = Schedule::make(p, tiling, device);
    if (p.queries.rows == 0) params.schedule.tiles = 0;
    params.from_slopes_format = ResultFormat::of(params.from_slopes, p.head_size);
    params.from_weights_format = ResultFormat::of(params.from_weights, p.value_size);
    params.in_chunks = params.partial_dk.data == nullptr &&
                       (!Traits::kFromSlopes || params.from_slopes_format.in_chunks) &&
                       (!Traits::kFromWeights || params.from_weights_format.in_chunks);
    return params;
  }
};

struct StepPlace {
  int first_key;
  int head;
};

/// A tile's steps, from its last keys to its first. Heads change fastest, so that the tiles of a
/// sequence that run together read the same rows at the same time.
///
/// Under a causal mask the long tiles start together and the short ones, which follow them, end
/// together. With `MayRise` the short ones therefore walk the other way.
template <class Config, bool MayRise = false>
class StepWalk {
 public:
  INSTRIDE_DEVICE StepWalk(const PassParams& params, const Tile& tile, int lap = 0)
      : heads_(Config::kTransposed ? params.step_heads : 1),
        head_end_(((Config::kTransposed ? tile.kv_head * params.laps + lap : tile.kv_head) + 1) *
                  heads_),
        stride_(MayRise && tile.steps * Config::kStep <= tile.mask.keys / 2 ? Config::kStep
                                                                            : -Config::kStep),
        place_{tile.key_end - (stride_ > 0 ? tile.steps : 1) * Config::kStep, head_end_ - heads_},
        rounds_left_(tile.steps) {}

  INSTRIDE_DEVICE const StepPlace& place() const { return place_; }
  INSTRIDE_DEVICE bool more() const { return rounds_left_ > 0; }
  /// Whether this step exists, and the walk has yet to come to `keys`.
  INSTRIDE_DEVICE bool is_short_of(Range keys) const {
    return more() && is_before(stride_ > 0 ? keys.begin - Config::kStep + 1 : keys.end);
  }
  /// Whether this step exists, and the walk has not passed `keys`.
  INSTRIDE_DEVICE bool reaches(Range keys) const {
    return more() && is_before(stride_ > 0 ? keys.end : keys.begin - Config::kStep + 1);
  }
  /// With this one. Large counts are only roughly right.
  INSTRIDE_DEVICE int steps_left() const {
    return min(rounds_left_ - 1, 64) * heads_ + head_end_ - place_.head;
  }

  INSTRIDE_DEVICE void advance() {
    if (Config::kTransposed && ++place_.head < head_end_) return;
    if (Config::kTransposed) place_.head -= heads_;
    place_.first_key += stride_;
    --rounds_left_;
  }

 private:
  /// Below `bound` when rising, and else at it or above.
  INSTRIDE_DEVICE bool is_before(int bound) const {
    return MayRise ? ((place_.first_key - bound) ^ stride_) < 0 : place_.first_key >= bound;
  }

  int heads_, head_end_, stride_;
  StepPlace place_;
  int rounds_left_;
};

/// Turns prepared scores into P.
///
/// The LSE was rounded, so with large logits a weight can come out far above 1, and is capped. The
/// cap that costs no instruction turns NaN into 0. That serves where dS is computed too, which gets
/// the NaN from delta, and hands it to dv in `PassSums::store`.
template <class Traits, bool General, bool Transposed, int Keys>
INSTRIDE_DEVICE void exponentiate(const Problem& problem,
                                  const WarpStatistics<Transposed>& statistics,
                                  device::Accumulator<Keys>& scores) {
  using namespace device;
  const auto weight = [](float exponent) {
    const float power = fast_exp2(exponent);
    return Traits::kFromSlopes ? __saturatef(power) : at_most(power, 1.0f);
  };
  if constexpr (General) {
    const float to_nats = problem.has_plain_scores() ? kLn2 : 1.0f;
    statistics.shifts.combine(
        scores, [&](float score, float shift) { return fmaf(shift, to_nats, score); });
    statistics.residuals.combine(
        scores, [&](float score, float residual) { return weight(fmaf(score, kLog2E, residual)); });
  } else {
    const float scale2 = problem.scale * kLog2E;
    statistics.shifts.combine(
        scores, [&](float score, float shift) { return weight(fmaf(score, scale2, shift)); });
  }
}

/// One step's way from the two products to P, in `scores`, and dS, in `slopes`.
template <class Traits, class T, bool General, bool Transposed, int Keys>
INSTRIDE_DEVICE void differentiate(const WarpRows<T, General, Transposed>& rows, int first_key,
                                   const KeptEntries<Keys>& kept, const KeptEntries<Keys>& spared,
                                   const WarpStatistics<Transposed>& statistics,
                                   device::Accumulator<Keys>& scores,
                                   device::Accumulator<Keys>& slopes) {
  using namespace device;
  const auto center_slopes = [&] {
    spared.fill_others(slopes, 0.0f);
    const float gain = General ? rows.problem.dropout.gain : 1.0f;
    statistics.deltas.combine(slopes,
                              [&](float slope, float delta) { return slope * gain - delta; });
  };
  // Softcap needs them first. Otherwise they wait, to run under the exponentials.
  if (Traits::kFromSlopes && General) center_slopes();
  rows.prepare(scores, first_key, kept,
               Traits::kFromSlopes && Traits::kThroughSoftcap ? &slopes : nullptr);
  exponentiate<Traits, General>(rows.problem, statistics, scores);
  if constexpr (Traits::kFromSlopes) {
    if (!General) center_slopes();
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) slopes.values[i] *= scores.values[i];
  }
  if (Traits::kFromWeights) spared.fill_others(scores, 0.0f);
}

/// A warp's 16 rows of the gradients that a pass computes.
template <class Traits, int SlopeColumns, int WeightColumns>
struct PassSums {
  device::Accumulator<SlopeColumns> from_slopes{};
  device::Accumulator<WeightColumns> from_weights{};

  /// They hold the `run`-th run of columns.
  template <class Rows, class Transpose>
  INSTRIDE_DEVICE void store(const Rows& rows, const PassParams& params, Transpose&& transpose,
                             int run = 0) const {
    const auto gain = [&](int half) {
      const float of_dk = Traits::kFromSlopes ? from_slopes.at(half, 0) : 0.0f;
      return isnan(of_dk) ? of_dk : params.problem.dropout.gain;
    };
    const float gains[2] = {gain(0), gain(1)};
    const float scales[2] = {params.problem.scale, params.problem.scale};
    const auto store_whole = [&]<bool InChunks>() INSTRIDE_INLINED {
      if constexpr (Traits::kFromWeights) {
        rows.template store_as<InChunks>(from_weights, gains, params.from_weights,
                                         params.from_weights_format, transpose,
                                         run * WeightColumns);
      }
      if constexpr (Traits::kFromSlopes) {
        rows.template store_as<InChunks>(from_slopes, scales, params.from_slopes,
                                         params.from_slopes_format, transpose, run * SlopeColumns);
      }
    };
    if (params.in_chunks) {
      store_whole.template operator()<true>();
    } else if (Traits::kTransposed && params.partial_dk.data != nullptr) {
      if constexpr (Traits::kFromWeights) store_part(rows, from_weights, gains, params.partial_dv);
      if constexpr (Traits::kFromSlopes) store_part(rows, from_slopes, scales, params.partial_dk);
    } else {
      store_whole.template operator()<false>();
    }
  }

 private:
  template <class Rows, int Columns>
  static INSTRIDE_DEVICE void store_part(const Rows& rows, const device::Accumulator<Columns>& sums,
                                         const float (&factors)[2], const PartialSums& parts) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = rows.own_row(half);
      float* target = parts.at(rows.tile.part, rows.tile.query_outer, row.query, row.head) +
                      device::lane_index() % 4 * 4;
#pragma unroll
      for (int run = 0; run < Columns / PartialSums::kRun; ++run) {
        const auto value = [&](int i) { return sums.at(half, 4 * run + i) * factors[half]; };
        device::Chunk<float>::round({value(0), value(1), value(2), value(3)})
            .store_global_if(row.used && run < parts.runs, target);
        target += parts.run_stride();
      }
    }
  }
};

}  // namespace instride::attention
