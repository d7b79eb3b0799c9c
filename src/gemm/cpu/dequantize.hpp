// The exact values of a quantised operand, a part of one line at a time.
#pragma once

#include "quant/problem.hpp"

namespace instride::gemm::cpu {

/// `positions` count from the start of the whole line, and lie within the segment. They go through
/// `list`, unless it is null.
void dequantize(const quant::Problem& problem, const quant::Segment& segment, int line,
                Range positions, const int* list, float* to);

}  // namespace instride::gemm::cpu
