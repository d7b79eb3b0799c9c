// `gemm_decode`, for a few rows by weights in any format: its rows of the table in
// host/kernels.cpp.
#pragma once

#include "core/engine_choice.hpp"
#include "gemm/host/engines.hpp"

namespace instride::gemm::decode {

/// What both kernels for a few rows by weights need.
bool suits_few_rows(const Gemm& gemm, Decline decline);

bool serves(const Gemm& gemm, const DeviceFacts& device, Decline decline);
bool wins(const Gemm& gemm, const DeviceFacts& device, Decline decline);
bool wins_on_sm80(const Gemm& gemm, const DeviceFacts& device, Decline decline);

/// For tiles of 16 to 64 rows and 32 to 128 columns, both powers of two.
Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns);

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device);

template <DType Type>
Status launch_gemm(const KernelCall& call, const Launch& launch);

}  // namespace instride::gemm::decode
