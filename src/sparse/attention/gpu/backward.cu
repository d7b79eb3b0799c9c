// What runs around an engine's backward kernel: the preprocess (delta and LSE), the fallback heads,
// dsinks, and the postprocess that rounds dkv.
#include "device/launch.cuh"
#include "sparse/attention/gpu/fallback_heads.cuh"
#include "sparse/from_row.hpp"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kSinkWarps = 32;

/// The delta of a head that is not used, and that `differentiate_fallback_head` serves instead.
constexpr float kFallback = 1;

/// The arrays are (T, H), and compact.
struct Params {
  BackwardWork work;
  LseDelta* lse_delta;
  float* sink_terms;  ///< Null without dsinks.
  Clearing clearing;
};

INSTRIDE_PORTABLE std::size_t all_heads(const Attention& p) {
  return static_cast<std::size_t>(p.rows) * p.heads;
}

/// For an engine's kernel, which reads none of `out`, `lse` and `dlse`.
BackwardWork rows_of(BackwardWork work, int first, int max_rows) {
  AttentionBackward& problem = work.problem;
  Attention& p = problem.forward;
  p.rows = min(max_rows, p.rows - first);
  for (Strided<3>* view : {&p.q, &problem.dout, &problem.dq}) *view = from_row(*view, first);
  p.slots.indices = from_row(p.slots.indices, first);
  p.slots.lengths = from_row(p.slots.lengths, first);
  work.lse_delta += std::int64_t{first} * p.heads;
  return work;
}

Status run_rows(const BackwardWork& work, const BackwardWorkspace& space, BackwardKernel kernel,
                int wave_rows, const Launch& launch) {
  if (space.sorted_rows == 0) return kernel(work, launch);
  // Some SMs are faster than others, and within a few waves they would be sweeping different parts
  // of dkv. Where that does not fit in L2, a launch takes two waves.
  const bool in_waves = wave_rows > 0 && dkv_layout(work.problem).bytes() >
                                             static_cast<std::size_t>(launch.device.l2_bytes);
  for (int first = 0; first < work.problem.forward.rows; first += space.sorted_rows) {
    BackwardWork chunk = rows_of(work, first, space.sorted_rows);
    Attention& p = chunk.problem.forward;
    INSTRIDE_TRY(sort_slots(p, wave_rows, space, launch));
    for (int row = 0, count = 0; row < p.rows; row += count) {
      count = in_waves && p.rows - row >= 3 * wave_rows ? 2 * wave_rows : p.rows - row;
      INSTRIDE_TRY(kernel(rows_of(chunk, row, count), launch));
    }
  }
  return {};
}

INSTRIDE_DEVICE LseDelta lse_delta_of(float lse, float sink, float delta, float dlse) {
  constexpr float kWidestGap = 20;
  if (isnan(lse) || isnan(sink)) return {kNotANumber, kNotANumber};
  if (isinf(lse) || (sink == kInfinity && dlse == 0)) return {-kInfinity, 0};
  // dS = P (dP - delta), where P has the sink and the LSE has not.
  const float gap = sink - lse, dlse_term = dlse == 0 ? 0 : dlse * (1 + expf(gap));
  const bool out_of_range = dlse != 0 && (gap > kWidestGap || (isinf(dlse_term) && isfinite(dlse)));
  if (fabsf(lse) >= kHugeLse || out_of_range) return {-kInfinity, kFallback};
  return {-(fmaxf(lse, sink) + log1pf(__expf(-fabsf(gap)))) * kLog2E, delta - dlse_term};
}

