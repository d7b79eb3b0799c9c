#include "attention/common/engines.hpp"
#include "attention/sm90/forward/config.cuh"

namespace instride::attention::sm90 {

Status forward_float16(const Problem& problem, const Launch& launch) {
  return forward_in<Float16>(problem, launch);
}

}  // namespace instride::attention::sm90
