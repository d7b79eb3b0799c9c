// Attention's public plans.
#include "core/plan.hpp"

#include <instride/attention.hpp>

#include "attention/host/lower.hpp"
#include "attention/host/support.hpp"
#include "attention/host/validate.hpp"

namespace instride {
namespace {

using attention::BackwardProblem;
using attention::Problem;
using attention::Support;

/// What the two directions share of an operation, in the sense of core/plan.hpp.
template <class Problem, class... Tensors>
struct Direction {
  static auto arguments(const Tensors&... tensors) { return attention::arguments_of(tensors...); }

  static Status check_views(const AttentionDescription& description, const Tensors&... tensors) {
    return attention::check_views(description, tensors...);
  }

  static Problem lower(const AttentionDescription& description, void* /*workspace*/,
                       const Tensors&... tensors) {
    return attention::lower(description, tensors...);
  }

  static constexpr auto choose = attention::choose<Problem>;

  static std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                                       const Problem& problem) {
    return attention::largest_workspace(site, description, problem);
  }
};

struct Forward : Direction<Problem, AttentionTensors>, plan::OneAlgorithm<attention::Support> {
  static const char* range_name(const AttentionTensors& /*tensors*/) {
    return "instride::attention";
  }

  static std::size_t workspace_bytes(const Support& support, const Problem& problem,
                                     const DeviceFacts& facts) {
    return support.workspace_bytes(problem, facts);
  }

  static Status launch(const Support& support, const Problem& problem, const Launch& where) {
    return support.forward(problem, where);
  }
};

struct Backward : Direction<BackwardProblem, AttentionTensors, AttentionGradients> {
  static const char* range_name(const AttentionTensors& /*tensors*/,
                                const AttentionGradients& /*gradients*/) {
    return "instride::attention_backward";
  }

  static std::size_t workspace_bytes(const Support& support, const BackwardProblem& problem,
                                     const DeviceFacts& facts) {
    return support.backward_workspace_bytes(problem, facts);
  }

  static Status launch(const Support& support, const BackwardProblem& problem,
                       const Launch& where) {
    return support.backward(problem, where);
  }

  using Kernels = Support;
  static Support choose_kernels(const Support& support, const BackwardProblem& problem,
                                const Site& site, Choice* choice) {
    if (choice != nullptr && support.backward_estimates != nullptr) {
      choice->estimates = support.backward_estimates(problem, site.facts);
    }
    return support;
  }
};

Status check_served(const AttentionDescription& description) {
  INSTRIDE_TRY(attention::check_description(description));
  return plan::check_served<Forward>(description);
}

}  // namespace

template <>
struct plan::OperationOf<AttentionDescription, AttentionTensors> : Forward {};
template <>
struct plan::OperationOf<AttentionDescription, AttentionTensors, AttentionGradients> : Backward {};

template class plan::CheckedCall<AttentionDescription, AttentionTensors>;
template class plan::CheckedCall<AttentionDescription, AttentionTensors, AttentionGradients>;

Result<AttentionPlan> AttentionPlan::create(const AttentionDescription& description) {
  INSTRIDE_TRY(check_served(description));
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
  INSTRIDE_TRY(check_served(description));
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
