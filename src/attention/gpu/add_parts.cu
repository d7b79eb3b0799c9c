// Adds up dk and dv where each tile of keys was cut into parts.
#include "attention/gpu/backward.hpp"
#include "attention/gpu/rows.cuh"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

using namespace device;

constexpr int kRows = 32, kThreads = 16 * kRows;

struct Gradient {
  Operand parts, total;
  RowFormat format;
};

struct Params {
  Problem keys;  ///< Its queries are the call's keys.
  Schedule schedule;
  int parts;
  Gradient gradients[2];
};

/// A block for each run of used keys of a KV head, and each gradient. Sixteen threads take a row.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ Params params) {
  const Tile tile = params.schedule.tile(params.keys, blockIdx.x);
  const QueryRow row = params.schedule.row(tile, threadIdx.x / 16);
  wait_for_previous_kernel();
  if (tile.steps == 0 || !row.used) return;
  const auto& [parts, total, format] = params.gradients[blockIdx.y];
  for (int column = threadIdx.x % 16 * 8; column < format.columns; column += 128) {
    float sums[8] = {};
#pragma unroll 4
    for (int part = 0; part < params.parts; ++part) {
      const int head = part * params.keys.heads + row.head;
      const auto chunk = Chunk<T>::load(parts.at<T>(tile.query_outer, row.query, head) + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += chunk[i];
    }
    Chunk<T>::round(sums).store_global(
        total.at<T>(tile.query_outer, row.query, row.head) + column * total.column, total.column,
        format.aligned, format.columns - column);
  }
}

}  // namespace

Status add_parts(const BackwardProblem& problem, const BackwardScratch& scratch,
                 const Launch& launch) {
  if (scratch.wanted.parts == 1) return {};
  Problem keys = problem.forward;
  keys.queries = keys.keys;
  keys.heads = keys.kv_heads;
  const Params params{keys,
                      Schedule::make(keys, {kRows, kRows}, launch.device),
                      scratch.wanted.parts,
                      {{scratch.partial_dk, problem.dk, format_of(problem.dk, keys.head_size)},
                       {scratch.partial_dv, problem.dv, format_of(problem.dv, keys.value_size)}}};
  if (params.schedule.tiles == 0) return {};
  return with_element_type(keys.dtype, [&]<class T>() {
    return launch_kernel<add_parts_kernel<T>>({dim3(params.schedule.tiles, 2), kThreads, 0, true},
                                              params, launch);
  });
}

}  // namespace instride::attention
