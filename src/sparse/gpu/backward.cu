// The steps around an engine's backward kernel.
#include "sparse/gpu/backward.cuh"

#include "core/carver.hpp"
#include "device/launch.cuh"
#include "sparse/engines.hpp"
#include "sparse/from_row.hpp"
#include "sparse/gpu/access.cuh"
#include "sparse/gpu/dkv_bound.cuh"
#include "sparse/gpu/ordered_slots.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kWarps = 8;
constexpr int kSinkWarps = 32;

struct Params {
  AttentionBackward problem;
  RowStatistics* statistics;
};

INSTRIDE_PORTABLE std::size_t all_heads(const Attention& p) {
  return static_cast<std::size_t>(p.rows) * p.heads;
}

/// With no workspace only `bytes` means anything.
struct Scratch {
  Scratch(const AttentionBackward& problem, const DeviceFacts& device, void* workspace)
      : sums{problem.forward.slots.keys, problem.forward.head_size, problem.deterministic},
        ordered(problem.forward, sums, device),
        named_bytes(problem.deterministic ? ceil_div(sums.keys, 16) * 16 : 0) {
    Carver carver(workspace);
    carver.array<std::byte>(sums.bytes());
    named = carver.array<bool>(named_bytes);
    statistics = carver.array<RowStatistics>(all_heads(problem.forward));
    slots = carver.array<std::byte>(ordered.bytes());
    bytes = carver.bytes();
  }

  SumsSpace sums;
  OrderedSlots ordered;
  std::size_t named_bytes;
  bool* named;  ///< For `bound_dkv`. It follows the sums, and is cleared with them.
  RowStatistics* statistics;
  void* slots;
  std::size_t bytes;
};

/// For an engine's kernel, which reads neither `out` nor `lse`.
BackwardWork rows_of(BackwardWork work, int first, int most) {
  AttentionBackward& problem = work.problem;
  Attention& p = problem.forward;
  p.rows = lesser(most, p.rows - first);
  for (Array* array : {&p.q, &p.slots.indices, &problem.dout, &problem.dq}) {
    *array = from_row(*array, first);
  }
  p.slots.lengths = from_row(p.slots.lengths, first);
  work.statistics += std::int64_t{first} * p.heads;
  return work;
}

Status run_rows(const BackwardWork& work, const Scratch& scratch, BackwardKernel kernel,
                int wave_rows, const Launch& launch) {
  const OrderedSlots& ordered = scratch.ordered;
  if (ordered.rows() == 0) return kernel(work, launch);
  for (int first = 0; first < work.problem.forward.rows; first += ordered.rows()) {
    BackwardWork chunk = rows_of(work, first, ordered.rows());
    Attention& p = chunk.problem.forward;
    INSTRIDE_TRY(ordered.order(p, wave_rows, scratch.slots, launch));
    for (int row = 0, count = 0; row < p.rows; row += count) {
      count = ordered.next_launch(p.rows - row, wave_rows);
      INSTRIDE_TRY(kernel(rows_of(chunk, row, count), launch));
    }
  }
  return {};
}

/// A warp for each head of each row. Every layout sums in the same order.
template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    statistics_kernel(const __grid_constant__ Params params) {
  constexpr int kChunks = kValueSize / (8 * 32);
  const Attention& p = params.problem.forward;
  const std::size_t index = std::size_t{blockIdx.x} * kWarps + warp_index();
  if (index >= all_heads(p)) return;
  const auto row = static_cast<int>(index / p.heads);
  const auto head = static_cast<int>(index % p.heads);
  float lse = *p.lse.at<const float>(row, head);
  Chunk<T> out[kChunks], dout[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    out[i] = read_chunk<T>(p.out, row, head, 8 * (32 * i + lane_index()));
    dout[i] = read_chunk<T>(params.problem.dout, row, head, 8 * (32 * i + lane_index()));
  }
  if (p.sinks.present() && !isinf(lse)) {
    const float sink = read_number<T>(p.sinks, 0, head);
    lse = fmaxf(lse, sink) + log1pf(__expf(-fabsf(lse - sink)));
  }
  float delta = 0;
#pragma unroll
  for (int i = 0; i < 8 * kChunks; ++i) delta = fmaf(out[i / 8][i % 8], dout[i / 8][i % 8], delta);
  delta = warp_sum(delta);
  if (lane_index() != 0) return;
  params.statistics[index] =
      isinf(lse) ? RowStatistics{-kInfinity, 0} : RowStatistics{-lse * kLog2E, delta};
}

/// A block for each head, which sums in a fixed order.
template <class T>
__global__ void __launch_bounds__(32 * kSinkWarps)
    dsinks_kernel(const __grid_constant__ Params params) {
  __shared__ float warp_sums[kSinkWarps];
  const Attention& p = params.problem.forward;
  const int head = blockIdx.x;
  const float sink = read_number<T>(p.sinks, 0, head);
  float sum = 0;
#pragma unroll 4
  for (unsigned row = threadIdx.x; row < p.rows; row += 32 * kSinkWarps) {
    const float lse = *p.lse.at<const float>(row, head);
    const float share = isinf(lse) ? 0.0f : fast_reciprocal(1 + __expf(lse - sink));
    sum -= share * params.statistics[std::size_t{row} * p.heads + head].delta;
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_sum(warp_sums[lane_index()]);
  if (threadIdx.x == 0) write_number<T>(params.problem.dsinks, 0, head, 0, sum);
}

}  // namespace

std::size_t gpu::backward_workspace_bytes(const AttentionBackward& problem,
                                          const DeviceFacts& device) {
  return Scratch(problem, device, nullptr).bytes;
}

Status run_backward(const AttentionBackward& problem, BackwardKernel kernel, const Launch& launch,
                    int wave_rows) {
  const Attention& p = problem.forward;
  const Scratch scratch(problem, launch.device, launch.workspace);
  const SumsSpace& space = scratch.sums;
  const Params params{problem, scratch.statistics};
  const bool has_heads = all_heads(p) > 0;

  INSTRIDE_TRY(with_element_type(p.dtype, [&]<class T>() -> Status {
    if (has_heads) {
      const dim3 blocks(ceil_div<std::size_t>(all_heads(p), kWarps));
      INSTRIDE_TRY(launch_kernel<statistics_kernel<T>>({blocks, 32 * kWarps}, params, launch));
    }
    if (!problem.dsinks.present() || p.heads == 0) return {};
    return launch_kernel<dsinks_kernel<T>>({dim3(p.heads), 32 * kSinkWarps}, params, launch);
  }));
  INSTRIDE_TRY(space.clear(launch, scratch.named_bytes));
  if (has_heads) {
    const BackwardWork work{problem, scratch.statistics, space.sums(launch)};
    if (problem.deterministic) {
      INSTRIDE_TRY(bound_dkv(work, space.maxima(launch), scratch.named, launch));
    }
    INSTRIDE_TRY(run_rows(work, scratch, kernel, wave_rows, launch));
  }
  return space.round_into(problem.dkv, launch);
}

}  // namespace instride::sparse
