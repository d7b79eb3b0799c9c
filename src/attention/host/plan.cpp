// Attention's public plans.
#include "core/plan.hpp"

#include <instride/attention.hpp>

#include "attention/host/kernels.hpp"
#include "attention/host/lower.hpp"
#include "attention/host/support.hpp"
#include "attention/host/validate.hpp"

namespace instride {

template <class... Tensors>
struct plan::OperationOf<AttentionDescription, Tensors...> {
  static constexpr bool kForward = sizeof...(Tensors) == 1;
  using Problem = std::conditional_t<kForward, attention::Problem, attention::BackwardProblem>;
  using Kernels =
      std::conditional_t<kForward, attention::ForwardKernels, attention::BackwardKernels>;

  static constexpr auto choose = attention::choose<Problem>;
  static constexpr auto largest_workspace = attention::largest_workspace<Problem>;

  static const char* range_name(const Tensors&... /*tensors*/) {
    return kForward ? "instride::attention" : "instride::attention_backward";
  }

  static auto arguments(const Tensors&... tensors) { return attention::arguments_of(tensors...); }

  static Status check_views(const AttentionDescription& description, const Tensors&... tensors) {
    return attention::check_views(description, tensors...);
  }

  static Problem lower(const AttentionDescription& description, void* /*workspace*/,
                       const Tensors&... tensors) {
    return attention::lower(description, tensors...);
  }

  static Kernels choose_kernels(const attention::Support& support, const Problem& problem,
                                const Site& site, Choice* choice) {
    return attention::choose_kernels(support.engine, problem, site, choice);
  }

  static std::size_t workspace_bytes(const Kernels& kernels, const Problem& problem,
                                     const DeviceFacts& facts) {
    return attention::workspace_bytes(kernels, problem, facts);
  }

  static Status launch(const Kernels& kernels, const Problem& problem, const Launch& where) {
    return attention::launch(kernels, problem, where);
  }
};

namespace {

using Forward = plan::OperationOf<AttentionDescription, AttentionTensors>;
using Backward = plan::OperationOf<AttentionDescription, AttentionTensors, AttentionGradients>;

template <class Operation>
Status check_served(const AttentionDescription& description) {
  INSTRIDE_TRY(attention::check_description(description));
  return plan::check_served<Operation>(description);
}

}  // namespace

template class plan::CheckedCall<AttentionDescription, AttentionTensors>;
template class plan::CheckedCall<AttentionDescription, AttentionTensors, AttentionGradients>;

Result<AttentionPlan> AttentionPlan::create(const AttentionDescription& description) {
  INSTRIDE_TRY(check_served<Forward>(description));
  return AttentionPlan(description);
}

std::size_t AttentionPlan::workspace_bytes(const AttentionTensors& tensors) const {
  return plan::workspace_bytes<Forward>(description_, tensors);
}

Result<Choice> AttentionPlan::explain(const AttentionTensors& tensors) const {
  return plan::explain<Forward>(description_, tensors);
}

Status AttentionPlan::run(const AttentionTensors& tensors, Workspace workspace, Stream stream,
                          Choice* choice) const {
  return plan::run<Forward>(description_, workspace, stream, choice, tensors);
}

Result<AttentionBackwardPlan> AttentionBackwardPlan::create(
    const AttentionDescription& description) {
  INSTRIDE_TRY(check_served<Backward>(description));
  return AttentionBackwardPlan(description);
}

std::size_t AttentionBackwardPlan::workspace_bytes(const AttentionTensors& tensors,
                                                   const AttentionGradients& gradients) const {
  return plan::workspace_bytes<Backward>(description_, tensors, gradients);
}

Result<Choice> AttentionBackwardPlan::explain(const AttentionTensors& tensors,
                                              const AttentionGradients& gradients) const {
  return plan::explain<Backward>(description_, tensors, gradients);
}

Status AttentionBackwardPlan::run(const AttentionTensors& tensors,
                                  const AttentionGradients& gradients, Workspace workspace,
                                  Stream stream, Choice* choice) const {
  return plan::run<Backward>(description_, workspace, stream, choice, tensors, gradients);
}

}  // namespace instride
