// Chooses among the compiled variants of a GPU kernel.
#pragma once

#include "attention/problem.hpp"
#include "core/launch.hpp"
#include "device/numeric.cuh"

namespace instride::attention {

/// A variant serves heads up to its sizes, whose missing columns it loads as zeros.
template <class T, int HeadSize, int ValueSize, bool General>
struct Variant {
  using Element = T;
  static constexpr int kHeadSize = HeadSize;
  static constexpr int kValueSize = ValueSize;
  /// Also serves what needs more than a positive scale on the scores.
  static constexpr bool kGeneral = General;

  static bool serves(const Problem& problem) {
    const bool plain = problem.scale > 0.0f && problem.softcap == 0.0f &&
                       problem.bias.data == nullptr && problem.alibi_slopes.data == nullptr;
    return (plain || General) && problem.head_size <= HeadSize && problem.value_size <= ValueSize;
  }
};

/// Launches the first that serves. The last must serve all that the support table lets through.
template <class First, class... Rest>
Status launch_first_serving(const Problem& problem, const Launch& launch) {
  if constexpr (sizeof...(Rest) > 0) {
    if (!First::serves(problem)) return launch_first_serving<Rest...>(problem, launch);
  }
  return First::launch(problem, launch);
}

}  // namespace instride::attention
