#include "attention/common/engines.hpp"
#include "attention/sm80/forward_variants.cuh"

namespace instride::attention::sm80 {

Status cached_bfloat16(const Problem& problem, const Launch& launch) {
  return forward_cached_in<BFloat16>(problem, launch);
}

}  // namespace instride::attention::sm80
