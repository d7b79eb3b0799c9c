// `gemm_stream_k`, Hopper's kernel for a few rows by large weights: its row of the table in
// host/kernels.cpp.
#pragma once

#include "core/engine_choice.hpp"
#include "gemm/host/engines.hpp"

namespace instride::gemm::stream_k {

bool serves(const Gemm& gemm, const DeviceFacts& device, Decline decline);
bool wins(const Gemm& gemm, const DeviceFacts& device, Decline decline);

/// For tiles of 16 to 64 rows and 64 to 256 columns, with at least four columns for each row.
Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns);

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device);

struct Sharing;
Sharing sharing_of(const Gemm& gemm, const Tiling& tiling);

/// For the accumulators that its blocks pass on.
std::size_t workspace_bytes(const Gemm& gemm, const KernelConfig& config);

template <DType Type>
Status launch_gemm(const KernelCall& call, const Launch& launch);

}  // namespace instride::gemm::stream_k
