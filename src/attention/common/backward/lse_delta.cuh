// Computes the rows' statistics, and brings them to the accumulators' entries.
#pragma once

#include "attention/common/backward/workspace.hpp"
#include "attention/common/schedule.hpp"
#include "device/chunk.cuh"
#include "device/copy.cuh"

namespace instride::attention {

template <class T>
INSTRIDE_DEVICE float add_dot(const device::Chunk<T>& a, const device::Chunk<T>& b, float sum) {
#pragma unroll
  for (int i = 0; i < a.kCount; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

struct StatisticsWork {
  Operand out, dout, lse, dlse, statistics;
  int columns;
  bool aligned;
  float shift_unit;

  static StatisticsWork of(const BackwardProblem& problem, const BackwardScratch& scratch) {
    const Problem& p = problem.forward;
    return {p.out,
            problem.dout,
            p.lse,
            problem.dlse,
            scratch.statistics,
            p.value_size,
            p.out.has_aligned_rows() && problem.dout.has_aligned_rows(),
            Statistics::unit_of(p)};
  }

  /// A row for each quad that is `present`.
  template <class T>
  INSTRIDE_DEVICE void warp_compute(bool present, int outer, int row, int head) const {
    float own_lse = 0, own_dlse = 0, sum = 0;
    if (present) {
      own_lse = *lse.at<float>(outer, row, head);
      if (dlse.data != nullptr) own_dlse = *dlse.at<float>(outer, row, head);
      sum = partial_dot(out.at<T>(outer, row, head), dout.at<T>(outer, row, head));
    }
    sum = device::quad_sum(sum);
    if (present && device::lane_index() % 4 == 0) {
      *statistics.at<Statistics>(outer, row, head) =
          Statistics::of(own_lse, shift_unit, sum - own_dlse);
    }
  }

  template <class T>
  INSTRIDE_DEVICE void prefetch(int outer, int row, int head) const {
    device::prefetch_to_l2(lse.at<float>(outer, row, head));
#pragma unroll 1
    for (int column = 0; column < columns; column += 64) {
      device::prefetch_to_l2(out.at<T>(outer, row, head) + column * out.column);
      device::prefetch_to_l2(dout.at<T>(outer, row, head) + column * dout.column);
    }
  }

 private:
  /// A thread's share of dout . out. Every layout sums in the same order.
  template <class T>
  INSTRIDE_DEVICE float partial_dot(const T* a, const T* b) const {
    using device::Chunk;
    float sum = 0;
    int first = device::lane_index() % 4 * 8;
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
      sum = add_dot(gather(a, out.column), gather(b, dout.column), sum);
    }
    return sum;
  }
};

/// The statistics of `Count` queries in shared memory, ordered so that a thread finds its four
/// columns of a slice side by side. Only `General` kernels have residuals.
template <int Count, bool General>
struct alignas(16) SharedStatistics {
  float shifts[Count];
  float deltas[Count];
  float residuals[General ? Count : 1];

  /// By `Threads` threads; `source(i)` gives a GlobalRow. An absent query gets zeros, which with
  /// its zero operands make it add nothing.
  template <int Threads, class Source>
  INSTRIDE_DEVICE void copy(int thread, const StatisticsRows& statistics, Source source) {
#pragma unroll
    for (int first = 0; first < Count; first += Threads) {
      const int index = first + thread;
      if (Count % Threads != 0 && index >= Count) break;
      const device::GlobalRow<const Statistics> row = source(index);
      device::copy_word_async(&shifts[device::place_by_thread(index)], &row.data->shift,
                              row.present ? 4 : 0);
      device::copy_word_async(&deltas[device::place_by_thread(index)], &row.data->delta,
                              row.present ? 4 : 0);
      if constexpr (General) {
        device::copy_word_async(&residuals[device::place_by_thread(index)],
                                statistics.residual_of(row.data),
                                row.present && statistics.has_residuals() ? 4 : 0);
      }
    }
  }

  /// Those of a tile's rows from `first_row`.
  template <int Threads>
  INSTRIDE_DEVICE void copy_rows(int thread, const StatisticsRows& statistics,
                                 const Schedule& schedule, const Tile& tile, int first_row) {
    copy<Threads>(thread, statistics, [&](int index) {
      const QueryRow row = schedule.row(tile, first_row + index);
      return device::GlobalRow<const Statistics>{
          statistics.at<Statistics>(tile.query_outer, row.query, row.head), row.used};
    });
  }

  /// Those of a transposed step.
  template <int Threads>
  INSTRIDE_DEVICE void copy_step(int thread, const StatisticsRows& statistics, int outer, int first,
                                 int head) {
    const Statistics* start = statistics.at<Statistics>(outer, 0, head) + first;
    copy<Threads>(thread, statistics, [&](int index) {
      return device::GlobalRow<const Statistics>{start + index, first + index >= 0};
    });
  }
};

/// One statistic for each of an accumulator's rows.
struct RowValues {
  float values[2];

  RowValues() = default;
  INSTRIDE_DEVICE RowValues(const float* shared, int first_row)
      : values{shared[device::place_by_thread(first_row + device::Accumulator<16>::row(0))],
               shared[device::place_by_thread(first_row + device::Accumulator<16>::row(1))]} {}

  /// Replaces each entry by `function(entry, value)`.
  template <int Columns, class Function>
  INSTRIDE_DEVICE void combine(device::Accumulator<Columns>& entries, Function function) const {
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      entries.values[i] = function(entries.values[i], values[i / 2 % 2]);
    }
  }
};

/// One statistic for each of an accumulator's columns, which stays in shared memory.
struct ColumnValues {
  const float* shared;

  ColumnValues() = default;
  INSTRIDE_DEVICE ColumnValues(const float* values, int /*first_row*/) : shared(values) {}

  template <int Columns, class Function>
  INSTRIDE_DEVICE void combine(device::Accumulator<Columns>& entries, Function function) const {
#pragma unroll
    for (int slice = 0; slice < Columns / 16; ++slice) {
      const float4 four =
          reinterpret_cast<const float4*>(shared)[4 * slice + device::lane_index() % 4];
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& entry = entries.values[8 * slice + i];
        entry = function(entry, values[i / 4 * 2 + i % 2]);
      }
    }
  }
};

/// The statistics of a warp's 16 rows from `first_row`, or, if `Transposed`, of a step's columns.
template <bool Transposed>
struct WarpStatistics {
  std::conditional_t<Transposed, ColumnValues, RowValues> shifts, deltas, residuals;

  WarpStatistics() = default;

  template <int Count, bool General>
  INSTRIDE_DEVICE WarpStatistics(const SharedStatistics<Count, General>& shared, int first_row)
      : shifts(shared.shifts, first_row), deltas(shared.deltas, first_row), residuals{} {
    if constexpr (General) residuals = {shared.residuals, first_row};
  }
};

}  // namespace instride::attention
