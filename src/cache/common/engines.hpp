// The engines' entry points. Each serves every valid call, with no workspace.
#pragma once

#include "cache/common/problem.hpp"
#include "core/launch.hpp"

namespace instride::cache {

namespace gpu {
Status append(const Append& problem, const Launch& launch);
Status merge(const Merge& problem, const Launch& launch);
Status merge_backward(const MergeBackward& problem, const Launch& launch);
}  // namespace gpu

namespace cpu {
Status append(const Append& problem, const Launch& launch);
Status merge(const Merge& problem, const Launch& launch);
Status merge_backward(const MergeBackward& problem, const Launch& launch);
}  // namespace cpu

}  // namespace instride::cache
