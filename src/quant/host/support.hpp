// The engines and their kernels. Planning, explaining, running and `build_info` read these tables.
#pragma once

#include "core/kernel_choice.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

/// Every engine serves every valid call.
struct Support {
  Engine engine;
};

/// Fastest first.
std::span<const Support> support_table();
std::span<const Kernel<Problem>> quantize_kernels();
std::span<const Kernel<Problem>> dequantize_kernels();

/// One line for people to read.
std::string summary(const Support& support);

}  // namespace instride::quant
