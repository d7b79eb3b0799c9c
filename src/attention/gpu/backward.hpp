// What the GPU engines' backward shares: the workspace, and the kernels around the main passes.
#pragma once

#include "attention/problem.hpp"
#include "core/launch.hpp"
#include "core/try.hpp"

namespace instride::attention {

/// What backward needs to know of a query row of one head.
struct alignas(8) Statistics {
  float shift;  ///< -lse, in base 2 if the scores are plain; -inf for a row that sees no key.
  float delta;  ///< dout . out - dlse.
};

/// The workspace: a counter for each pass, the statistics, and sums of dq if the engine wants them.
struct BackwardScratch {
  static constexpr int kCounters = 4;

  int* counters = nullptr;
  Operand statistics;
  float* sums = nullptr;
  std::int64_t sum_count = 0;  ///< A multiple of 4.
  std::size_t bytes = 0;

  static BackwardScratch carve(const Problem& problem, std::int64_t sum_count, void* workspace) {
    const Side& side = problem.queries;
    const std::int64_t rows = side.total_rows(problem.batch);
    const std::size_t statistics_at = kCounters * sizeof(int);
    const std::size_t sums_at = statistics_at + ceil_div<std::size_t>(rows * problem.heads, 2) * 16;
    // The sums move up to a cache line, so that no update is split.
    constexpr std::size_t kLine = 128;
    BackwardScratch scratch;
    scratch.sum_count = sum_count;
    scratch.bytes = sums_at + (sum_count > 0 ? kLine + sum_count * sizeof(float) : 0);
    if (workspace == nullptr) return scratch;
    auto* start = static_cast<char*>(workspace);
    scratch.counters = static_cast<int*>(workspace);
    scratch.statistics = {start + statistics_at, side.packed() ? 1 : side.rows, 1, rows, 1};
    if (sum_count > 0) {
      const std::size_t excess = reinterpret_cast<std::uintptr_t>(start + sums_at) % kLine;
      scratch.sums = reinterpret_cast<float*>(start + sums_at + (kLine - excess) % kLine);
    }
    return scratch;
  }
};

/// Clears the gradients' unused rows, the counters and the sums, and computes the statistics.
Status begin_backward(const BackwardProblem& problem, const BackwardScratch& scratch,
                      const Launch& launch);

/// Each launches nothing unless its gradient is wanted.
Status compute_dsinks(const BackwardProblem& problem, const BackwardScratch& scratch,
                      const Launch& launch);
Status compute_dbias(const BackwardProblem& problem, const BackwardScratch& scratch,
                     const Launch& launch);

/// An engine's main passes for one element type, which compute dq, dk and dv.
using Passes = Status(const BackwardProblem&, const BackwardScratch&, const Launch&);

inline Status run_backward(const BackwardProblem& problem, const BackwardScratch& scratch,
                           const Launch& launch, Passes* passes) {
  INSTRIDE_TRY(begin_backward(problem, scratch, launch));
  INSTRIDE_TRY(passes(problem, scratch, launch));
  INSTRIDE_TRY(compute_dsinks(problem, scratch, launch));
  return compute_dbias(problem, scratch, launch);
}

}  // namespace instride::attention
