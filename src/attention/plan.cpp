// The public plan: validate, lower, choose an engine, launch.
#include <instride/attention.hpp>

#include "attention/lower.hpp"
#include "attention/support.hpp"
#include "attention/validate.hpp"
#include "core/device.hpp"
#include "core/tensor.hpp"

namespace instride {
namespace {

/// A valid call and the engine that serves it.
struct Dispatch {
  attention::Problem problem;
  const attention::Support* support;
  DeviceFacts facts;
  std::size_t workspace_bytes;
};

/// All that `explain` does, and the first half of `run`, so that the two cannot disagree.
Result<Dispatch> dispatch(const AttentionDescription& description, const AttentionTensors& tensors,
                          Choice* choice) {
  INSTRIDE_TRY(attention::check_tensors(description, tensors));
  const Result<Site> site = site_of(description.device);
  if (!site.ok()) return site.status();

  const attention::Problem problem = attention::lower(description, tensors);
  // With nothing to compute, no layout or size is a reason to decline.
  const bool has_work = !is_empty(tensors.out);
  if (choice != nullptr) choice->declined.clear();
  const auto chosen = attention::choose(*site, description, has_work ? &problem : nullptr,
                                        choice != nullptr ? &choice->declined : nullptr);
  if (!chosen.ok()) return chosen.status();

  const attention::Support* support = *chosen;
  const std::size_t bytes =
      has_work ? support->workspace_bytes(problem.head_size, problem.value_size) : 0;
  if (choice != nullptr) {
    choice->engine = support->engine;
    choice->workspace_bytes = bytes;
  }
  return Dispatch{problem, support, site->facts, bytes};
}

}  // namespace

Result<AttentionPlan> AttentionPlan::create(const AttentionDescription& description) {
  INSTRIDE_TRY(attention::check_description(description));
  const Result<Site> site = site_of(description.device);
  if (!site.ok()) return site.status();
  const auto chosen = attention::choose(*site, description, nullptr, nullptr);
  if (!chosen.ok()) return chosen.status();
  return AttentionPlan(description);
}

std::size_t AttentionPlan::workspace_bytes(const AttentionTensors& /*tensors*/) const {
  // The device's facts are cached, and `create` has already seen them.
  return attention::largest_workspace(*site_of(description_.device), description_);
}

Result<Choice> AttentionPlan::explain(const AttentionTensors& tensors) const {
  Choice choice;
  const Result<Dispatch> call = dispatch(description_, tensors, &choice);
  if (!call.ok()) return call.status();
  return choice;
}

Status AttentionPlan::run(const AttentionTensors& tensors, Workspace workspace, Stream stream,
                          Choice* choice) const {
  const Result<Dispatch> call = dispatch(description_, tensors, choice);
  if (!call.ok()) return call.status();
  INSTRIDE_TRY(attention::check_buffers(tensors, workspace, call->workspace_bytes));
  if (is_empty(tensors.out)) return {};

  const ProfilerRange range("instride::attention");
  const DeviceGuard guard(description_.device);
  if (!guard.status().ok()) return guard.status();
  return call->support->forward(call->problem, {call->facts, workspace.data, stream});
}

}  // namespace instride
