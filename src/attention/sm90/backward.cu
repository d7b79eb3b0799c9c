#include "attention/common/engines.hpp"
#include "attention/common/backward/workspace.hpp"
#include "attention/sm90/backward/cost.hpp"
#include "attention/sm90/backward/pre_post_tasks.hpp"

namespace instride::attention::sm90 {
namespace {

/// Only the fused pass has sums, which is how the variants learn of the choice.
BackwardScratch carve(const BackwardProblem& problem, const DeviceFacts& device, void* workspace) {
  const Problem& p = problem.forward;
  const BackwardCosts costs = BackwardCosts::of(problem, device);
  BackwardScratch::Wanted wanted{.parts = costs.chosen().parts};
  if (costs.prefer_fused()) {
    wanted.sum_count = DqSums::of(p, nullptr).count(p.heads);
    wanted.statistics_in_pass = costs.fused_does_chores;
    if (wanted.statistics_in_pass) wanted.counter_count += ChoreList::counter_count(p, device);
  } else {
    wanted.statistics_in_pass =
        costs.many_short_tiles && p.out.has_aligned_rows() && p.value_size % 8 == 0;
  }
  return BackwardScratch::carve(p, wanted, workspace);
}

}  // namespace

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceFacts& device) {
  return carve(problem, device, nullptr).bytes;
}

std::vector<Choice::Estimate> backward_estimates(const BackwardProblem& problem,
                                                 const DeviceFacts& device) {
  const BackwardCosts costs = BackwardCosts::of(problem, device);
  std::vector<Choice::Estimate> estimates{{"two passes", costs.two_passes.microseconds}};
  if (costs.fused) {
    estimates.insert(costs.prefer_fused() ? estimates.begin() : estimates.end(),
                     {"fused", costs.fused->microseconds});
  }
  return estimates;
}

Passes passes_bfloat16, passes_float16;

Status backward(const BackwardProblem& problem, const Launch& launch) {
  return run_backward(problem, carve(problem, launch.device, launch.workspace), launch,
                      problem.forward.dtype == DType::bfloat16 ? passes_bfloat16 : passes_float16);
}

}  // namespace instride::attention::sm90
