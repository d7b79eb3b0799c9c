// Computes each query row's delta, and brings it and the row's LSE to the accumulators' entries.
#pragma once

#include "attention/common/backward/workspace.hpp"
#include "attention/common/row_format.cuh"
#include "attention/common/schedule.hpp"
#include "device/chunk.cuh"
#include "device/copy.cuh"

namespace instride::attention {

template <class T>
INSTRIDE_DEVICE float add_dot(const Chunk<T>& a, const Chunk<T>& b, float sum) {
#pragma unroll
  for (int i = 0; i < a.kCount; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

/// Backward's preprocess, which writes the `LseDelta`s.
struct Preprocess {
  Operand out, dout, lse, dlse, lse_delta;
  int columns;
  bool aligned;
  float lse_unit;

  static Preprocess of(const BackwardProblem& problem, const BackwardScratch& scratch) {
    const Problem& p = problem.forward;
    return {p.out,
            problem.dout,
            p.lse,
            problem.dlse,
            scratch.lse_delta,
            p.value_size,
            p.out.has_aligned_rows(2) && problem.dout.has_aligned_rows(2),
            LseDelta::unit_of(p)};
  }

  /// A row for each quad that is `present`.
  template <class T>
  INSTRIDE_DEVICE void warp_compute(bool present, int outer, int row, int head) const {
    float own_lse = 0, own_dlse = 0, sum = 0;
    if (present) {
      own_lse = *lse.at<float>(outer, row, head);
      if (dlse.present()) own_dlse = *dlse.at<float>(outer, row, head);
      sum = partial_dot(out.at<T>(outer, row, head), dout.at<T>(outer, row, head));
    }
    sum = quad_sum(sum);
    if (present && lane_index() % 4 == 0) {
      *lse_delta.at<LseDelta>(outer, row, head) = LseDelta::of(own_lse, lse_unit, sum - own_dlse);
    }
  }

  template <class T>
  INSTRIDE_DEVICE void prefetch(int outer, int row, int head) const {
    prefetch_to_l2(lse.at<float>(outer, row, head));
#pragma unroll 1
    for (int column = 0; column < columns; column += 64) {
      prefetch_to_l2(out.at<T>(outer, row, head) + column * out.stride[kColumn]);
      prefetch_to_l2(dout.at<T>(outer, row, head) + column * dout.stride[kColumn]);
    }
  }

 private:
  /// A thread's share of dout . out. Every layout sums in the same order.
  template <class T>
  INSTRIDE_DEVICE float partial_dot(const T* a, const T* b) const {
    float sum = 0;
    int first = lane_index() % 4 * 8;
    if (aligned) {
#pragma unroll 2
      for (; first + 8 <= columns; first += 32) {
        sum = add_dot(Chunk<T>::load(a + first), Chunk<T>::load(b + first), sum);
      }
    }
    const auto gather = [&](const T* line, std::int64_t stride) {
      return Chunk<T>::gather(columns - first, [&](int i) { return line + (first + i) * stride; });
    };
#pragma unroll 1
    for (; first < columns; first += 32) {
      sum = add_dot(gather(a, out.stride[kColumn]), gather(b, dout.stride[kColumn]), sum);
    }
    return sum;
  }
};

/// The `LseDelta`s of `Count` queries in shared memory, ordered so that a thread finds its four
/// columns of a slice side by side. Only `General` kernels have residuals.
template <int Count, bool General>
struct alignas(16) SharedLseDelta {
  float neg_lses[Count];
  float deltas[Count];
  float residuals[General ? Count : 1];

  /// By `Threads` threads; `source(i)` gives a GlobalRow. An absent query gets zeros, which with
  /// its zero operands make it add nothing.
  template <int Threads, class Source>
  INSTRIDE_DEVICE void copy(int thread, const LseDeltaRows& lse_delta, Source source) {
#pragma unroll
    for (int first = 0; first < Count; first += Threads) {
      const int index = first + thread;
      if (Count % Threads != 0 && index >= Count) break;
      const GlobalRow<const LseDelta> row = source(index);
      copy_word_async(&neg_lses[place_by_thread(index)], &row.data->neg_lse, row.present ? 4 : 0);
      copy_word_async(&deltas[place_by_thread(index)], &row.data->delta, row.present ? 4 : 0);
      if constexpr (General) {
        copy_word_async(&residuals[place_by_thread(index)], lse_delta.residual_of(row.data),
                        row.present && lse_delta.has_residuals() ? 4 : 0);
      }
    }
  }

  /// Those of a tile's rows from `first_row`.
  template <int Threads>
  INSTRIDE_DEVICE void copy_rows(int thread, const LseDeltaRows& lse_delta,
                                 const Schedule& schedule, const Tile& tile, int first_row) {
    copy<Threads>(thread, lse_delta, [&](int index) {
      const QueryRow row = schedule.row(tile, first_row + index);
      return GlobalRow<const LseDelta>{
          lse_delta.at<LseDelta>(tile.query_outer, row.query, row.head), row.used};
    });
  }

  /// Those of a transposed step.
  template <int Threads>
  INSTRIDE_DEVICE void copy_step(int thread, const LseDeltaRows& lse_delta, int outer, int first,
                                 int head) {
    const LseDelta* start = lse_delta.at<LseDelta>(outer, 0, head) + first;
    copy<Threads>(thread, lse_delta, [&](int index) {
      return GlobalRow<const LseDelta>{start + index, first + index >= 0};
    });
  }
};

/// One value for each of an accumulator's rows.
struct RowValues {
  float values[2];

  RowValues() = default;
  INSTRIDE_DEVICE RowValues(const float* shared, int first_row)
      : values{shared[place_by_thread(first_row + Accumulator<16>::row(0))],
               shared[place_by_thread(first_row + Accumulator<16>::row(1))]} {}

  /// Replaces each entry by `function(entry, value)`.
  template <int Columns, class Function>
  INSTRIDE_DEVICE void combine(Accumulator<Columns>& entries, Function function) const {
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      entries.values[i] = function(entries.values[i], values[i / 2 % 2]);
    }
  }
};

/// One value for each of an accumulator's columns, which stays in shared memory.
struct ColumnValues {
  const float* shared;

  ColumnValues() = default;
  INSTRIDE_DEVICE ColumnValues(const float* values, int /*first_row*/) : shared(values) {}

  template <int Columns, class Function>
  INSTRIDE_DEVICE void combine(Accumulator<Columns>& entries, Function function) const {
#pragma unroll
    for (int slice = 0; slice < Columns / 16; ++slice) {
      const float4 four = reinterpret_cast<const float4*>(shared)[4 * slice + lane_index() % 4];
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& entry = entries.values[8 * slice + i];
        entry = function(entry, values[i / 4 * 2 + i % 2]);
      }
    }
  }
};

/// LSE and delta of a warp's 16 rows from `first_row`, or, if `Transposed`, of a step's columns.
template <bool Transposed>
struct WarpLseDelta {
  std::conditional_t<Transposed, ColumnValues, RowValues> neg_lses, deltas, residuals;

  WarpLseDelta() = default;

  template <int Count, bool General>
  INSTRIDE_DEVICE WarpLseDelta(const SharedLseDelta<Count, General>& shared, int first_row)
      : neg_lses(shared.neg_lses, first_row), deltas(shared.deltas, first_row), residuals{} {
    if constexpr (General) residuals = {shared.residuals, first_row};
  }
};

}  // namespace instride::attention
