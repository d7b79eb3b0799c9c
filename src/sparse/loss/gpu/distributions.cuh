// The two distributions of the indexer's loss, before they are normalised.
#pragma once

#include "core/launch.hpp"
#include "sparse/gpu/columns.cuh"

namespace instride::sparse {

/// For some of a call's rows, compact matrices of `columns.width()` columns. A column that has no
/// key holds anything.
struct Distributions {
  Columns columns;
  Range rows;
  float* targets = nullptr;  ///< The log of the sum over heads of the attention's probabilities.
  float* scores = nullptr;   ///< The indexer's.

  INSTRIDE_DEVICE std::int64_t start_of(int row) const {
    return std::int64_t{row - rows.begin} * columns.width();
  }
};

Status fill_distributions(const Loss& problem, const Distributions& chunk, const Launch& launch);

}  // namespace instride::sparse
