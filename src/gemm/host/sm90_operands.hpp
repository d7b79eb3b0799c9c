// The rules for factors that engines.hpp gives for `sm90`, with their reasons.
#pragma once

#include "core/engine_choice.hpp"
#include "gemm/host/lower.hpp"

namespace instride::gemm {

/// Whether every product follows them, with strides from 0 up to `max_stride`.
bool has_aligned_factors(const Lowered& call, std::int64_t max_stride, Decline decline);

}  // namespace instride::gemm
