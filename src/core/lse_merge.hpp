// Merges two softmaxes over different keys: split-KV's results, a sink, `merge_attention`.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace instride {

/// Each side's sums are relative to its own row max or LSE. Times `a` and `b` they are relative to
/// the larger. That side's factor is exactly 1, even if it is infinite.
template <class Real>
struct LseMerge {
  Real row_max, a, b;

  template <class Exp>
  static INSTRIDE_PORTABLE LseMerge of(Real max_a, Real max_b, const Exp& exp) {
    const Real top = std::fmax(max_a, max_b);
    return {top, max_a == top ? 1 : exp(max_a - top), max_b == top ? 1 : exp(max_b - top)};
  }

  static LseMerge of(Real max_a, Real max_b) {
    return of(max_a, max_b, [](Real x) { return std::exp(x); });
  }
};

}  // namespace instride
