// Prefetches a slot's index for the gathers of both engines.
#pragma once

#include "device/numeric.cuh"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// `Slots::key` in two halves, so that the load can start long before the key is needed.
class PendingKey {
 public:
  static INSTRIDE_DEVICE const unsigned* words_of(const Slots& slots, int row, int slot) {
    return static_cast<const unsigned*>(slots.indices.data) +
           (slots.indices.offset(row, slot) << int{slots.indices.dtype == DType::int64});
  }

  INSTRIDE_DEVICE void fetch(const Slots& slots, int row, unsigned slot, unsigned length) {
    const unsigned* words = words_of(slots, row, slot);
    low_ = slot < length ? __ldg(words) : ~0U;
    high_ = slot < length && slots.indices.dtype == DType::int64 ? __ldg(words + 1) : 0;
  }

  INSTRIDE_DEVICE int get(const Slots& slots) const {
    return high_ == 0 && low_ < static_cast<unsigned>(slots.keys) ? static_cast<int>(low_) : -1;
  }

  INSTRIDE_DEVICE bool is_bad(const Slots& slots) const {
    return low_ == static_cast<unsigned>(kBadIndex) &&
           high_ == (slots.indices.dtype == DType::int64 ? ~0U : 0);
  }

 private:
  unsigned low_ = 0, high_ = 0;
};

}  // namespace instride::sparse
