#include "attention/common/engines.hpp"
#include "attention/sm80/forward_variants.cuh"

namespace instride::attention::sm80 {

Status cached_float16(const Problem& problem, const Launch& launch) {
  return forward_cached_in<Float16>(problem, launch);
}

}  // namespace instride::attention::sm80
