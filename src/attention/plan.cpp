// The public plans: validate, lower, choose an engine, launch.
#include <instride/attention.hpp>

#include "attention/lower.hpp"
#include "attention/support.hpp"
#include "attention/validate.hpp"
#include "core/device.hpp"
#include "core/tensor.hpp"

namespace instride {
namespace {

using attention::Support;

/// The two directions differ only in what these types hold.
struct Forward {
  using Problem = attention::Problem;
  static constexpr const char* kRangeName = "instride::attention";
  static constexpr auto kEntry = &Support::forward;

  static bool has_work(const AttentionTensors& tensors) { return !is_empty(tensors.out); }

  static std::size_t workspace_bytes(const Support& support, const Problem& problem,
                                     const DeviceFacts& facts) {
    return support.workspace_bytes(problem, facts);
  }
};

struct Backward {
  using Problem = attention::BackwardProblem;
  static constexpr const char* kRangeName = "instride::attention_backward";
  static constexpr auto kEntry = &Support::backward;

  /// With no queries the other gradients still have to be zeroed.
  static bool has_work(const AttentionTensors& /*tensors*/, const AttentionGradients& g) {
    return !is_empty(g.dq) || !is_empty(g.dk) || g.dsinks || (g.dbias && !is_empty(*g.dbias));
  }

  static std::size_t workspace_bytes(const Support& support, const Problem& problem,
                                     const DeviceFacts& facts) {
    return support.backward_workspace_bytes(problem, facts);
  }
};

/// A valid call and the engine that serves it.
template <class Direction>
struct Dispatch {
  typename Direction::Problem problem;
  const Support* support;
  DeviceFacts facts;
  std::size_t workspace_bytes;
};

Status check_served(const AttentionDescription& description) {
  INSTRIDE_TRY(attention::check_description(description));
  const Result<Site> site = site_of(description.device);
  if (!site.ok()) return site.status();
  return attention::choose<attention::Problem>(*site, description, nullptr, nullptr).status();
}

/// All that `explain` does, and the first half of `run`, so that the two cannot disagree.
template <class Direction, class... Tensors>
Result<Dispatch<Direction>> dispatch(const AttentionDescription& description, Choice* choice,
                                     const Tensors&... tensors) {
  INSTRIDE_TRY(attention::check_views(description, tensors...));
  INSTRIDE_TRY(attention::check_overlap(tensors...));
  const Result<Site> site = site_of(description.device);
  if (!site.ok()) return site.status();

  const auto problem = attention::lower(description, tensors...);
  // With nothing to compute, no layout or size is a reason to decline.
  const bool has_work = Direction::has_work(tensors...);
  if (choice != nullptr) choice->declined.clear();
  const auto chosen = attention::choose(*site, description, has_work ? &problem : nullptr,
                                        choice != nullptr ? &choice->declined : nullptr);
  if (!chosen.ok()) return chosen.status();

  const Support* support = *chosen;
  const std::size_t bytes =
      has_work ? Direction::workspace_bytes(*support, problem, site->facts) : 0;
  if (choice != nullptr) {
    choice->engine = support->engine;
    choice->workspace_bytes = bytes;
  }
  return Dispatch<Direction>{problem, support, site->facts, bytes};
}

template <class Direction, class... Tensors>
Result<Choice> explain_call(const AttentionDescription& description, const Tensors&... tensors) {
  Choice choice;
  const auto call = dispatch<Direction>(description, &choice, tensors...);
  if (!call.ok()) return call.status();
  if constexpr (std::is_same_v<Direction, Backward>) {
    if (const auto estimate = call->support->backward_estimates;
        estimate && call->workspace_bytes > 0) {
      choice.estimates = estimate(call->problem, call->facts);
    }
  }
  return choice;
}

template <class Direction, class... Tensors>
std::size_t workspace_for(const AttentionDescription& description, const Tensors&... tensors) {
  // `run` refuses bad tensors before it looks at the workspace.
  if (!attention::check_views(description, tensors...).ok() || !Direction::has_work(tensors...))
    return 0;
  // The device's facts are cached, and `create` has already seen them.
  return attention::largest_workspace(*site_of(description.device), description,
                                      attention::lower(description, tensors...));
}

template <class Direction, class... Tensors>
Status run_call(const AttentionDescription& description, Workspace workspace, Stream stream,
                Choice* choice, const Tensors&... tensors) {
  const auto call = dispatch<Direction>(description, choice, tensors...);
  if (!call.ok()) return call.status();
  INSTRIDE_TRY(attention::check_buffers(workspace, call->workspace_bytes, tensors...));
  if (!Direction::has_work(tensors...)) return {};

  const ProfilerRange range(Direction::kRangeName);
  const DeviceGuard guard(description.device);
  if (!guard.status().ok()) return guard.status();
  return (call->support->*Direction::kEntry)(call->problem, {call->facts, workspace.data, stream});
}

}  // namespace

Result<AttentionPlan> AttentionPlan::create(const AttentionDescription& description) {
  INSTRIDE_TRY(check_served(description));
  return AttentionPlan(description);
}

std::size_t AttentionPlan::workspace_bytes(const AttentionTensors& tensors) const {
  return workspace_for<Forward>(description_, tensors);
}

Result<Choice> AttentionPlan::explain(const AttentionTensors& tensors) const {
  return explain_call<Forward>(description_, tensors);
}

Status AttentionPlan::run(const AttentionTensors& tensors, Workspace workspace, Stream stream,
                          Choice* choice) const {
  return run_call<Forward>(description_, workspace, stream, choice, tensors);
}

Result<AttentionBackwardPlan> AttentionBackwardPlan::create(
    const AttentionDescription& description) {
  INSTRIDE_TRY(check_served(description));
  return AttentionBackwardPlan(description);
}

std::size_t AttentionBackwardPlan::workspace_bytes(const AttentionTensors& tensors,
                                                   const AttentionGradients& gradients) const {
  return workspace_for<Backward>(description_, tensors, gradients);
}

Result<Choice> AttentionBackwardPlan::explain(const AttentionTensors& tensors,
                                              const AttentionGradients& gradients) const {
  return explain_call<Backward>(description_, tensors, gradients);
}

Status AttentionBackwardPlan::run(const AttentionTensors& tensors,
                                  const AttentionGradients& gradients, Workspace workspace,
                                  Stream stream, Choice* choice) const {
  return run_call<Backward>(description_, workspace, stream, choice, tensors, gradients);
}

}  // namespace instride
