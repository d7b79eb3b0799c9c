// What the GPU engines' backward shares: the workspace, and the kernels around the main passes.
#pragma once

#include <limits>
#include <numbers>

#include "attention/common/row_fill.hpp"
#include "core/carver.hpp"

namespace instride::attention {

/// What backward needs to know of a query row of one head.
struct alignas(8) LseDelta {
  float neg_lse;  ///< -lse, in base 2 if the scores are plain; -inf for a row that sees no key.
  float delta;    ///< dout . out - dlse.

  static float unit_of(const Problem& problem) {
    return problem.has_plain_scores() ? std::numbers::log2e_v<float> : 1;
  }

  static INSTRIDE_PORTABLE LseDelta of(float lse, float unit, float delta) {
    const bool empty = lse == -std::numeric_limits<float>::infinity();
    return {empty ? lse : -lse * unit, empty ? 0 : delta};
  }
};

/// Where each row's `LseDelta` lies, and with them its residual: what must be added to the
/// exponents, in base 2, to make up for the rounding of a large LSE (common/large_lse.hpp).
struct LseDeltaRows : Operand {
  std::int64_t residual_offset = 0;  ///< In `LseDelta`. 0 if no row can have a residual.

  INSTRIDE_PORTABLE bool has_residuals() const { return residual_offset != 0; }

  INSTRIDE_PORTABLE float* residual_of(const LseDelta* row) const {
    return &const_cast<LseDelta*>(row)[residual_offset].neg_lse;
  }
};

/// Each split's float32 share of dK or dV. For each split, KV head and run of 16 columns, the keys'
/// runs lie end to end, each as a quad of threads holds it. A warp then stores 512 contiguous
/// bytes.
struct PartialGradient {
  static constexpr int kRun = 16;

  float* data = nullptr;
  std::int64_t outer = 0;  ///< Rows from one `Sequence::outer` to the next.
  std::int64_t rows = 0;   ///< In all the sequences.
  int kv_heads = 0, runs = 0;

  INSTRIDE_PORTABLE std::int64_t run_stride() const { return rows * kRun; }
  INSTRIDE_PORTABLE std::int64_t split_stride() const { return run_stride() * runs * kv_heads; }

  /// A key's first run.
  INSTRIDE_PORTABLE float* at(int split, int outer_index, int row, int kv_head) const {
    return data + split * split_stride() + std::int64_t{kv_head} * runs * run_stride() +
           (outer_index * outer + row) * kRun;
  }

  /// Where a column lies in its run.
  static INSTRIDE_PORTABLE constexpr int place_of(int column) {
    return column % 8 / 2 * 4 + column / 8 * 2 + column % 2;
  }
};

/// The workspace: a counter for each pass, the `LseDelta`s, and what the kernels ask for.
struct BackwardScratch {
  static constexpr int kPassCounters = 2;

  struct Wanted {
    std::int64_t dq_accum_count = 0;             ///< Floats of the fused pass, a multiple of 4.
    int splits = 1;                              ///< Of each tile of keys.
    bool inline_preprocess = false;              ///< See `BackwardKernels`.
    std::int64_t counter_count = kPassCounters;  ///< Only with that may there be more.
  };

  Wanted wanted;
  int* counters = nullptr;
  std::int64_t rows = 0;  ///< Of queries, in all the sequences.
  LseDeltaRows lse_delta{};
  float* dq_accum = nullptr;
  PartialGradient partial_dk{}, partial_dv{};  ///< With several splits.
  std::size_t bytes = 0;

  static BackwardScratch carve(const Problem& problem, const Wanted& wanted, void* workspace) {
    // No update of an accumulator straddles cache lines.
    Carver carver(workspace,
                  wanted.dq_accum_count > 0 || wanted.splits > 1 ? 128 : kWorkspaceAlignment);
    BackwardScratch scratch{wanted, carver.array<int>(wanted.counter_count)};
    const std::int64_t rows = scratch.rows = problem.queries.total_rows(problem.batch);
    const std::int64_t count = rows * problem.heads;
    const std::int64_t residuals = problem.has_additive_terms() ? count : 0;
    scratch.lse_delta = {{carver.array<LseDelta>(count + residuals),
                          DType::float32,
                          {problem.queries.varlen() ? 1 : problem.queries.rows, 1, rows, 1}},
                         residuals};
    if (wanted.dq_accum_count > 0) scratch.dq_accum = carver.array<float>(wanted.dq_accum_count);
    const auto partial = [&](int columns) {
      PartialGradient sums{nullptr, problem.keys.varlen() ? 1 : problem.keys.rows,
                           problem.keys.total_rows(problem.batch), problem.kv_heads,
                           ceil_div(columns, PartialGradient::kRun)};
      sums.data = carver.array<float>(wanted.splits * sums.split_stride());
      return sums;
    };
    if (wanted.splits > 1) {
      scratch.partial_dk = partial(problem.head_size);
      scratch.partial_dv = partial(problem.value_size);
    }
    scratch.bytes = carver.bytes();
    return scratch;
  }
};

/// Clears the counters. Unless a pass will, also clears dQ's accumulator and computes the deltas.
Status preprocess(const BackwardProblem& problem, const BackwardScratch& scratch,
                  const Launch& launch);

/// Launches nothing unless rows can have residuals.
Status compute_residuals(const BackwardProblem& problem, const BackwardScratch& scratch,
                         const Launch& launch);

/// Adds up the splits of dK and dV, if there are any, in a fixed order.
Status reduce_dkv(const BackwardProblem& problem, const BackwardScratch& scratch,
                  const Launch& launch);

/// Of 64 by 64 entries, each of which takes a block. The last row and column are regions of their
/// own.
inline std::int64_t dbias_regions(const BackwardProblem& problem) {
  const Bias& dbias = problem.dbias;
  if (!dbias.present()) return 0;
  const auto along = [](int last) { return ceil_div<std::int64_t>(last, 64) + 1; };
  return along(dbias.last_query) * along(dbias.last_key) *
         (dbias.stride[kHead] == 0 ? 1 : problem.forward.heads) *
         (dbias.stride[kBatch] == 0 ? 1 : problem.forward.batch);
}

/// Each launches nothing unless its gradient is wanted.
Status compute_dsinks(const BackwardProblem& problem, const BackwardScratch& scratch,
                      const Launch& launch);
Status compute_dbias(const BackwardProblem& problem, const BackwardScratch& scratch,
                     const Launch& launch);

/// `passes()` launches an engine's main passes, which compute dQ, dK and dV.
template <class Passes>
Status run_backward(const BackwardProblem& problem, const BackwardScratch& scratch,
                    const Launch& launch, const Passes& passes) {
  INSTRIDE_TRY(preprocess(problem, scratch, launch));
  INSTRIDE_TRY(compute_residuals(problem, scratch, launch));
  INSTRIDE_TRY(passes());
  INSTRIDE_TRY(reduce_dkv(problem, scratch, launch));
  INSTRIDE_TRY(compute_dsinks(problem, scratch, launch));
  INSTRIDE_TRY(compute_dbias(problem, scratch, launch));
  return fill_after(RowFill::of_backward(problem), launch);
}

}  // namespace instride::attention
