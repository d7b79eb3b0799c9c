// The fixed point in which a GPU accumulates one key's gradient, for the same bits in any order.
#pragma once

#include "sparse/problem.hpp"

namespace instride::sparse {

/// Of the terms that are added to one key's row. Each key has a fixed point of its own, so a small
/// gradient is as precise as a large one.
struct alignas(8) KeyBound {
  std::uint32_t largest;  ///< The bits of the largest magnitude. NaN ranks above infinity.
  std::uint32_t terms;    ///< How many are added to each entry.

  /// A power of two whose square turns a term into integer steps, so that no sum passes 2^62. The
  /// square itself may be too large for a float.
  INSTRIDE_PORTABLE float root() const { return power_of_two(half_power()); }

  /// NaN if a term was not finite, which an integer cannot carry.
  INSTRIDE_PORTABLE float value_of(std::int64_t steps) const {
    const float back = largest >= 0x7f800000U ? kNotANumber : power_of_two(-half_power());
    return static_cast<float>(steps) * back * back;
  }

 private:
  INSTRIDE_PORTABLE int half_power() const {
    const int term_bits = static_cast<int>(largest >> 23) - 126;
    const int count_bits = floor_log2(static_cast<int>(terms >> 1 | 1)) + 2;
    return (62 - term_bits - count_bits) >> 1;
  }

  static INSTRIDE_PORTABLE float power_of_two(int power) {
    return std::bit_cast<float>((power + 127) << 23);
  }
};

}  // namespace instride::sparse
