// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include <instride/attention.hpp>

#include "attention/common/problem.hpp"
#include "core/engine_choice.hpp"

namespace instride::attention {

struct Support {
  Engine engine;
  bool takes_float32;
  int max_head_size;
  std::optional<std::int64_t> max_row_heads;  ///< See kMaxGpuRowHeads.
  /// When set, q, k, v and dout need aligned rows, and strides from 0 up to this.
  std::optional<std::int64_t> max_aligned_stride;
  std::size_t (*workspace_bytes)(const Problem&, const DeviceFacts&);
  // These are null when the engine is not built.
  Status (*forward)(const Problem&, const Launch&);
  std::size_t (*backward_workspace_bytes)(const BackwardProblem&, const DeviceFacts&);
  Status (*backward)(const BackwardProblem&, const Launch&);
  /// Also null when the engine has one algorithm.
  std::vector<Choice::Estimate> (*backward_estimates)(const BackwardProblem&,
                                                      const DeviceFacts&) = nullptr;
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

/// The fastest engine for a valid description and, unless it is null, one call's `problem`: a
/// `Problem` or a `BackwardProblem`.
template <class AnyProblem>
Result<const Support*> choose(const Site& site, const AttentionDescription& description,
                              const AnyProblem* problem, std::vector<Choice::Declined>* declined);

/// The most that an engine which might be chosen for this description needs, in any layout.
std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                              const Problem& problem);
std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                              const BackwardProblem& problem);

}  // namespace instride::attention
