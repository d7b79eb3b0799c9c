#include "attention/common/engines.hpp"
#include "attention/sm80/forward_variants.cuh"

namespace instride::attention::sm80 {

Status forward_float16(const Problem& problem, const Launch& launch) {
  return forward_in<Float16>(problem, launch);
}

}  // namespace instride::attention::sm80
