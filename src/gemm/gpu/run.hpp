// Runs a program on a GPU. An engine brings its tiling and its product kernel; the rest is shared.
#pragma once

#include "core/launch.hpp"
#include "gemm/gpu/work.hpp"

namespace instride::gemm {

struct GpuEngine {
  Tiling tiling;
  Status (*multiply)(const Work&, const Launch&);
  bool overlaps;  ///< See `Queue`.
};

std::size_t gpu_workspace_bytes(const Program& program, const Tiling& tiling);

Status run_on_gpu(const Program& program, const GpuEngine& engine, const Launch& launch);

}  // namespace instride::gemm
