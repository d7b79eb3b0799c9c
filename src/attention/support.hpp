// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include <instride/attention.hpp>

#include "attention/problem.hpp"
#include "core/engine_choice.hpp"

namespace instride::attention {

struct Support {
  Engine engine;
  bool takes_float32;
  int max_head_size;
  std::optional<std::int64_t> max_row_heads;  ///< See kMaxGpuRowHeads.
  /// When set, q, k and v need aligned rows, and strides from 0 up to this.
  std::optional<std::int64_t> max_aligned_stride;
  std::size_t (*workspace_bytes)(int head_size, int value_size);
  Status (*forward)(const Problem&, const Launch&);  ///< Null when the engine is not built.
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

/// The fastest engine for a valid description and, unless it is null, one call's `problem`.
Result<const Support*> choose(const Site& site, const AttentionDescription& description,
                              const Problem* problem, std::vector<Choice::Declined>* declined);

/// The most that an engine which might be chosen for this description needs.
std::size_t largest_workspace(const Site& site, const AttentionDescription& description);

}  // namespace instride::attention
