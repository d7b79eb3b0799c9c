// The rules for operands that engines.hpp gives for `sm90`, with their reasons.
#pragma once

#include "core/engine_choice.hpp"
#include "gemm/host/lower.hpp"

namespace instride::gemm {

/// Whether every GEMM follows them, with strides from 0 up to `max_stride`.
bool sm90_takes_operands(const Lowered& call, std::int64_t max_stride, Decline decline);

}  // namespace instride::gemm
