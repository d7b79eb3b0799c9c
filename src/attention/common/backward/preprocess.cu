// Backward's preprocess kernel, and the sinks' gradient, which needs only its results.
#include "attention/common/backward/lse_delta.cuh"
#include "attention/common/backward/workspace.hpp"
#include "attention/common/warp_rows.cuh"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kSinkWarps = 32;

struct Params {
  BackwardProblem problem;
  BackwardScratch scratch;
  Preprocess preprocess{};
};

/// A quad for each row and head. A warp has eight rows of a head and the next warp the next head,
/// so a block reads long runs whichever axis is outer. Rows of no sequence get values that nothing
/// reads.
template <class T>
__global__ void __launch_bounds__(kThreads)
    preprocess_kernel(const __grid_constant__ Params params) {
  const Problem& forward = params.problem.forward;
  const BackwardScratch& scratch = params.scratch;
  const std::uint64_t thread = std::uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  release_next_kernel();
  if (thread < scratch.kPassCounters) scratch.counters[thread] = 0;
  const std::uint64_t threads = std::uint64_t{gridDim.x} * kThreads;
  for (std::uint64_t i = thread; i < scratch.wanted.dq_accum_count / 4; i += threads) {
    reinterpret_cast<float4*>(scratch.dq_accum)[i] = float4{};
  }

  const std::uint64_t eight_rows = thread / 32 / forward.heads;
  const auto head = static_cast<int>(thread / 32 - eight_rows * forward.heads);
  const std::uint64_t flat_row = 8 * eight_rows + lane_index() / 4;
  const bool inside = flat_row < scratch.rows;
  const auto outer = static_cast<int>(inside ? flat_row / forward.queries.rows : 0);
  const auto row = static_cast<int>(flat_row - std::uint64_t{1} * outer * forward.queries.rows);
  params.preprocess.warp_compute<T>(inside, outer, row, head);
}

/// A block for each head, which sums in a fixed order.
template <class T>
__global__ void __launch_bounds__(32 * kSinkWarps)
    dsinks_kernel(const __grid_constant__ Params params) {
  __shared__ float warp_sums[kSinkWarps];
  const Problem& forward = params.problem.forward;
  const int head = blockIdx.x;
  const int warp = warp_index();
  const float sink = read_value<T>(forward.sinks, 0, head);
  const int splits = max(kSinkWarps / max(forward.batch, 1), 1);
  float sum = 0;
  for (int job = warp; job < forward.batch * splits; job += kSinkWarps) {
    const Sequence sequence = forward.queries.sequence(job / splits);
#pragma unroll 4
    for (int row = job % splits * 32 + lane_index(); row < sequence.length; row += 32 * splits) {
      const float lse = *forward.lse.at<float>(sequence.outer, row, head);
      const LseDeltaRows& all = params.scratch.lse_delta;
      const LseDelta* own = all.at<LseDelta>(sequence.outer, row, head);
      const float exponent = fmaf(lse == sink ? 0.0f : sink - lse, kLog2E,
                                  all.has_residuals() ? *all.residual_of(own) : 0.0f);
      sum -= at_most(fast_exp2(exponent), 1.0f) * own->delta;
    }
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) warp_sums[warp] = sum;
  __syncthreads();
  sum = warp_sum(warp_sums[lane_index()]);
  const Operand& dsinks = params.problem.dsinks;
  if (threadIdx.x == 0) write_value<T>(dsinks, head * dsinks.stride[kHead], sum);
}

}  // namespace

Status preprocess(const BackwardProblem& problem, const BackwardScratch& scratch,
                  const Launch& launch) {
  if (scratch.wanted.inline_preprocess) {
    return fill_before({scratch.counters, scratch.wanted.counter_count}, {}, launch);
  }
  const Params params{problem, scratch, Preprocess::of(problem, scratch)};
  const std::int64_t threads = 32 * ceil_div<std::int64_t>(scratch.rows, 8) * problem.forward.heads;
  const Grid grid{dim3(max<std::int64_t>(ceil_div<std::int64_t>(threads, kThreads), 1)), kThreads};
  return with_element_type(problem.forward.dtype, [&]<class T>() {
    return launch_kernel<preprocess_kernel<T>>(grid, params, launch);
  });
}

Status compute_dsinks(const BackwardProblem& problem, const BackwardScratch& scratch,
                      const Launch& launch) {
  if (!problem.dsinks.present()) return {};
  return with_element_type(problem.forward.dtype, [&]<class T>() {
    return launch_kernel<dsinks_kernel<T>>({dim3(problem.forward.heads), 32 * kSinkWarps},
                                           Params{problem, scratch}, launch);
  });
}

}  // namespace instride::attention
