// What the GPU engines' backward shares: the workspace, and the kernels around the main passes.
#pragma once

#include <limits>
#include <numbers>

#include "attention/gpu/prepare.hpp"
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
  /// With several parts, in float32. Their heads count parts, and within each the KV heads.
  Operand partial_dk{}, partial_dv{};
  std::size_t bytes = 0;

  static BackwardScratch carve(const Problem& problem, const Wanted& wanted, void* workspace) {
    // No update of the sums is split between cache lines.
    Carver carver(workspace, wanted.sum_count > 0 ? 128 : kWorkspaceAlignment);
    BackwardScratch scratch{wanted, carver.array<int>(wanted.counter_count)};
    const std::int64_t rows = scratch.rows = problem.queries.total_rows(problem.batch);
    const std::int64_t count = rows * problem.heads;
    const std::int64_t residuals = problem.has_additive_terms() ? count : 0;
    scratch.statistics = {{carver.array<Statistics>(count + residuals),
                           problem.queries.packed() ? 1 : problem.queries.rows, 1, rows, 1},
                          residuals};
    if (wanted.sum_count > 0) scratch.sums = carver.array<float>(wanted.sum_count);
    const auto partial = [&](int columns) {
      const std::int64_t head = ceil_div<std::int64_t>(columns, 8) * 8;
      const std::int64_t row = head * problem.kv_heads * wanted.parts;
      return Operand{carver.array<float>(row * problem.keys.total_rows(problem.batch)),
                     problem.keys.packed() ? row : row * problem.keys.rows,
                     row,
                     head,
                     1,
                     true};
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
