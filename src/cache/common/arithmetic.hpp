// The numbers that every engine computes, in float32.
#pragma once

#include "cache/common/problem.hpp"
#include "core/lse_merge.hpp"
#include "quant/elements.hpp"

namespace instride::cache {

/// Two values in E4M3, `low` in the low byte. Multiplying by the scale's reciprocal would round
/// some values differently. Finite values saturate. E4M3 has no infinity, so one becomes NaN, as
/// does every value under a scale of 0.
INSTRIDE_PORTABLE std::uint32_t quantize_pair(float low, float high, float scale) {
  const float divisor = scale == 0 ? NAN : scale;
  return quant::E4M3::encode_pair((low + 0 * low) / divisor, (high + 0 * high) / divisor);
}

/// What one part counts for in one head of one query.
struct Share {
  float weight;
  bool empty;  ///< Its `out` is not read, and stands as 0.

  /// Of the part's `out` or `lse`, from the merged one's.
  INSTRIDE_PORTABLE float gradient(float merged) const { return empty ? 0 : weight * merged; }
};

struct Weights {
  Share a, b;
  float lse;

  static INSTRIDE_PORTABLE Weights of(const Merge& merge, HeadRow at) {
    const float a = *at.in<const float>(merge.a.lse), b = *at.in<const float>(merge.b.lse);
    // From the difference alone: beside a huge logit, the merged lse has lost the other part.
    const auto sides = LseMerge<float>::of(a, b, [](float x) { return expf(x); });
    const float ratio = sides.a * sides.b, inverse = 1 / (1 + ratio);
    const auto share = [](float lse, float weight) {
      return lse == -INFINITY ? Share{0, true} : Share{weight, false};
    };
    return {share(a, sides.a * inverse), share(b, sides.b * inverse),
            sides.row_max + log1pf(ratio)};
  }

  INSTRIDE_PORTABLE float mix(float of_a, float of_b) const {
    return a.weight * of_a + b.weight * of_b;
  }

  /// Whether the merged `out` depends on the parts' lse.
  INSTRIDE_PORTABLE bool has_both() const { return !a.empty && !b.empty; }
};

/// `contrast` is dout . (out_a - out_b), or 0 unless the row has both parts.
INSTRIDE_PORTABLE void write_lse_gradients(const MergeBackward& p, HeadRow at,
                                           const Weights& weights, float contrast) {
  const float dlse = p.dlse.present() ? *at.in<const float>(p.dlse) : 0;
  *at.in<float>(p.da.lse) = weights.a.gradient(dlse + weights.b.weight * contrast);
  *at.in<float>(p.db.lse) = weights.b.gradient(dlse - weights.a.weight * contrast);
}

}  // namespace instride::cache
