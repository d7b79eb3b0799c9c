#include "attention/gpu/backward.hpp"
#include "attention/engines.hpp"
#include "attention/sm90/backward_plan.hpp"

namespace instride::attention::sm90 {
namespace {

BackwardScratch carve(const BackwardProblem& problem, const DeviceFacts& /*device*/, void* workspace) {
  const Problem& p = problem.forward;
  return BackwardScratch::carve(p, use_fused(problem) ? DqSums::of(p, nullptr).count(p.heads) : 0, workspace);
}

}  // namespace

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceFacts& device) {
  return carve(problem, device, nullptr).bytes;
}

Passes passes_bfloat16, passes_float16;

Status backward(const BackwardProblem& problem, const Launch& launch) {
  return run_backward(problem, carve(problem, launch.device, launch.workspace), launch,
                      problem.forward.dtype == DType::bfloat16 ? passes_bfloat16 : passes_float16);
}

}  // namespace instride::attention::sm90
