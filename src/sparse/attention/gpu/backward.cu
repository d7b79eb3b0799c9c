// The steps around an engine's backward kernel.
#include "sparse/attention/gpu/backward.cuh"

#include "core/carver.hpp"
#include "device/launch.cuh"
#include "sparse/attention/gpu/backward_workspace.hpp"
#include "sparse/attention/gpu/fallback_heads.cuh"
#include "sparse/from_row.hpp"
#include "sparse/launchers.hpp"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kSinkWarps = 32;

/// The delta of a head that is not used, and that `differentiate_lone_head` serves instead.
constexpr float kLone = 1;

/// The arrays are (T, H), and compact.
struct Params {
  BackwardWork work;
  RowStatistics* statistics;
  float* sink_terms;  ///< Null without dsinks.
  Clearing clearing;
};

INSTRIDE_PORTABLE std::size_t all_heads(const Attention& p) {
  return static_cast<std::size_t>(p.rows) * p.heads;
}

/// With no workspace only `bytes` means anything.
struct Scratch {
  Scratch(const AttentionBackward& problem, const DeviceFacts& device, void* workspace)
      : sums{problem.forward.slots.keys, problem.forward.head_size, problem.deterministic},
        ordered(problem.forward, sums, device) {
    Carver carver(workspace);
    carver.array<std::byte>(sums.bytes());
    statistics = carver.array<RowStatistics>(all_heads(problem.forward));
    if (problem.dsinks.present()) sink_terms = carver.array<float>(all_heads(problem.forward));
    slots = carver.array<std::byte>(ordered.bytes());
    bytes = carver.bytes();
  }

  SumsSpace sums;
  OrderedSlots ordered;
  RowStatistics* statistics;
  float* sink_terms = nullptr;
  void* slots;
  std::size_t bytes;
};

/// For an engine's kernel, which reads none of `out`, `lse` and `dlse`.
BackwardWork rows_of(BackwardWork work, int first, int most) {
  AttentionBackward& problem = work.problem;
  Attention& p = problem.forward;
  p.rows = min(most, p.rows - first);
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

INSTRIDE_DEVICE RowStatistics statistics_of(float lse, float sink, float delta, float dlse) {
  constexpr float kWidestGap = 20;
  if (isnan(lse) || isnan(sink)) return {kNotANumber, kNotANumber};
  if (isinf(lse) || (sink == kInfinity && dlse == 0)) return {-kInfinity, 0};
  // dS = P (dP - delta), where P has the sink and lse has not.
  const float gap = sink - lse, pull = dlse == 0 ? 0 : dlse * (1 + expf(gap));
  const bool out_of_range = dlse != 0 && (gap > kWidestGap || (isinf(pull) && isfinite(dlse)));
  if (fabsf(lse) >= kHugeLse || out_of_range) return {-kInfinity, kLone};
  return {-(fmaxf(lse, sink) + log1pf(__expf(-fabsf(gap)))) * kLog2E, delta - pull};
}

/// A warp for each head of each row. The grid also clears the sums.
template <class T>
__global__ void __launch_bounds__(kThreads)
    statistics_kernel(const __grid_constant__ Params params) {
  const AttentionBackward& problem = params.work.problem;
  const Attention& p = problem.forward;
  const std::size_t index = std::size_t{blockIdx.x} * kWarps + warp_index();
  params.clearing.grid_clear();
  if (index >= all_heads(p)) return;
  const auto row = static_cast<int>(index / p.heads);
  const auto head = static_cast<int>(index % p.heads);
  const float given = *p.lse.at<const float>(row, head);
  const LaneColumns<T> out(p.out, row, head, kValueSize), dout(problem.dout, row, head, kValueSize);
  const float sink = sink_of<T>(p, head), dlse = dlse_of(problem, row, head);
  const float lse = p.slots.is_bad(row) ? kNotANumber : given, delta = dout.dot_of_values(out);
  if (lane_index() != 0) return;
  const RowStatistics statistics = params.statistics[index] = statistics_of(lse, sink, delta, dlse);
  if (params.sink_terms == nullptr) return;
  params.sink_terms[index] =
      statistics.is_used() ? -delta * fast_reciprocal(1 + __expf(lse - sink)) : 0;
}

/// After the engine's kernel. A thread looks at each head, and its warp serves those that are lone.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    lone_heads_kernel(const __grid_constant__ Params params) {
  const Attention& p = params.work.problem.forward;
  const std::size_t first = std::size_t{blockIdx.x} * kThreads + 32 * warp_index();
  const std::size_t own = first + lane_index();
  const RowStatistics statistics = own < all_heads(p) ? params.statistics[own] : RowStatistics{};
  unsigned lone = __ballot_sync(kWholeWarp, !statistics.is_used() && statistics.delta == kLone);
#pragma unroll 1
  for (; lone != 0; lone &= lone - 1) {
    const auto index = static_cast<int>(first) + __ffs(static_cast<int>(lone)) - 1;
    const float term = differentiate_lone_head<T>(params.work, index / p.heads, index % p.heads);
    if (params.sink_terms != nullptr && lane_index() == 0) params.sink_terms[index] = term;
  }
}

/// A block for each head, which sums in a fixed order.
template <class T>
__global__ void __launch_bounds__(32 * kSinkWarps)
    dsinks_kernel(const __grid_constant__ Params params) {
  __shared__ float warp_sums[kSinkWarps];
  const AttentionBackward& problem = params.work.problem;
  const Attention& p = problem.forward;
  const int head = blockIdx.x;
  float sum = 0;
#pragma unroll 4
  for (unsigned row = threadIdx.x; row < p.rows; row += 32 * kSinkWarps) {
    sum += params.sink_terms[std::size_t{row} * p.heads + head];
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_sum(warp_sums[lane_index()]);
  if (threadIdx.x == 0) write_number<T>(problem.dsinks, 0, head, 0, sum);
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
  const std::size_t heads = all_heads(p);
  Params params{{problem, scratch.statistics, {}},
                scratch.statistics,
                scratch.sink_terms,
                space.clearing(launch)};

  INSTRIDE_TRY(with_element_type(p.dtype, [&]<class T>() -> Status {
    const auto grid_of = [](std::size_t threads) {
      return Grid{dim3(ceil_div<std::size_t>(max<std::size_t>(threads, 1), kThreads)), kThreads};
    };
    const Grid first = grid_of(max(32 * heads, params.clearing.chunks));
    INSTRIDE_TRY(launch_kernel<statistics_kernel<T>>(first, params, launch));
    INSTRIDE_TRY(space.accumulate(launch, [&](const KeySums& sums) -> Status {
      if (heads == 0) return {};
      params.work.sums = sums;
      INSTRIDE_TRY(run_rows(params.work, scratch, kernel, wave_rows, launch));
      return launch_kernel<lone_heads_kernel<T>>(grid_of(heads), params, launch);
    }));
    if (!problem.dsinks.present() || p.heads == 0) return {};
    return launch_kernel<dsinks_kernel<T>>({dim3(p.heads), 32 * kSinkWarps}, params, launch);
  }));
  return space.round_into(problem.dkv, launch);
}

}  // namespace instride::sparse
