// Runs a program on a GPU. An engine brings its tiling and its GEMM kernel; the rest is shared.
#pragma once

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm {

/// It may depend on a GEMM's formats, but on no stride or address.
using TilingOf = Tiling (*)(const Gemm&, const DeviceFacts&);

struct GpuEngine {
  TilingOf tiling;
  /// The GEMM is the one that the work was made from, and gives the quantised operands.
  Status (*multiply)(const Work&, const Gemm&, const Launch&);
  bool overlaps;  ///< See `Queue`.
};

std::size_t gpu_workspace_bytes(const Program& program, TilingOf tiling, const DeviceFacts& device);

Status run_on_gpu(const Program& program, const GpuEngine& engine, const Launch& launch);

}  // namespace instride::gemm
