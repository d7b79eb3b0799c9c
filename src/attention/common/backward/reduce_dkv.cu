// Adds up dK and dV where each tile of keys was split along the queries.
#include "attention/common/backward/workspace.hpp"
#include "attention/common/row_format.cuh"
#include "attention/common/schedule.hpp"
#include "device/chunk.cuh"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

constexpr int kRows = 32, kThreads = 8 * kRows;

struct Gradient {
  PartialGradient splits;
  Operand total;
  RowFormat format;
};

struct Params {
  Problem keys;  ///< Its queries are the call's keys.
  Schedule schedule;
  int splits;
  Gradient gradients[2];
};

template <class Stored>
INSTRIDE_DEVICE void store_run(const float (&sums)[PartialGradient::kRun], Stored* row,
                               const RowFormat& format, int first_column) {
  constexpr int kCount = Chunk<Stored>::kCount;
#pragma unroll
  for (int first = 0; first < PartialGradient::kRun; first += kCount) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = sums[PartialGradient::place_of(first + i)];
    const int column = first_column + first;
    Chunk<Stored>::round(values).store_global(row + column * format.column_stride,
                                              format.column_stride, format.aligned,
                                              format.columns - column);
  }
}

/// A block for each run of used keys of a KV head, and each gradient. Eight threads take a row.
template <class T>
__global__ void __launch_bounds__(kThreads)
    reduce_dkv_kernel(const __grid_constant__ Params params) {
  const Tile tile = params.schedule.tile(params.keys, blockIdx.x);
  const QueryRow row = params.schedule.row(tile, threadIdx.x / 8);
  wait_for_previous_kernel();
  if (tile.steps == 0 || !row.used) return;
  const auto& [splits, total, format] = params.gradients[blockIdx.y];
  for (int run = threadIdx.x % 8; run < splits.runs; run += 8) {
    constexpr int kRun = PartialGradient::kRun;
    const float* source =
        splits.at(0, tile.query_outer, row.query, row.head) + run * splits.run_stride();
    float sums[kRun] = {};
#pragma unroll 2
    for (int split = 0; split < params.splits; ++split, source += splits.split_stride()) {
#pragma unroll
      for (int first = 0; first < kRun; first += 4) {
        const auto four = Chunk<float>::load(source + first);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[first + i] += four[i];
      }
    }
    if (total.is_float32()) {
      store_run(sums, total.at<float>(tile.query_outer, row.query, row.head), format, run * kRun);
    } else {
      store_run(sums, total.at<T>(tile.query_outer, row.query, row.head), format, run * kRun);
    }
  }
}

}  // namespace

Status reduce_dkv(const BackwardProblem& problem, const BackwardScratch& scratch,
                  const Launch& launch) {
  if (scratch.wanted.splits == 1) return {};
  Problem keys = problem.forward;
  keys.queries = keys.keys;
  keys.heads = keys.kv_heads;
  const Params params{keys,
                      Schedule::make(keys, {kRows, kRows}, launch.device),
                      scratch.wanted.splits,
                      {{scratch.partial_dk, problem.dk, format_of(problem.dk, keys.head_size)},
                       {scratch.partial_dv, problem.dv, format_of(problem.dv, keys.value_size)}}};
  if (params.schedule.tiles == 0) return {};
  return with_element_type(keys.dtype, [&]<class T>() {
    return launch_kernel<reduce_dkv_kernel<T>>({dim3(params.schedule.tiles, 2), kThreads, 0, true},
                                               params, launch);
  });
}

}  // namespace instride::attention
