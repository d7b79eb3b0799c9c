// A plan's `explain` and `run` with one validation between them, for a caller that allocates after
// it has asked.
#pragma once

#include "core/launch.hpp"

namespace instride::plan {

/// A family instantiates it beside its plan.
template <class Description, class... Tensors>
class CheckedCall {
 public:
  /// Of the memory that an output gets after `create`.
  static constexpr std::size_t kAlignment = 64;

  /// For a description that made a plan. Outputs may have null data.
  static Result<CheckedCall> create(const Description& description, const Tensors&... tensors);

  /// It has no kernels or estimates. `declined` is empty without work or a faster available engine.
  const Choice& choice() const { return choice_; }

  /// The arguments are those of `create`, but that each null output now has memory of its own.
  Status run(const Description& description, const Tensors&... tensors, Workspace workspace,
             Stream stream) const;

 private:
  Choice choice_;
  DeviceFacts facts_;
  std::array<std::byte, 256> kernels_{};  ///< The operation's `Kernels`.
};

}  // namespace instride::plan
