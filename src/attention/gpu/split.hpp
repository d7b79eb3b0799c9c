// Forward for sequences of few queries, as in decoding, whose keys are split across the card.
#pragma once

#include "attention/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// What `Problem::most_split_queries` should be: 0 if no sequence is to be split. With
/// `deterministic` it depends on neither the batch's size nor a packed batch's rows.
int most_split_queries(const Problem& problem);

/// These two take a problem in which that is set, and is not 0. The bytes are a multiple of 16.
std::size_t split_workspace_bytes(const Problem& problem, const DeviceFacts& device);

/// Writes `out` and `lse` of every sequence that has from 1 to `most_split_queries` queries, and no
/// other row. The first of its kernels is an ordinary launch.
Status forward_split(const Problem& problem, const Launch& launch);

}  // namespace instride::attention
