#include "attention/common/engines.hpp"
#include "attention/sm90/forward/config.cuh"

namespace instride::attention::sm90 {

Status forward_bfloat16(const Problem& problem, const Launch& launch) {
  return forward_in<BFloat16>(problem, launch);
}

}  // namespace instride::attention::sm90
