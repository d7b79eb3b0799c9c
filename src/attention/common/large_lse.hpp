// Backward recomputes P as exp(logit - LSE). Beside a huge logit, as under a mask of the type's
// least value, a float32 LSE has lost the logarithm of the row's sum. Such a row's sum is computed
// again.
#pragma once

#include "core/portable.hpp"

namespace instride::attention {

/// From this magnitude on, an LSE's rounding is an eighth of float16's or more.
inline constexpr float kLargeLse = 1024;

/// Whether the recomputed LSE, which is `excess` above the given one, is that one before it was
/// rounded. If not, the given one also covers keys of other calls, as in ring attention, and must
/// stand.
INSTRIDE_PORTABLE bool is_rounding_of(float lse, float excess) {
  const float bound = 0x1p-21F * max(lse, -lse);
  return -bound <= excess && excess <= bound;
}

}  // namespace instride::attention
