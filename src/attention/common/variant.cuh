// Chooses among the compiled variants of a GPU kernel.
#pragma once

#include "attention/common/problem.hpp"
#include "core/launch.hpp"
#include "device/numeric.cuh"

namespace instride::attention {

/// A variant serves heads up to its sizes, whose missing columns it loads as zeros.
template <class T, int HeadSize, int ValueSize, bool General, bool Cached = false>
struct Variant {
  using Element = T;
  static constexpr int kHeadSize = HeadSize;
  static constexpr int kValueSize = ValueSize;
  static constexpr bool kGeneral = General;  ///< Also serves scores that are not plain.
  static constexpr bool kCached = Cached;    ///< Is for the problems that `has_cache`.

  static bool serves(const Problem& problem) {
    return (General || problem.has_plain_scores()) && problem.head_size <= HeadSize &&
           problem.value_size <= ValueSize;
  }
};

/// Launches the first that serves. The last must serve all that the support table lets through.
template <class First, class... Rest, class... Arguments>
Status launch_first_serving(const Problem& problem, const Arguments&... arguments) {
  if constexpr (sizeof...(Rest) > 0) {
    if (!First::serves(problem)) return launch_first_serving<Rest...>(problem, arguments...);
  }
  return First::launch(problem, arguments...);
}

}  // namespace instride::attention
