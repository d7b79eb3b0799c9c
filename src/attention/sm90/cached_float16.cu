#include "attention/common/engines.hpp"
#include "attention/sm90/forward/config.cuh"

namespace instride::attention::sm90 {

Status cached_float16(const Problem& problem, const Launch& launch) {
  return forward_cached_in<Float16>(problem, launch);
}

}  // namespace instride::attention::sm90
