// The quantisers' launches, for one another and for the GEMMs.
#pragma once

#include "quant/gpu/batch.hpp"
#include "quant/launchers.hpp"

namespace instride::quant::gpu {

Status find_group_ends(const Problem& problem, const Launch& launch);
Status clear_scales(const Problem& problem, const Launch& launch);
Status clear_maxima(unsigned* maxima, int count, const Launch& launch);

/// Up to `kMaxProblems` of one type, whose groups' ends are filled. Neighbours in one format share
/// a launch. A tensor scale takes a second, and a cleared word of `maxima` for each problem. Scales
/// that belong to no block may be left unwritten.
///
/// Each kernel waits for the one before, and only then releases the next. See `Grid`.
Status quantize_together(std::span<const Problem* const> problems, unsigned* maxima,
                         bool overlap_previous, const Launch& launch);

}  // namespace instride::quant::gpu
