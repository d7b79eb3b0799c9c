// Restates a valid call, or one quantised view, as a `Problem`.
#pragma once

#include "quant/problem.hpp"

namespace instride::quant {

/// With no `values`. `ends` is the memory for the groups' ends, if `q` has offsets.
Problem lower(const Quantized& q, GroupEnd* ends);

Problem lower(const Quantized& q, const Tensor& values, void* workspace);

void set_values(Problem& problem, DType dtype, const Lines& values);

/// For a stack of `matrices`, once the sizes and the groups are set.
void cut_into_tiles(Problem& problem, int matrices);

}  // namespace instride::quant
