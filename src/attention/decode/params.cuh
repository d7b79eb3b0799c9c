// What the three kernels of a split forward share: one plans, one attends, and one merges.
#pragma once

#include "attention/common/kv_source.cuh"
#include "attention/common/row_format.cuh"
#include "attention/decode/decode.hpp"
#include "device/launch.cuh"

namespace instride::attention::split {

using namespace device;

/// Attending blocks on a multiprocessor: as many as can have all the registers that a thread may.
inline constexpr int kMostResident = 8;

struct Params {
  Problem problem;
  Packing packing;
  Schedule schedule;  ///< Only for its `row`.
  Cutter cutter;
  RowFormat q;
  ResultFormat out;
  CachedOperand k, v;
  int teams;    ///< Tiles of each lane that the card runs at once.
  int workers;  ///< Blocks of the attending kernel. Each starts with the task of its own number.
  Remainder* remainder;  ///< May be null.
  Counts* counts;        ///< Null if no kernel plans.
  Placement* placements;
  Weight* weights;
  float* values;
  /// These two serve where no kernel plans, as all sequences are alike.
  Counts known_counts;
  Placement second;

  INSTRIDE_DEVICE Counts read_counts() const { return counts != nullptr ? *counts : known_counts; }

  INSTRIDE_DEVICE Placement placement(int batch) const {
    if (counts != nullptr) return placements[batch];
    return {second.cut, batch * second.first_slot, batch * second.first_tile,
            batch * second.first_part};
  }

  /// Where the first piece's weight and values lie.
  INSTRIDE_DEVICE std::int64_t first_result(const Placement& placement, int query, int head) const {
    const int pieces = placement.cut.pieces;
    return std::int64_t{placement.first_slot + query * pieces} * problem.heads +
           std::int64_t{head} * pieces;
  }

  /// The last sequence whose running total `First` is at most `number`.
  template <int Placement::*First>
  INSTRIDE_DEVICE int warp_find_sequence(int number) const {
    if (counts == nullptr) return number / (second.*First);
    int low = 0;
#pragma unroll 1
    for (int count = problem.batch; count > 1;) {
      const int stride = ceil_div(count, 32);
      const int probe = lane_index() * stride;
      const bool reached = probe < count && placements[low + probe].*First <= number;
      const int skipped = (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * stride;
      low += skipped;
      count = min(stride, count - skipped);
    }
    return low;
  }
};

/// One variant of the attending kernel.
struct Attender {
  int slabs;
  int shared_bytes;
  Status (*launch)(const Grid& grid, const Params& params, const Launch& launch);
};

Attender attender_bfloat16(const Params& params);
Attender attender_float16(const Params& params);

}  // namespace instride::attention::split
