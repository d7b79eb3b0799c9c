#include "attention/common/engines.hpp"
#include "attention/common/backward/workspace.hpp"

namespace instride::attention::sm80 {

std::size_t backward_workspace_bytes(const BackwardProblem& problem,
                                     const DeviceFacts& /*device*/) {
  return BackwardScratch::carve(problem.forward, {}, nullptr).bytes;
}

Passes passes_bfloat16, passes_float16;

Status backward(const BackwardProblem& problem, const Launch& launch) {
  return run_backward(problem, BackwardScratch::carve(problem.forward, {}, launch.workspace),
                      launch,
                      problem.forward.dtype == DType::bfloat16 ? passes_bfloat16 : passes_float16);
}

}  // namespace instride::attention::sm80
