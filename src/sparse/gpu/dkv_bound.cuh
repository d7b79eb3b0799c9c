// The fixed point of a deterministic backward.
#pragma once

#include "sparse/gpu/backward.cuh"
#include "sparse/gpu/sums.cuh"

namespace instride::sparse {

/// Sets the bound of cleared `maxima`, once the statistics are there. `named` is scratch, a cleared
/// byte for each key. There are rows and heads.
Status bound_dkv(const BackwardWork& work, Maxima* maxima, bool* named, const Launch& launch);

}  // namespace instride::sparse
