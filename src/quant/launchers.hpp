// The kernels' entry points. Each serves every valid call.
#pragma once

#include "core/launch.hpp"
#include "quant/gpu/batch.hpp"

namespace instride::quant {

namespace gpu {
Status quantize(const Problem& problem, const Launch& launch);
Status dequantize(const Problem& problem, const Launch& launch);

// The steps of `quantize`, which the GEMMs take too.
Status find_group_ends(const Problem& problem, const Launch& launch);
/// If it `finds_ends`, the same launch does the work of `find_group_ends`.
Status clear_scales(const Problem& problem, const Launch& launch, bool finds_ends = false);
Status clear_maxima(unsigned* maxima, int count, const Launch& launch);

/// Up to `kMaxProblems` of one type, whose groups' ends are filled. Neighbours in one format share
/// a launch. A tensor scale takes a second, and a cleared word of `maxima` for each problem. Scales
/// that belong to no block may be left unwritten.
///
/// Each kernel waits for the one before, and only then releases the next. See `Grid`.
Status quantize_together(std::span<const Problem* const> problems, unsigned* maxima,
                         bool overlap_previous, const Launch& launch);
}  // namespace gpu

namespace cpu {
Status quantize(const Problem& problem, const Launch& launch);
Status dequantize(const Problem& problem, const Launch& launch);

// The two halves of `quantize`. `length` is that of the axis that the groups divide.
void fill_group_ends(const Groups& groups, int length);
void quantize_with_ends(const Problem& problem);
}  // namespace cpu

}  // namespace instride::quant
