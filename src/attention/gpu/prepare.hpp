// The small kernel that runs ahead of a GPU engine's main one.
#pragma once

#include "attention/schedule.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// Whether `prepare` has anything to do.
inline bool needs_preparing(const Problem& problem, const int* counter) {
  return counter != nullptr || Gap::possible(problem).size() > 0;
}

/// Writes the output rows that belong to no sequence, and zeroes `counter` unless it is null.
Status prepare(const Problem& problem, int* counter, const Launch& launch);

}  // namespace instride::attention
