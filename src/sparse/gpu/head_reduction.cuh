// Sums over heads, where products have keys for rows and heads for columns.
#pragma once

#include "device/tile.cuh"

namespace instride::sparse {

/// Gives each lane the sum of one of two values over itself and the lane that differs in `bit`.
INSTRIDE_DEVICE float add_across(float low, float high, int bit) {
  const bool upper = (device::lane_index() & bit) != 0;
  return (upper ? high : low) + __shfl_xor_sync(device::kWholeWarp, upper ? low : high, bit);
}

/// Of a warp's 32 keys.
class HeadSums {
 public:
  /// The warp's key whose sum `finish` gives this thread.
  static INSTRIDE_DEVICE int own_key() {
    return device::lane_index() % 4 * 8 + device::lane_index() / 4;
  }

  /// Takes in the first `heads` columns. `term_of(column)` gives the function from a sum and a
  /// product to the next sum.
  template <int Columns, class TermOf>
  INSTRIDE_DEVICE void add(const device::Accumulator<Columns> (&products)[2], int heads,
                           TermOf term_of) {
#pragma unroll
    for (int entry = 0; entry < Columns / 4; ++entry) {
      const int column = products[0].column(entry);
      const auto term = term_of(column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column < heads) sums_[i] = term(sums_[i], products[i / 2].at(i % 2, entry));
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

/// A head's part in the indexer's score.
struct ScoreTerm {
  float weight;

  INSTRIDE_DEVICE float operator()(float sum, float product) const {
    return fmaf(weight, device::at_least(product, 0), sum);
  }
};

}  // namespace instride::sparse
