// What the GPU engines' backward shares: the workspace, and the kernels around the main passes.
#pragma once

#include <limits>
#include <numbers>

#include "attention/common/row_fill.hpp"
#include "core/carver.hpp"
#include "core/launch.hpp"
#include "core/try.hpp"

namespace instride::attention {

/// What backward needs to know of a query row of one head.
struct alignas(8) Statistics {
  float shift;  ///< -lse, in base 2 if the scores are plain; -inf for a row that sees no key.
  float delta;  ///< dout . out - dlse.

  static float unit_of(const Problem& problem) {
    return problem.has_plain_scores() ? std::numbers::log2e_v<float> : 1;
  }

  static INSTRIDE_PORTABLE Statistics of(float lse, float unit, float delta) {
    const bool empty = lse == -std::numeric_limits<float>::infinity();
    return {empty ? lse : -lse * unit, empty ? 0 : delta};
  }
};

/// Where each row's `Statistics` lie, and with them its residual: what must be added to the
/// exponents, in base 2, to make up for the rounding of a large LSE (attention/large_lse.hpp).
struct StatisticsRows : Operand {
  std::int64_t residual_offset = 0;  ///< In `Statistics`. 0 if no row can have a residual.

  INSTRIDE_PORTABLE bool has_residuals() const { return residual_offset != 0; }

  INSTRIDE_PORTABLE float* residual_of(const Statistics* row) const {
    return &const_cast<Statistics*>(row)[residual_offset].shift;
  }
};

/// The float32 parts of dk or dv. For each part, KV head and run of 16 columns, the keys' runs lie
/// end to end, each as a quad of threads holds it. A warp then stores 512 contiguous bytes.
struct PartialSums {
  static constexpr int kRun = 16;

  float* data = nullptr;
  std::int64_t outer = 0;  ///< Rows from one `Sequence::outer` to the next.
  std::int64_t rows = 0;   ///< In all the sequences.
  int kv_heads = 0, runs = 0;

  INSTRIDE_PORTABLE std::int64_t run_stride() const { return rows * kRun; }
  INSTRIDE_PORTABLE std::int64_t part_stride() const { return run_stride() * runs * kv_heads; }

  /// A key's first run.
  INSTRIDE_PORTABLE float* at(int part, int outer_index, int row, int kv_head) const {
    return data + part * part_stride() + std::int64_t{kv_head} * runs * run_stride() +
           (outer_index * outer + row) * kRun;
  }

  /// Where a column lies in its run.
  static INSTRIDE_PORTABLE constexpr int place_of(int column) {
    return column % 8 / 2 * 4 + column / 8 * 2 + column % 2;
  }
};

/// The workspace: a counter for each pass, the statistics, and what the engine asks for.
struct BackwardScratch {
  static constexpr int kPassCounters = 2;

  struct Wanted {
    std::int64_t sum_count = 0;  ///< Of dq, a multiple of 4.
    int parts = 1;               ///< Of each tile of keys.
    /// The first pass computes the statistics and zeroes the sums, so they need no kernel.
    bool statistics_in_pass = false;
    std::int64_t counter_count = kPassCounters;  ///< Only such a pass may have more.
  };

  Wanted wanted;
  int* counters = nullptr;
  std::int64_t rows = 0;  ///< Of queries, in all the sequences.
  StatisticsRows statistics{};
  float* sums = nullptr;
  PartialSums partial_dk{}, partial_dv{};  ///< With several parts.
  std::size_t bytes = 0;

  static BackwardScratch carve(const Problem& problem, const Wanted& wanted, void* workspace) {
    // No update of the sums is split between cache lines.
    Carver carver(workspace, wanted.sum_count > 0 || wanted.parts > 1 ? 128 : kWorkspaceAlignment);
    BackwardScratch scratch{wanted, carver.array<int>(wanted.counter_count)};
    const std::int64_t rows = scratch.rows = problem.queries.total_rows(problem.batch);
    const std::int64_t count = rows * problem.heads;
    const std::int64_t residuals = problem.has_additive_terms() ? count : 0;
    scratch.statistics = {{carver.array<Statistics>(count + residuals),
                           problem.queries.packed() ? 1 : problem.queries.rows, 1, rows, 1},
                          residuals};
    if (wanted.sum_count > 0) scratch.sums = carver.array<float>(wanted.sum_count);
    const auto partial = [&](int columns) {
      PartialSums sums{nullptr, problem.keys.packed() ? 1 : problem.keys.rows,
                       problem.keys.total_rows(problem.batch), problem.kv_heads,
                       ceil_div(columns, PartialSums::kRun)};
      sums.data = carver.array<float>(wanted.parts * sums.part_stride());
      return sums;
    };
    if (wanted.parts > 1) {
      scratch.partial_dk = partial(problem.head_size);
      scratch.partial_dv = partial(problem.value_size);
    }
    scratch.bytes = carver.bytes();
    return scratch;
  }
};

/// Clears the counters. Unless a pass will, also clears the sums and computes the statistics.
Status begin_backward(const BackwardProblem& problem, const BackwardScratch& scratch,
                      const Launch& launch);

/// Launches nothing unless the statistics have residuals.
Status compute_residuals(const BackwardProblem& problem, const BackwardScratch& scratch,
                         const Launch& launch);

/// Adds up the parts of dk and dv, if there are any, in a fixed order.
Status add_parts(const BackwardProblem& problem, const BackwardScratch& scratch,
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
  INSTRIDE_TRY(compute_residuals(problem, scratch, launch));
  INSTRIDE_TRY(passes(problem, scratch, launch));
  INSTRIDE_TRY(add_parts(problem, scratch, launch));
  INSTRIDE_TRY(compute_dsinks(problem, scratch, launch));
  INSTRIDE_TRY(compute_dbias(problem, scratch, launch));
  return conclude(Leftovers::of_backward(problem), launch);
}

}  // namespace instride::attention
