#include "attention/sm90/backward/config.cuh"

namespace instride::attention::sm90 {

Status passes_bfloat16(const BackwardProblem& problem, const BackwardScratch& scratch,
                       const Launch& launch) {
  return passes_in<BFloat16>(problem, scratch, launch);
}

}  // namespace instride::attention::sm90
