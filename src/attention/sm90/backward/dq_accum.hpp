// The float32 sums of dq that the fused pass adds to.
#pragma once

#include "attention/common/problem.hpp"

namespace instride::attention::sm90 {

/// For each head, blocks of 64 queries counted from each sequence's end. A block is SharedAdders of
/// 16 rows and 64 columns, down the rows first.
struct DqSums {
  static constexpr int kQueries = 64;

  float* data = nullptr;
  int head_blocks = 0;
  int dense_blocks = 0;  ///< For each sequence; 0 when packed.
  int columns = 0;       ///< Those of the variant that serves.

  static DqSums of(const Problem& problem, float* data) {
    const Side& side = problem.queries;
    const int dense = side.packed() ? 0 : ceil_div(side.rows, kQueries);
    return {data, side.packed() ? side.rows / kQueries + problem.batch : dense * problem.batch,
            dense, ceil_div(max(problem.head_size, problem.value_size), 64) * 64};
  }

  std::int64_t count(int heads) const {
    return std::int64_t{heads} * head_blocks * kQueries * columns;
  }

  INSTRIDE_PORTABLE int first_block(int batch, int outer) const {
    return dense_blocks > 0 ? batch * dense_blocks : outer / kQueries + batch;
  }

  /// The block of a sequence that ends `behind` queries before the sequence does.
  INSTRIDE_PORTABLE float* block(unsigned head, unsigned first_block, unsigned behind) const {
    const unsigned number = head * head_blocks + first_block + behind / kQueries;
    return data + std::uint64_t{number} * static_cast<unsigned>(kQueries * columns);
  }
};

}  // namespace instride::attention::sm90
