// What split-KV decode's three kernels share: the plan, the decode kernel and the combine.
#pragma once

#include "attention/common/engines.hpp"
#include "attention/common/kv_source.cuh"
#include "attention/common/row_format.cuh"
#include "attention/decode/splits.hpp"
#include "device/launch.cuh"

namespace instride::attention::decode {

struct Params {
  Problem problem;
  Packing packing;
  Schedule schedule;  ///< Only for its `row`.
  Splitter splitter;
  RowFormat q;
  ResultFormat out;
  KvRows k, v;
  int wave_tiles;        ///< Tiles of each pack that the GPU runs at once.
  int blocks;            ///< Of the decode kernel. Each starts with the task of its own number.
  Remainder* remainder;  ///< May be null.
  Scratch scratch;
  /// These two serve where no kernel plans, as all sequences are alike.
  Counts known_counts;
  Placement second;

  INSTRIDE_DEVICE Counts read_counts() const {
    return scratch.counts != nullptr ? *scratch.counts : known_counts;
  }

  INSTRIDE_DEVICE Placement placement(int batch) const {
    if (scratch.counts != nullptr) return scratch.placements[batch];
    return {second.splits, batch * second.first_slot, batch * second.first_tile,
            batch * second.first_warp};
  }

  /// The index of the first split's result.
  INSTRIDE_DEVICE std::int64_t first_result(const Placement& placement, int query, int head) const {
    const int splits = placement.splits.count;
    return std::int64_t{placement.first_slot + query * splits} * problem.heads +
           std::int64_t{head} * splits;
  }

  /// The last sequence whose running total `First` is at most `number`.
  template <int Placement::*First>
  INSTRIDE_DEVICE int warp_find_sequence(int number) const {
    if (scratch.counts == nullptr) return number / (second.*First);
    int low = 0;
#pragma unroll 1
    for (int count = problem.batch; count > 1;) {
      const int stride = ceil_div(count, 32);
      const int probe = lane_index() * stride;
      const bool reached = probe < count && scratch.placements[low + probe].*First <= number;
      const int skipped = (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * stride;
      low += skipped;
      count = min(stride, count - skipped);
    }
    return low;
  }
};

/// Plans on the host if it can, and then nulls `scratch.counts`. Otherwise launches the plan
/// kernel.
Status plan(Params& params, const Launch& launch);

}  // namespace instride::attention::decode
