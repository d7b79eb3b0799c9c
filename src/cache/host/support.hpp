// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include "cache/common/engines.hpp"
#include "core/engine_choice.hpp"

namespace instride::cache {

struct Support {
  Engine engine;
  // These are null when the engine is not built.
  Status (*append)(const Append&, const Launch&);
  Status (*merge)(const Merge&, const Launch&);
  Status (*merge_backward)(const MergeBackward&, const Launch&);
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

}  // namespace instride::cache
