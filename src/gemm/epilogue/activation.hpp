// The MLP's activations: one formula for the gated ones, and where gate and up lie.
#pragma once

#include "core/portable.hpp"

namespace instride::gemm {

/// Gated: with x = min(gate, high) and y = clamp(up, low, high),
///     h = x * sigmoid(x * (slope + cubic * x^2)) * (y + shift).
/// tanh-GELU is the case with `cubic`. Not gated: h = max(c, 0)^2.
struct Glu {
  /// A bound on cubic * x^2, long after the sigmoid is flat, which keeps its derivative finite.
  static constexpr float kMaxBend = 1e30F;

  bool gated = true;
  float slope = 1, cubic = 0, shift = 0;
  float low = 0, high = 0;  ///< Infinite without a limit.
  int width = 0;            ///< I, the columns of h.
  Divisor run;              ///< Gate and up alternate in runs of this many columns. I for halves.

  /// The column of c with the gate of h's column. Its up lies `run` further.
  INSTRIDE_PORTABLE int gate_column(int column) const {
    return gated ? column + run.divide(column) * run.value() : column;
  }
};

}  // namespace instride::gemm
