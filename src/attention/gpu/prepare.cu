#include "attention/gpu/gaps.cuh"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

constexpr int kWarps = 8;

__global__ void prepare_kernel(const __grid_constant__ Preparation work) {
  device::release_next_kernel();
  if (work.counters != nullptr && blockIdx.x == 0) {
    for (std::int64_t i = threadIdx.x; i < work.counter_count; i += 32 * kWarps)
      work.counters[i] = 0;
  }
#pragma unroll 1
  for (const GappedOutput& output : work.outputs) {
    warp_clear_gaps(output, work.batch, blockIdx.x * kWarps + device::warp_index(),
                    gridDim.x * kWarps);
  }
}

}  // namespace

Status prepare(const Preparation& preparation, const Launch& launch) {
  if (!preparation.has_gaps() && preparation.counters == nullptr) return {};
  const int blocks = preparation.has_gaps() ? 2 * launch.device.multiprocessors : 1;
  return device::launch_kernel<prepare_kernel>({dim3(blocks), 32 * kWarps}, preparation, launch);
}

}  // namespace instride::attention
