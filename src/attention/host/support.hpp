// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include <instride/attention.hpp>

#include "attention/common/problem.hpp"
#include "core/engine_choice.hpp"

namespace instride::attention {

struct Support {
  Engine engine;
  int max_head_size;  ///< Forward also serves MLA's wider keys.
  /// When set, q, k, v and dout need aligned rows, and strides from 0 up to this.
  std::optional<std::int64_t> max_aligned_stride = {};

  bool on_gpu() const { return engine != Engine::cpu; }
};

/// Fastest first. Each engine also serves every valid append and merge.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

/// The fastest engine for a valid description and, unless it is null, one call's `problem`: a
/// `Problem` or a `BackwardProblem`.
template <class AnyProblem>
Result<const Support*> choose(const Site& site, const AttentionDescription& description,
                              const AnyProblem* problem, std::vector<Choice::Declined>* declined);

/// The most that an engine which might be chosen for this description needs, in any layout.
template <class AnyProblem>
std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                              const AnyProblem& problem);

}  // namespace instride::attention
