// The numbers that every engine computes, in float32.
#pragma once

#include <cmath>

#include "cache/common/problem.hpp"
#include "quant/elements.hpp"

namespace instride::cache {

/// The E4M3 codes of two values, `low`'s in the low byte. A product with the scale's reciprocal
/// would round some values to another code. Finite values saturate. An infinity has no code and
/// becomes NaN, as does every value under a scale of 0.
INSTRIDE_PORTABLE std::uint32_t encode_pair(float low, float high, float scale) {
  const float divisor = scale == 0 ? NAN : scale;
  return quant::E4M3::encode_pair((low + 0 * low) / divisor, (high + 0 * high) / divisor);
}

/// What one part counts for in a line.
struct Share {
  float weight;
  bool empty;  ///< Its `out` is not read, and stands as 0.

  /// Of the part's `out` or `lse`, from the merged one's.
  INSTRIDE_PORTABLE float gradient(float merged) const { return empty ? 0 : weight * merged; }
};

struct Weights {
  Share a, b;
  float lse;

  static INSTRIDE_PORTABLE Weights of(const Merge& merge, Line line) {
    const float a = *line.in<const float>(merge.a.lse), b = *line.in<const float>(merge.b.lse);
    // From the difference alone: beside a huge logit, the merged lse has lost the other part.
    // Equal infinities have no difference.
    const float ratio = a == b ? 1 : expf(-fabsf(a - b));
    const float larger = 1 / (1 + ratio), smaller = ratio * larger;
    const auto share = [](float lse, float weight) {
      return lse == -INFINITY ? Share{0, true} : Share{weight, false};
    };
    return {share(a, a < b ? smaller : larger), share(b, a < b ? larger : smaller),
            max(a, b) + log1pf(ratio)};
  }

  INSTRIDE_PORTABLE float mix(float of_a, float of_b) const {
    return a.weight * of_a + b.weight * of_b;
  }

  /// Whether the merged `out` depends on the parts' lse.
  INSTRIDE_PORTABLE bool has_both() const { return !a.empty && !b.empty; }
};

/// `contrast` is dout . (out_a - out_b), or 0 unless the line has both parts.
INSTRIDE_PORTABLE void write_lse_gradients(const MergeBackward& p, Line line,
                                           const Weights& weights, float contrast) {
  const float dlse = p.dlse.data != nullptr ? *line.in<const float>(p.dlse) : 0;
  *line.in<float>(p.da.lse) = weights.a.gradient(dlse + weights.b.weight * contrast);
  *line.in<float>(p.db.lse) = weights.b.gradient(dlse - weights.a.weight * contrast);
}

}  // namespace instride::cache
