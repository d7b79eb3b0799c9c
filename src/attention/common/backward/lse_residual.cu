// Each row's LSE residual (see `LseDeltaRows`), for every GPU engine.
//
// A block takes 64 queries of one head. As a rule none has a large LSE, and it writes zeros.
// Otherwise it runs the softmax of all their keys again.
#include "attention/common/backward/recompute.cuh"
#include "attention/common/backward/workspace.hpp"
#include "attention/common/large_lse.hpp"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

using namespace recompute;

struct Params {
  Problem problem;
  Schedule schedule;
  LseDeltaRows lse_delta;
};

template <class T>
INSTRIDE_DEVICE OnlineSoftmax block_softmax(const WarpRows<T, true>& rows, Range queries) {
  const Problem& p = rows.problem;
  const Tile& tile = rows.tile;
  const Range seen = tile.mask.seen_by_any(p.window, queries);
  OnlineSoftmax softmax;
  for (KeyBlocks<kSide, true> blocks(seen); blocks.more(); blocks.advance()) {
    const int key = blocks.current().first_key;
    Accumulator<kSide> scores[1] = {};
    gemm(scores, shared_storage<Panels<T>>(), p.head_size, p.q,
         {tile.query_outer, tile.first_head, queries}, p.k,
         {tile.key_outer, tile.kv_head, {key, min(key + kSide, seen.end)}});
    rows.make_logits(scores[0], blocks.current(), rows.mask_of(blocks.current(), {}));
    softmax.update_max<false>(scores[0], 1.0f);
    Fragment<T, kSide> unused;
    StepSums sums;
    softmax.exponentiate<0, kSide / 16>(unused, sums, scores[0], 1.0f);
    softmax.add_sums(sums);
  }
  return softmax;
}

template <class T>
INSTRIDE_DEVICE void block_write_residuals(const Params& params, Tile tile) {
  const Problem& p = params.problem;
  const Range queries{max(tile.first_query, 0), tile.first_query + kSide};
  tile.first_query = queries.begin;
  const WarpRows<T, true> rows{p, params.schedule, tile, 16 * warp_index()};
  float lses[2];
  bool large[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = rows.own_row(half).query;
    lses[half] =
        query < queries.end ? *p.lse.at<float>(tile.query_outer, query, tile.first_head) : 0;
    large[half] = fabsf(lses[half]) >= kLargeLse && fabsf(lses[half]) < kInfinity;
  }
  float residuals[2] = {};
  if (__syncthreads_or(large[0] || large[1])) {
    const OnlineSoftmax softmax = block_softmax(rows, queries);
    const float sink = p.sinks.present() ? read_value<T>(p.sinks, 0, tile.first_head) : -kInfinity;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [top, share, sink_share] = fast_lse_merge(softmax.running_max(half), sink);
      const float total = fmaf(softmax.row_sum(half), share, sink_share);
      const float excess = top - lses[half] + __logf(total);
      if (large[half] && is_rounding_of(lses[half], excess)) residuals[half] = -excess * kLog2E;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = rows.own_row(half).query;
    if (query >= queries.end || lane_index() % 4 != 0) continue;
    const LseDeltaRows& all = params.lse_delta;
    *all.residual_of(all.at<LseDelta>(tile.query_outer, query, tile.first_head)) = residuals[half];
  }
}

/// It needs nothing from the kernel before, which is an ordinary launch.
template <class T>
__global__ void __launch_bounds__(kThreads)
    residuals_kernel(const __grid_constant__ Params params) {
  release_next_kernel();
  const Tile tile = params.schedule.tile(params.problem, blockIdx.x);
  if (tile.steps > 0) block_write_residuals<T>(params, tile);
  wait_for_previous_kernel();
}

}  // namespace

Status compute_residuals(const BackwardProblem& problem, const BackwardScratch& scratch,
                         const Launch& launch) {
  if (!scratch.lse_delta.has_residuals()) return {};
  const Problem& p = problem.forward;
  const Tiling tiling{.block_m = kSide, .block_n = kSide, .pack_heads = false};
  const Params params{p, Schedule::make(p, tiling, launch.device), scratch.lse_delta};
  if (params.schedule.tiles == 0) return {};
  return with_element_type(p.dtype, [&]<class T>() {
    return launch_kernel<residuals_kernel<T>>(
        {dim3(params.schedule.tiles), kThreads, kPortableBytes<Panels<T>>, true}, params, launch);
  });
}

}  // namespace instride::attention
