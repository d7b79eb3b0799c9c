// Restates a valid call as a `Problem`.
#pragma once

#include "quant/problem.hpp"

namespace instride::quant {

Problem lower(const Quantized& q, const Tensor& values, void* workspace);

}  // namespace instride::quant
