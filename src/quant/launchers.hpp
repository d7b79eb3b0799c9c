// The engines' entry points. Each serves every valid call.
#pragma once

#include "core/launch.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

/// The groups' ends, or else the tensor's maximum when making nvfp4, which has no groups.
inline std::size_t workspace_bytes(const Problem& problem, bool quantizes) {
  if (problem.grouped) return (problem.groups.count + 1) * sizeof(GroupEnd);
  return quantizes && problem.format == Format::nvfp4 ? sizeof(float) : 0;
}

namespace gpu {
Status quantize(const Problem& problem, const Launch& launch);
Status dequantize(const Problem& problem, const Launch& launch);
}  // namespace gpu

namespace cpu {
Status quantize(const Problem& problem, const Launch& launch);
Status dequantize(const Problem& problem, const Launch& launch);

// The two halves of `quantize`. `length` is that of the axis that the groups divide.
void fill_group_ends(const Groups& groups, int length);
void quantize_with_ends(const Problem& problem);
}  // namespace cpu

}  // namespace instride::quant
