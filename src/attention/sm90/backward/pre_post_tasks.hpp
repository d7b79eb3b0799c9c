// The tasks of the fused pass's preprocess and postprocess: see pre_post.cuh.
#pragma once

#include "attention/common/schedule.hpp"
#include "attention/sm90/backward/dq_accum.hpp"

namespace instride::attention::sm90 {

/// Numbers the m-blocks of dQ's accumulator, one head after another, and lays out the counters.
struct PrePostTasks {
  static constexpr int kRun = 64;   ///< Tasks that share a counter.
  static constexpr int kWarps = 2;  ///< Of a block, that do nothing else.

  /// Without its window, so that a tile's diagonal gives its sequence's length.
  Problem problem;
  Schedule schedule;
  int* claimed = nullptr;       ///< Null if other kernels do the tasks.
  int* preprocessed = nullptr;  ///< For each run.
  int* finished = nullptr;      ///< For each sequence and KV head: its tiles of keys that are done.
  int* postprocessed = nullptr;  ///< For each of the `warps`: its first task that is left.
  int warps = 0;

  static std::int64_t counter_count(const Problem& p, const DeviceFacts& device) {
    return 1 + runs(p) + std::int64_t{p.batch} * p.kv_heads + kWarps * device.sm_count;
  }

  /// `counters` may be null.
  static PrePostTasks of(const Problem& p, const DeviceFacts& device, int* counters) {
    const Tiling tiling{
        .block_m = DqAccum::kQueries, .block_n = 64, .pack_heads = false, .pack_by_pack = true};
    PrePostTasks tasks{p, Schedule::make(p, tiling, device)};
    tasks.problem.window = {};
    if (counters == nullptr) return tasks;
    tasks.claimed = counters;
    tasks.preprocessed = counters + 1;
    tasks.finished = tasks.preprocessed + runs(p);
    tasks.postprocessed = tasks.finished + std::int64_t{p.batch} * p.kv_heads;
    tasks.warps = kWarps * device.sm_count;
    return tasks;
  }

  /// The tasks that come before a tile of keys.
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
    return ceil_div<std::int64_t>(std::int64_t{DqAccum::of(p).head_m_blocks} * p.heads, kRun);
  }
};

}  // namespace instride::attention::sm90
