// Chooses between the two 16-bit instantiations of an engine.
#pragma once

#include "core/launch.hpp"

namespace instride {

/// Each element type is a file of its own, so that they compile in parallel.
template <class Call, auto ForBFloat16, auto ForFloat16>
Status by_type(const Call& call, const Launch& launch) {
  return (call.dtype == DType::bfloat16 ? ForBFloat16 : ForFloat16)(call, launch);
}

}  // namespace instride
