// What every public plan does: validate, lower, choose an engine and its kernels, launch.
//
// An `Operation` is a type with these static functions, where `row` is one of its support table:
//
//     range_name(tensors...)                          For a profiler's timeline.
//     arguments(tensors...)                           An `ArgumentList`.
//     check_views(description, tensors...)            All that lowering relies on.
//     lower(description, workspace data, tensors...)  The `call`, in the engines' terms.
//     choose(site, description, &call, &declined)     A `row`. Either pointer may be null.
//     choose_kernels(row, call, site, &choice)        Its `Kernels`. The pointer may be null.
//     workspace_bytes(kernels, call, facts)
//     largest_workspace(site, description, call)
//     launch(kernels, call, launch)
//
// `Kernels` holds every decision about a call, so that none is made twice. It is trivially
// copyable, and holds no address of a tensor or of the workspace.
#pragma once

#include <cstring>
#include <instride/plan.hpp>

#include "core/arguments.hpp"
#include "core/checked_call.hpp"
#include "core/device.hpp"
#include "core/kernel_choice.hpp"

namespace instride::plan {

/// That an engine serves some call with this valid description.
template <class Operation, class Description>
Status check_served(const Description& description) {
  const Result<Site> site = site_of(description.device);
  if (!site.ok()) return site.status();
  return Operation::choose(*site, description, nullptr, nullptr).status();
}

/// All that `explain` does, and the first half of `run`, so that the two cannot disagree. It ends
/// in `finish(arguments, engine, kernels, call, site, workspace bytes)`.
template <class Operation, class Description, class Finish, class... Tensors>
Status dispatch(const Description& description, void* workspace, Choice* choice,
                const Finish& finish, const Tensors&... tensors) {
  INSTRIDE_TRY(Operation::check_views(description, tensors...));
  const auto list = Operation::arguments(tensors...);
  const Arguments arguments(list);
  INSTRIDE_TRY(arguments.check_overlap());
  const Result<Site> site = site_of(description.device);
  if (!site.ok()) return site.status();

  const auto call = Operation::lower(description, workspace, tensors...);
  // With nothing to compute, no layout or size is a reason to decline.
  const bool has_work = arguments.has_work();
  if (choice != nullptr) *choice = {};
  const auto chosen = Operation::choose(*site, description, has_work ? &call : nullptr,
                                        choice != nullptr ? &choice->declined : nullptr);
  if (!chosen.ok()) return chosen.status();

  const auto& row = **chosen;
  using Kernels = typename Operation::Kernels;
  const Kernels kernels =
      has_work ? Operation::choose_kernels(row, call, *site, choice) : Kernels{};
  const std::size_t bytes = has_work ? Operation::workspace_bytes(kernels, call, site->facts) : 0;
  if (choice != nullptr) {
    choice->engine = row.engine;
    choice->workspace_bytes = bytes;
  }
  return finish(arguments, row.engine, kernels, call, *site, bytes);
}

template <class Operation, class Description, class... Tensors>
Result<Choice> explain(const Description& description, const Tensors&... tensors) {
  Choice choice;
  const auto stop = [](const auto&... /*all*/) { return Status(); };
  INSTRIDE_TRY(dispatch<Operation>(description, nullptr, &choice, stop, tensors...));
  return choice;
}

template <class Operation, class Description, class... Tensors>
std::size_t workspace_bytes(const Description& description, const Tensors&... tensors) {
  // `run` refuses bad tensors before it looks at the workspace.
  if (!Operation::check_views(description, tensors...).ok() ||
      !Arguments(Operation::arguments(tensors...)).has_work()) {
    return 0;
  }
  // The device's facts are cached, and `check_served` has already seen them.
  return Operation::largest_workspace(*site_of(description.device), description,
                                      Operation::lower(description, nullptr, tensors...));
}

/// The second half of `run`.
template <class Operation, class Description, class Call, class... Tensors>
Status launch(const Description& description, Arguments arguments,
              const typename Operation::Kernels& kernels, const Call& call,
              const DeviceFacts& facts, std::size_t bytes, Workspace workspace, Stream stream,
              const Tensors&... tensors) {
  INSTRIDE_TRY(arguments.check_buffers(workspace, bytes));
  if (!arguments.has_work()) return {};

  const ProfilerRange range(Operation::range_name(tensors...));
  const DeviceGuard guard(description.device);
  if (!guard.status().ok()) return guard.status();
  return Operation::launch(kernels, call,
                           {facts, workspace.data, stream, guard.context_id(), description.dtype});
}

template <class Operation, class Description, class... Tensors>
Status run(const Description& description, Workspace workspace, Stream stream, Choice* choice,
           const Tensors&... tensors) {
  const auto finish = [&](Arguments arguments, Engine /*engine*/, const auto& kernels,
                          const auto& call, const Site& site, std::size_t bytes) {
    return launch<Operation>(description, arguments, kernels, call, site.facts, bytes, workspace,
                             stream, tensors...);
  };
  return dispatch<Operation>(description, workspace.data, choice, finish, tensors...);
}

/// The operation of a `CheckedCall`, or of a `Plan`, which needs `check_description(description)`
/// too. A family specialises this, and then instantiates those.
template <class Description, class... Tensors>
struct OperationOf;

template <class Description, class... Tensors>
auto CheckedCall<Description, Tensors...>::create(const Description& description,
                                                  const Tensors&... tensors)
    -> Result<CheckedCall> {
  using Operation = OperationOf<Description, Tensors...>;
  CheckedCall checked;
  const auto keep = [&](Arguments arguments, Engine engine, const auto& kernels, const auto& call,
                        const Site& site, std::size_t bytes) {
    static_assert(std::is_trivially_copyable_v<typename Operation::Kernels> &&
                  sizeof(typename Operation::Kernels) <= sizeof(checked.kernels_));
    std::memcpy(checked.kernels_.data(), &kernels, sizeof(typename Operation::Kernels));
    checked.facts_ = site.facts;
    checked.choice_.engine = engine;
    checked.choice_.workspace_bytes = bytes;
    if (!arguments.has_work() || !has_faster_engine(engine, site, description.engine)) {
      return Status();
    }
    return Operation::choose(site, description, &call, &checked.choice_.declined).status();
  };
  INSTRIDE_TRY(dispatch<Operation>(description, nullptr, nullptr, keep, tensors...));
  return checked;
}

template <class Description, class... Tensors>
Status CheckedCall<Description, Tensors...>::run(const Description& description,
                                                 const Tensors&... tensors, Workspace workspace,
                                                 Stream stream) const {
  using Operation = OperationOf<Description, Tensors...>;
  typename Operation::Kernels kernels;
  std::memcpy(static_cast<void*>(&kernels), kernels_.data(), sizeof(typename Operation::Kernels));
  const auto list = Operation::arguments(tensors...);
  // A lowered call holds addresses, so the one that was checked will not do.
  return launch<Operation>(description, Arguments(list), kernels,
                           Operation::lower(description, workspace.data, tensors...), facts_,
                           choice_.workspace_bytes, workspace, stream, tensors...);
}

}  // namespace instride::plan

namespace instride {

template <class Description, class... Tensors>
auto Plan<Description, Tensors...>::create(const Description& description) -> Result<Plan> {
  using Operation = plan::OperationOf<Description, Tensors...>;
  INSTRIDE_TRY(Operation::check_description(description));
  INSTRIDE_TRY(check_engine(description.engine));
  INSTRIDE_TRY(plan::check_served<Operation>(description));
  return Plan(description);
}

template <class Description, class... Tensors>
std::size_t Plan<Description, Tensors...>::workspace_bytes(const Tensors&... arguments) const {
  return plan::workspace_bytes<plan::OperationOf<Description, Tensors...>>(description_,
                                                                           arguments...);
}

template <class Description, class... Tensors>
Result<Choice> Plan<Description, Tensors...>::explain(const Tensors&... arguments) const {
  return plan::explain<plan::OperationOf<Description, Tensors...>>(description_, arguments...);
}

template <class Description, class... Tensors>
Status Plan<Description, Tensors...>::run(const Tensors&... arguments, Workspace workspace,
                                          Stream stream, Choice* choice) const {
  return plan::run<plan::OperationOf<Description, Tensors...>>(description_, workspace, stream,
                                                               choice, arguments...);
}

}  // namespace instride
