// The kernels that run before a call with offsets, or one that makes a tensor scale.
#include "device/launch.cuh"
#include "quant/gpu/group_ends.cuh"
#include "quant/launchers.hpp"

namespace instride::quant::gpu {
namespace {

using namespace device;

constexpr int kThreads = 256;

/// One block.
__global__ void __launch_bounds__(kThreads) group_ends_kernel(const __grid_constant__ Problem p) {
  block_fill_group_ends(p.groups, p.length);
}

__global__ void clear_maxima_kernel(unsigned* maxima) { maxima[threadIdx.x] = 0; }

/// Threads follow a line when there is just one, and otherwise cross the lines, as row-major scales
/// of columns lie.
template <bool FindsEnds>
__global__ void __launch_bounds__(kThreads) clear_scales_kernel(const __grid_constant__ Problem p) {
  if (FindsEnds && blockIdx.x == 0) block_fill_group_ends(p.groups, p.length);
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t threads = std::int64_t{gridDim.x} * kThreads;
  if (p.scale_lines == 1) {
    for (std::int64_t i = thread; i < p.scale_count; i += threads) p.clear_scale(0, i);
    return;
  }
  for (std::int64_t i = blockIdx.x; i < p.scale_count; i += gridDim.x) {
    for (int line = threadIdx.x; line < p.scale_lines; line += kThreads) p.clear_scale(line, i);
  }
}

}  // namespace

Status find_group_ends(const Problem& problem, const Launch& launch) {
  return launch_kernel<group_ends_kernel>({dim3(1), kThreads}, problem, launch);
}

Status clear_scales(const Problem& problem, const Launch& launch, bool finds_ends) {
  const Grid grid{dim3(launch.device.sm_count * 4), kThreads};
  return finds_ends ? launch_kernel<clear_scales_kernel<true>>(grid, problem, launch)
                    : launch_kernel<clear_scales_kernel<false>>(grid, problem, launch);
}

Status clear_maxima(unsigned* maxima, int count, const Launch& launch) {
  return launch_kernel<clear_maxima_kernel>({dim3(1), count}, maxima, launch);
}

}  // namespace instride::quant::gpu