/// A warp for each head of each row. The grid also clears the accumulators of dkv.
template <class T>
__global__ void __launch_bounds__(kThreads)
    preprocess_kernel(const __grid_constant__ Params params) {
  const AttentionBackward& problem = params.work.problem;
  const Attention& p = problem.forward;
  const std::size_t index = std::size_t{blockIdx.x} * kWarps + warp_index();
  params.clearing.grid_clear();
  if (index >= all_heads(p)) return;
  const auto row = static_cast<int>(index / p.heads);
  const auto head = static_cast<int>(index % p.heads);
  const float given = *p.lse.at<const float>(row, head);
  const LaneColumns<T> out(p.out, kValueSize, row, head), dout(problem.dout, kValueSize, row, head);
  const float sink = sink_of<T>(p, head), dlse = dlse_of(problem, row, head);
  const float lse = p.slots.is_bad(row) ? kNotANumber : given, delta = dout.dot_of_values(out);
  if (lane_index() != 0) return;
  const LseDelta lse_delta = params.lse_delta[index] = lse_delta_of(lse, sink, delta, dlse);
  if (params.sink_terms == nullptr) return;
  params.sink_terms[index] =
      lse_delta.is_used() ? -delta * fast_reciprocal(1 + __expf(lse - sink)) : 0;
}

/// After the engine's kernel. A thread looks at each head, and its warp serves those that fall
/// back.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    fallback_heads_kernel(const __grid_constant__ Params params) {
  const Attention& p = params.work.problem.forward;
  const std::size_t first = std::size_t{blockIdx.x} * kThreads + 32 * warp_index();
  const std::size_t own = first + lane_index();
  const LseDelta lse_delta = own < all_heads(p) ? params.lse_delta[own] : LseDelta{};
  unsigned fallback =
      __ballot_sync(kWholeWarp, !lse_delta.is_used() && lse_delta.delta == kFallback);
#pragma unroll 1
  for (; fallback != 0; fallback &= fallback - 1) {
    const auto index = static_cast<int>(first) + __ffs(static_cast<int>(fallback)) - 1;
    const float term =
        differentiate_fallback_head<T>(params.work, index / p.heads, index % p.heads);
    if (params.sink_terms != nullptr && lane_index() == 0) params.sink_terms[index] = term;
  }
}

/// A block for each head, which dkv in a fixed order.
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
  if (threadIdx.x == 0) write_number<T>(sum, problem.dsinks, head);
}

}  // namespace

Status run_backward(const AttentionBackward& problem, BackwardKernel kernel, const Launch& launch,
                    int wave_rows) {
  const Attention& p = problem.forward;
  const BackwardWorkspace space(problem, launch.device, launch.workspace);
  const KeyGradPasses passes{dkv_layout(problem)};
  const std::size_t heads = all_heads(p);
  static_assert(sizeof(LseDelta) == 2 * sizeof(float));
  auto* lse_delta = static_cast<LseDelta*>(space.lse_delta);
  Params params{{problem, lse_delta, {}}, lse_delta, space.sink_terms, passes.clearing(launch)};

  INSTRIDE_TRY(with_element_type(p.dtype, [&]<class T>() -> Status {
    const auto grid_of = [](std::size_t threads) {
      return Grid{dim3(ceil_div<std::size_t>(max<std::size_t>(threads, 1), kThreads)), kThreads};
    };
    const Grid first = grid_of(max(32 * heads, params.clearing.chunks));
    INSTRIDE_TRY(launch_kernel<preprocess_kernel<T>>(first, params, launch));
    INSTRIDE_TRY(passes.accumulate(launch, [&](const KeyGrads& dkv) -> Status {
      if (heads == 0) return {};
      params.work.dkv = dkv;
      INSTRIDE_TRY(run_rows(params.work, space, kernel, wave_rows, launch));
      return launch_kernel<fallback_heads_kernel<T>>(grid_of(heads), params, launch);
    }));
    if (!problem.dsinks.present() || p.heads == 0) return {};
    return launch_kernel<dsinks_kernel<T>>({dim3(p.heads), 32 * kSinkWarps}, params, launch);
  }));
  return passes.round_into(problem.dkv, launch);
}

}  // namespace instride::sparse
