// The kernels' entry points. host/support.cpp says which calls each one serves.
#pragma once

#include "core/launch.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

namespace gpu {
Status quantize(const Problem& problem, const Launch& launch);
Status dequantize_vectorized(const Problem& problem, const Launch& launch);
Status dequantize_strided(const Problem& problem, const Launch& launch);
}  // namespace gpu

namespace cpu {
Status quantize(const Problem& problem, const Launch& launch);
Status dequantize(const Problem& problem, const Launch& launch);

// The two halves of `quantize`. `length` is that of the axis that the groups divide.
void fill_group_ends(const Groups& groups, int length);
void quantize_with_ends(const Problem& problem);
}  // namespace cpu

}  // namespace instride::quant
