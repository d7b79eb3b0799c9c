// The engines and their kernels. Planning, explaining, running and `build_info` read these tables.
#pragma once

#include "core/kernel_choice.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

/// An engine has one kernel for each operation, which serves every valid call.
using Support = Kernel<Problem>;

/// Fastest first.
std::span<const Support> quantize_table();
std::span<const Support> dequantize_table();

/// One line for people to read.
std::string summary(const Support& support);

}  // namespace instride::quant
