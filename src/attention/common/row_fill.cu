#include "attention/common/row_fill.cuh"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

struct Params {
  Counters counters;
  RowFill fill;
};

__global__ void row_fill_kernel(const __grid_constant__ Params params) {
  begin_after_previous_kernel();
  const auto& [counters, work] = params;
  if (counters.data != nullptr && blockIdx.x == 0) {
    for (std::int64_t i = threadIdx.x; i < counters.count; i += kThreads) counters.data[i] = 0;
  }
  if (work.output_count == 0) return;
  const Problem& problem = work.problem;
  const int warp = blockIdx.x * kWarps + warp_index(), warps = gridDim.x * kWarps;
  if (!block_finds_fault(problem)) {
#pragma unroll 1
    for (int i = 0; i < work.output_count && !work.gaps_are_clear; ++i) {
      warp_clear_gaps(problem, work.outputs[i], warp, warps);
    }
    return;
  }
  const Faults faults = Faults::of(problem);
#pragma unroll 1
  for (int i = 0; i < work.output_count; ++i) {
    warp_mark_faults(problem, faults, work.outputs[i], warp, warps);
  }
  faults.for_each_reduced(problem, work.dsinks, work.dbias, blockIdx.x * kThreads + threadIdx.x,
                          32 * warps, [](const Operand& gradient, std::int64_t index) {
                            auto* halves = static_cast<std::uint16_t*>(gradient.data);
                            halves[gradient.is_float32() ? 2 * index + 1 : index] = 0xffff;
                          });
}

Status launch_fill(const Params& params, bool overlaps, const Launch& launch) {
  const int blocks = params.fill.has_gaps() ? 2 * launch.device.sm_count : 1;
  return launch_kernel<row_fill_kernel>({dim3(blocks), kThreads, 0, overlaps}, params, launch);
}

}  // namespace

Status fill_before(Counters counters, const RowFill& fill, const Launch& launch) {
  if (!fill.has_gaps() && counters.data == nullptr) return {};
  return launch_fill({counters, fill}, false, launch);
}

Status fill_after(const RowFill& fill, const Launch& launch) {
  if (!Faults::are_possible(fill.problem)) return {};
  return launch_fill({{}, fill}, true, launch);
}

}  // namespace instride::attention
