// Chooses between the Hopper engine's two backward algorithms.
#pragma once

#include "attention/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention::sm90 {

/// The float32 sums of dq that the fused pass adds to: for each head, blocks of 64 queries counted
/// from each sequence's end, each as SharedAdders for 16 rows and 64 columns, down the rows first.
struct DqSums {
  static constexpr int kQueries = 64;

  float* data = nullptr;
  std::int64_t head_blocks = 0;
  int dense_blocks = 0;  ///< For each sequence; 0 when packed.
  int columns = 0;       ///< Those of the variant that serves.

  static DqSums of(const Problem& problem, float* data) {
    const Side& side = problem.queries;
    const int dense = side.packed() ? 0 : ceil_div(side.rows, kQueries);
    const std::int64_t blocks = side.packed() ? side.rows / kQueries + problem.batch : std::int64_t{dense} * problem.batch;
    return {data, blocks, dense, ceil_div(greater(problem.head_size, problem.value_size), 64) * 64};
  }

  std::int64_t count(int heads) const { return heads * head_blocks * kQueries * columns; }

  /// The block of a sequence that ends `behind` queries before the sequence does.
  INSTRIDE_PORTABLE float* block(int batch, int outer, int head, int behind) const {
    const std::int64_t first = dense_blocks > 0 ? std::int64_t{batch} * dense_blocks : outer / kQueries + batch;
    return data + (head * head_blocks + first + behind / kQueries) * (kQueries * columns);
  }
};

inline bool use_fused(const BackwardProblem& problem) {
  const Problem& p = problem.forward;
  return !problem.deterministic && p.scale > 0 && p.softcap == 0 && p.bias.data == nullptr && p.alibi_slopes.data == nullptr && !p.dropout.on() &&
         greater(p.head_size, p.value_size) <= 128 && p.keys.rows / (p.keys.packed() ? greater(p.batch, 1) : 1) >= 2048 && p.window.left > 2048;
}

}  // namespace instride::attention::sm90
