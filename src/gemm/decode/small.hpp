// `gemm_small`, the Hopper kernel with the least set-up: its row of the table in host/kernels.cpp.
#pragma once

#include "core/engine_choice.hpp"
#include "gemm/host/engines.hpp"

namespace instride::gemm::small {

bool serves(const Gemm& gemm, const DeviceFacts& device, Decline decline);
bool wins(const Gemm& gemm, const DeviceFacts& device, Decline decline);

/// For tiles of 64 or 128 on each side, or in 16 bits of 64 rows by up to 256 columns.
Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns);

/// There is a block for each tile and split, in one wave if any choice allows that.
KernelConfig configure(const Gemm& gemm, const DeviceFacts& device);

template <DType Type>
Status launch_gemm(const KernelCall& call, const Launch& launch);

}  // namespace instride::gemm::small
