// What the GPU kernels' files call in one another.
#pragma once

#include "quant/engines.hpp"

namespace instride::quant::gpu {

// These two are for a problem with groups.
Status find_group_ends(const Problem& problem, const Launch& launch);
Status clear_scales(const Problem& problem, const Launch& launch);

}  // namespace instride::quant::gpu
