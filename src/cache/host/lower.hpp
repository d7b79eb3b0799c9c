// Restates a valid call in the engines' terms.
#pragma once

#include <instride/cache.hpp>

#include "cache/common/problem.hpp"

namespace instride::cache {

Append lower(const AppendTensors& tensors);
Merge lower(const MergeTensors& tensors);
MergeBackward lower(const MergeTensors& tensors, const MergeGradients& gradients);

}  // namespace instride::cache
