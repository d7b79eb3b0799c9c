// The float32 accumulator of dQ, in the workspace, that the fused pass adds to.
#pragma once

#include "attention/common/problem.hpp"

namespace instride::attention::sm90 {

/// For each head, m-blocks of 64 queries counted from each sequence's end. One is SharedAdders of
/// 16 rows and 64 columns, down the rows first.
struct DqAccum {
  static constexpr int kQueries = 64;

  float* data = nullptr;
  int head_m_blocks = 0;
  int dense_m_blocks = 0;  ///< For each sequence; 0 if varlen.
  int columns = 0;         ///< The kernel's head size.

  static DqAccum of(const Problem& problem, int columns = 0, float* data = nullptr) {
    const Side& side = problem.queries;
    const int dense = side.varlen() ? 0 : ceil_div(side.rows, kQueries);
    return {data, side.varlen() ? side.rows / kQueries + problem.batch : dense * problem.batch,
            dense, columns};
  }

  std::int64_t count(int heads) const {
    return std::int64_t{heads} * head_m_blocks * kQueries * columns;
  }

  INSTRIDE_PORTABLE int first_m_block(int batch, int outer) const {
    return dense_m_blocks > 0 ? batch * dense_m_blocks : outer / kQueries + batch;
  }

  /// The m-block of a sequence that ends `behind` queries before the sequence does.
  INSTRIDE_PORTABLE float* block(unsigned head, unsigned first_m_block, unsigned behind) const {
    const unsigned number = head * head_m_blocks + first_m_block + behind / kQueries;
    return data + std::uint64_t{number} * static_cast<unsigned>(kQueries * columns);
  }
};

}  // namespace instride::attention::sm90
