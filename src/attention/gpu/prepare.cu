#include "attention/gpu/prepare.hpp"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

constexpr int kWarps = 8;

struct Params {
  Problem problem;
  int* counter;
};

__device__ void warp_clear_row(const Problem& problem, int outer, int row) {
  const int lane = device::lane_index();
  const bool in_chunks = problem.out.has_aligned_rows() && problem.value_size % 8 == 0;
  const int pieces = in_chunks ? problem.value_size / 8 : problem.value_size;
  for (int piece = lane; piece < problem.heads * pieces; piece += 32) {
    auto* head = problem.out.at<std::uint16_t>(outer, row, piece / pieces);
    if (in_chunks) {
      reinterpret_cast<uint4*>(head)[piece % pieces] = uint4{};
    } else {
      head[piece % pieces * problem.out.column] = 0;
    }
  }
  if (problem.lse.data == nullptr) return;
  for (int head = lane; head < problem.heads; head += 32) {
    *problem.lse.at<float>(outer, row, head) = -device::kInfinity;
  }
}

/// Gaps go across x. The warps of a column of blocks share a gap's rows.
__global__ void prepare_kernel(const __grid_constant__ Params params) {
  device::release_next_kernel();
  if (params.counter != nullptr && blockIdx.x + blockIdx.y + threadIdx.x == 0) *params.counter = 0;
  const Range gaps = Gap::possible(params.problem);
  for (int index = gaps.begin + blockIdx.x; index < gaps.end; index += gridDim.x) {
    const Gap gap = Gap::of(params.problem, index);
    const int first = gap.rows.begin + blockIdx.y * kWarps + device::warp_index();
    for (int row = first; row < gap.rows.end; row += gridDim.y * kWarps) {
      warp_clear_row(params.problem, gap.outer, row);
    }
  }
}

}  // namespace

Status prepare(const Problem& problem, int* counter, const Launch& launch) {
  const int gaps = Gap::possible(problem).size();
  const int blocks = 2 * launch.device.multiprocessors;
  const int across = clamped(gaps, 1, blocks);
  const int down = gaps == 0 ? 1 : lesser(blocks / across, ceil_div(problem.queries.rows, kWarps));
  return device::launch_kernel<prepare_kernel>({dim3(across, down), 32 * kWarps},
                                               Params{problem, counter}, launch);
}

}  // namespace instride::attention
