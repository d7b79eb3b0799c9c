#include "attention/engines.hpp"
#include "attention/sm90/forward_variants.cuh"

namespace instride::attention::sm90 {

Status forward_bfloat16(const Problem& problem, const Launch& launch) {
  return forward_in<BFloat16>(problem, launch);
}

}  // namespace instride::attention::sm90
