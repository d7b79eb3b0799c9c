// The reduction over heads of a GEMM whose rows are keys and whose columns are heads.
#pragma once

#include "device/tile.cuh"

namespace instride::sparse {

/// Gives each lane the sum of one of two values over itself and the lane that differs in `bit`.
INSTRIDE_DEVICE float add_across(float low, float high, int bit) {
  const bool upper = (device::lane_index() & bit) != 0;
  return (upper ? high : low) + __shfl_xor_sync(device::kWholeWarp, upper ? low : high, bit);
}

/// Of a warp's 32 keys.
class HeadReduction {
 public:
  /// The warp's key whose sum `finish` gives this thread.
  static INSTRIDE_DEVICE int own_key() {
    return device::lane_index() % 4 * 8 + device::lane_index() / 4;
  }

  /// Takes in the first `heads` columns. `term_of(column)` gives the function from a sum and a
  /// q . k to the next sum.
  template <int Columns, class TermOf>
  INSTRIDE_DEVICE void add(const device::Accumulator<Columns> (&dots)[2], int heads,
                           TermOf term_of) {
#pragma unroll
    for (int entry = 0; entry < Columns / 4; ++entry) {
      const int column = dots[0].column(entry);
      const auto term = term_of(column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column < heads) sums_[i] = term(sums_[i], dots[i / 2].at(i % 2, entry));
      }
    }
  }

  /// From the whole warp.
  INSTRIDE_DEVICE float finish() const {
    const float first = add_across(sums_[0], sums_[1], 1);
    const float second = add_across(sums_[2], sums_[3], 1);
    return add_across(first, second, 2);
  }

 private:
  float sums_[4] = {};  ///< Sum i is of key 8 i + lane / 4.
};

/// A head's term of the indexer's score: weight * ReLU(q . k).
struct ScoreTerm {
  float weight;

  INSTRIDE_DEVICE float operator()(float sum, float dot) const {
    return fmaf(weight, device::at_least(dot, 0), sum);
  }
};

}  // namespace instride::sparse
