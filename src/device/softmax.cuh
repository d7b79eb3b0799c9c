// The online softmax of a warp's 16 rows.
#pragma once

#include "core/lse_merge.hpp"
#include "device/tile.cuh"

namespace instride::device {

INSTRIDE_DEVICE LseMerge<float> fast_lse_merge(float max_a, float max_b) {
  return LseMerge<float>::of(max_a, max_b, [](float x) { return fast_exp2(x * kLog2E); });
}

/// A finished row.
struct RowResult {
  float factor;  ///< Turns the accumulated P V into the output.
  float lse;
};

/// What the output accumulated so far must be multiplied by.
struct Correction {
  float factors[2] = {1.0f, 1.0f};
  bool needed = false;  ///< The same across the warp.

  template <int Columns>
  INSTRIDE_DEVICE void apply(Accumulator<Columns>& out) const {
    if (__builtin_expect(needed, 0)) out.scale_rows(factors);
  }
};

/// A thread's row sums of P in one step.
struct StepSums {
  float rows[2] = {};
};

/// P is exp(scale * (score - running max)), for a positive scale. The rescaling is lazy: a row's
/// running max is one of its scores, and moves only when a later one passes it by a wide margin.
///
/// A step is `update_max`, `exponentiate`, `add_sums`. While `settled`, it may leave out
/// `update_max` if it starts again should the sums turn out not `in_range`. A row's bits are the
/// same either way, and do not depend on the warp's other rows.
class OnlineSoftmax {
 public:
  /// Moves the running maxima that `scores` outgrow. `First` starts new rows.
  template <bool First, int Keys>
  INSTRIDE_DEVICE Correction update_max(Accumulator<Keys>& scores, float scale) {
    if (First) *this = {};
    const float scale2 = scale * kLog2E;
    const float own_maxima[2] = {own_max(scores, 0), own_max(scores, 1)};
    Correction correction;
    correction.needed = !settled_ || warp_any(outgrows(0, own_maxima[0], scale2) ||
                                              outgrows(1, own_maxima[1], scale2));
    if (!correction.needed) return correction;

    float subtracted[2];
    bool settled = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_max = quad_max(own_maxima[half]);
      if (First) {
        max_[half] = row_max;
      } else if (outgrows(half, row_max, scale2)) {
        correction.factors[half] = fast_exp2((max_[half] - row_max) * scale2);
        sum_[half] *= correction.factors[half];
        max_[half] = row_max;
      }
      const bool fused = fabsf(max_[half] * scale2) <= kMaxFusedShift;
      shift_[half] = fused ? -max_[half] * scale2 : 0.0f;
      subtracted[half] = fused || max_[half] == -kInfinity ? 0.0f : max_[half];
      settled &= fused;
    }
    settled_ = !warp_any(!settled);
    if (__builtin_expect(!settled_ && warp_any(subtracted[0] != 0.0f || subtracted[1] != 0.0f),
                         0)) {
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) scores.values[i] -= subtracted[i / 2 % 2];
    }
    return correction;
  }

  /// Computes the slices of `p` from `Begin` up to `End`, and adds them to `sums`.
  template <int Begin, int End, class T, int Keys>
  INSTRIDE_DEVICE void exponentiate(Fragment<T, Keys>& p, StepSums& sums,
                                    const Accumulator<Keys>& scores, float scale) const {
#pragma unroll
    for (int word = 4 * Begin; word < 4 * End; ++word) {
      const int half = word % 2;
      const float low = fast_exp2(fmaf(scores.values[2 * word], scale * kLog2E, shift_[half]));
      const float high = fast_exp2(fmaf(scores.values[2 * word + 1], scale * kLog2E, shift_[half]));
      sums.rows[half] = word < 2 ? low + high : sums.rows[half] + low + high;
      p.slices[word / 4][word % 4] = pack<T>(low, high);
    }
  }

  INSTRIDE_DEVICE void add_sums(const StepSums& sums) {
    sum_[0] += sums.rows[0];
    sum_[1] += sums.rows[1];
  }

  /// Whether every row of the warp has seen a key, and has a running max of moderate size.
  INSTRIDE_DEVICE bool settled() const { return settled_; }

  static INSTRIDE_DEVICE bool in_range(const StepSums& sums) {
    return !warp_any(fmaxf(sums.rows[0], sums.rows[1]) > kMaxSum);
  }

  /// A row's P so far is exp(scale * (score - running max)), and adds up to the row sum.
  INSTRIDE_DEVICE float running_max(int half) const { return max_[half]; }
  INSTRIDE_DEVICE float row_sum(int half) const { return quad_sum(sum_[half]); }

  INSTRIDE_DEVICE RowResult finish(int half, float scale) const {
    const float sum = row_sum(half);
    return {sum == 0.0f ? 0.0f : fast_reciprocal(sum),
            fmaf(fast_log2(sum), kLn2, max_[half] * scale)};
  }

  /// As above, with one more logit that has no value. It may be infinite.
  INSTRIDE_DEVICE RowResult finish(int half, float scale, float sink) const {
    const auto [top, share, sink_share] = fast_lse_merge(max_[half] * scale, sink);
    const float total = fmaf(quad_sum(sum_[half]), share, sink_share);
    return {share * fast_reciprocal(total), fmaf(fast_log2(total), kLn2, top)};
  }

 private:
  /// P stays below 2^kMargin, inside float16's range. An entry above that also passes kMaxSum.
  static constexpr float kMargin = 15.5f;
  static constexpr float kMaxSum = 32768.0f;
  /// score * scale + shift is one instruction, but carries the shift's rounding error into the
  /// exponent. Past this size the running max is subtracted first.
  static constexpr float kMaxFusedShift = 4096.0f;

  template <int Keys>
  static INSTRIDE_DEVICE float own_max(const Accumulator<Keys>& scores, int half) {
    float even = scores.at(half, 0);
    float odd = scores.at(half, 1);
#pragma unroll
    for (int entry = 2; entry < scores.kPerRow; entry += 2) {
      even = fmaxf(even, scores.at(half, entry));
      odd = fmaxf(odd, scores.at(half, entry + 1));
    }
    return fmaxf(even, odd);
  }

  INSTRIDE_DEVICE bool outgrows(int half, float row_max, float scale2) const {
    return (row_max - max_[half]) * scale2 > kMargin;
  }

  float max_[2] = {-kInfinity, -kInfinity};
  float shift_[2] = {};  ///< Added to the scaled scores, in base 2.
  float sum_[2] = {};    ///< Of this thread's entries alone.
  bool settled_ = false;
};

}  // namespace instride::device
