// From the number of a task, or of a warp of the combine, to its sequence: under each `Planner`.
#pragma once

#include "attention/decode/params.cuh"
#include "device/scan.cuh"

namespace instride::attention::decode {

struct PlacedSequence {
  int batch;  ///< Negative for none.
  Placement placement;
  int skip;        ///< As in `SharedSplits`.
  int next_batch;  ///< If not 0, the share may go on into this sequence.
};

/// Rounded, and 0 past the batch. A bad length gives no keys, and the combine then writes NaN.
INSTRIDE_DEVICE int keys_on_line(const Params& params, int batch) {
  const Problem& p = params.problem;
  const std::int64_t length = p.keys.lengths.read(min(batch, p.batch - 1));
  const int valid = 0 <= length && length <= p.keys.rows ? static_cast<int>(length) : 0;
  const Range seen =
      Mask::of(p.window, p.queries.rows, valid).seen_by_any(p.window, {0, p.queries.rows});
  return batch < p.batch ? params.shares.rounded(seen.size()) : 0;
}

INSTRIDE_DEVICE Line warp_draw_line(const Params& params) {
  int total = 0, longest = 0;
#pragma unroll 2
  for (int first = 0; first < params.problem.batch; first += 32) {
    const int keys = keys_on_line(params, first + lane_index());
    total += keys;
    longest = max(longest, keys);
  }
  return params.shares.line(__reduce_add_sync(kWholeWarp, total),
                            __reduce_max_sync(kWholeWarp, longest));
}

/// Lays 32 sequences on the line at a time, up to the first from `first_batch` that has `number`.
template <int Placement::*First>
INSTRIDE_DEVICE PlacedSequence warp_walk_line(const Params& params, int number, int first_batch) {
  constexpr bool kCombines = First == &Placement::first_warp;
  const Problem& p = params.problem;
  const Line line = warp_draw_line(params);
  const auto total_before = [](int own, int& total) {
    const auto totals = BlockScan<Sum>::warp_scan(own);
    const int before = total + totals.before;
    total += __shfl_sync(kWholeWarp, totals.through, 31);
    return before;
  };
  int offset = 0, warps = 0;
#pragma unroll 1
  for (int first = 0; first < p.batch; first += 32) {
    const int batch = first + lane_index(), keys = keys_on_line(params, batch);
    const SharedSplits own = line.place(total_before(line.extent(keys), offset), keys);
    const int count =
        Placement::after(own.splits, p.queries.rows, params.packing, params.splitter).*First;
    const int begin = kCombines ? total_before(count, warps)
                                : own.first_share * params.packing.tiles(p.queries.rows);
    const bool has = batch >= first_batch && keys > 0 && begin <= number && number < begin + count;
    const int lane = __ffs(__ballot_sync(kWholeWarp, has)) - 1;
    if (lane < 0) continue;

    const auto get = [&](int value) { return __shfl_sync(kWholeWarp, value, lane); };
    PlacedSequence found{first + lane, {{get(own.splits.count), own.splits.keys}}, get(own.skip)};
    found.placement.*First = get(begin);
    // Two neighbours have at most one share in common.
    found.placement.first_slot = (get(own.first_share) + found.batch) * p.queries.rows;
    const bool ends_here = number >= get(begin + count) - params.packing.tiles(p.queries.rows);
    if (!line.is_aligned() && ends_here) found.next_batch = found.batch + 1;
    return found;
  }
  return {-1};
}

/// In the plan kernel's table.
template <int Placement::*First>
INSTRIDE_DEVICE PlacedSequence warp_search(const Params& params, int number) {
  const Placement* placements = params.scratch.placements;
  int low = 0;
#pragma unroll 1
  for (int count = params.problem.batch; count > 1;) {
    const int stride = ceil_div(count, 32);
    const int probe = lane_index() * stride;
    const bool reached = probe < count && placements[low + probe].*First <= number;
    const int skipped = (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * stride;
    low += skipped;
    count = min(stride, count - skipped);
  }
  return {low, placements[low]};
}

/// The first sequence from `first_batch` that has `number` among what `First` counts.
template <int Placement::*First>
INSTRIDE_DEVICE PlacedSequence warp_find_sequence(const Params& params, int number,
                                                  int first_batch = 0) {
  if (params.planner == Planner::warps) return warp_walk_line<First>(params, number, first_batch);
  if (params.planner == Planner::kernel) return warp_search<First>(params, number);
  const Placement& second = params.second;
  const int batch = number / (second.*First);
  return {batch,
          {second.splits, batch * second.first_slot, batch * second.first_tile,
           batch * second.first_warp}};
}

}  // namespace instride::attention::decode
