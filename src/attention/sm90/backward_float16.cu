#include "attention/sm90/backward/config.cuh"

namespace instride::attention::sm90 {

Status passes_float16(const BackwardProblem& problem, const BackwardScratch& scratch,
                      const Launch& launch) {
  return passes_in<Float16>(problem, scratch, launch);
}

}  // namespace instride::attention::sm90
