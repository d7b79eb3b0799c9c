// Runs a program on a GPU. An engine brings its tiling and its product kernel; the rest is shared.
#pragma once

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm {

/// It may depend on a product's formats, but on no stride or address.
using TilingOf = Tiling (*)(const Product&, const DeviceFacts&);

struct GpuEngine {
  TilingOf tiling;
  /// The product is the one that the work was made from, and gives the quantised factors.
  Status (*multiply)(const Work&, const Product&, const Launch&);
  bool overlaps;  ///< See `Queue`.
};

std::size_t gpu_workspace_bytes(const Program& program, TilingOf tiling, const DeviceFacts& device);

Status run_on_gpu(const Program& program, const GpuEngine& engine, const Launch& launch);

}  // namespace instride::gemm
