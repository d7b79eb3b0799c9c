// The work before and after the fused pass, where that kernel does it itself: see chores.cuh.
#pragma once

#include "attention/common/schedule.hpp"
#include "attention/sm90/backward/dq_accum.hpp"

namespace instride::attention::sm90 {

/// Numbers the blocks of the sums, one head after another, and lays out the counters.
struct ChoreList {
  static constexpr int kRun = 64;   ///< Chores that share a counter.
  static constexpr int kWarps = 2;  ///< Of a block, that do nothing else.

  /// Without its window, so that a tile's diagonal gives its sequence's length.
  Problem problem;
  Schedule schedule;
  int* claimed = nullptr;   ///< Null if other kernels do the chores.
  int* prepared = nullptr;  ///< For each run.
  int* finished = nullptr;  ///< For each sequence and KV head: its tiles of keys that are done.
  int* rounded = nullptr;   ///< For each of the `warps`: its first chore that is left.
  int warps = 0;

  static std::int64_t counter_count(const Problem& p, const DeviceFacts& device) {
    return 1 + runs(p) + std::int64_t{p.batch} * p.kv_heads + kWarps * device.sm_count;
  }

  /// `counters` may be null.
  static ChoreList of(const Problem& p, const DeviceFacts& device, int* counters) {
    const Tiling tiling{
        .rows = DqSums::kQueries, .step_keys = 64, .pack_heads = false, .lane_by_lane = true};
    ChoreList list{p, Schedule::make(p, tiling, device)};
    list.problem.window = {};
    if (counters == nullptr) return list;
    list.claimed = counters;
    list.prepared = counters + 1;
    list.finished = list.prepared + runs(p);
    list.rounded = list.finished + std::int64_t{p.batch} * p.kv_heads;
    list.warps = kWarps * device.sm_count;
    return list;
  }

  /// The chores that come before a tile of keys.
  INSTRIDE_PORTABLE Range needed_by(int batch, int kv_head) const {
    return schedule.numbers_of(problem, batch,
                               {kv_head * schedule.group, (kv_head + 1) * schedule.group});
  }

  INSTRIDE_PORTABLE int run_size(int run) const { return min(schedule.tiles - run * kRun, kRun); }

  INSTRIDE_PORTABLE int* finished_of(int batch, int kv_head) const {
    return finished + batch * problem.kv_heads + kv_head;
  }

 private:
  static std::int64_t runs(const Problem& p) {
    return ceil_div<std::int64_t>(std::int64_t{DqSums::of(p, nullptr).head_blocks} * p.heads, kRun);
  }
};

}  // namespace instride::attention::sm90
