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
  const Operand &parts = params.gradients[blockIdx.y].parts,
                &total = params.gradients[blockIdx.y].total;
  const RowFormat& format = params.gradients[blockIdx.y].format;
  for (int column = threadIdx.x % 16 * 8; column < format.columns; column += 128) {
    float sums[2][4] = {};
#pragma unroll 4
    for (int part = 0; part < params.parts; ++part) {
      const int head = part * params.keys.heads + row.head;
      const float* source = parts.at<float>(tile.query_outer, row.query, head) + column;
      const Chunk<float> chunks[2] = {Chunk<float>::load(source), Chunk<float>::load(source + 4)};
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += chunks[i / 4][i % 4];
    }
    const auto store = [&]<class Stored>(const Chunk<Stored>& chunk, int first) {
      chunk.store_global(
          total.at<Stored>(tile.query_outer, row.query, row.head) + first * total.column,
          total.column, format.aligned, format.columns - first);
    };
    const auto& [low, high] = sums;
    if (total.wide) {
      store(Chunk<float>::round(low), column);
      store(Chunk<float>::round(high), column + 4);
    } else {
      store(Chunk<T>::round({low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}),
            column);
    }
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
