// A task of split-KV decode, which is a tile of rows and a split of their keys, and what it leaves
// to the combine.
#pragma once

#include "attention/common/warp_rows.cuh"
#include "attention/decode/find.cuh"
#include "device/counter.cuh"

namespace instride::attention::decode {

/// What a block looks for. A share may hold several tasks, which have one number.
struct TaskId {
  int number = static_cast<int>(blockIdx.x);
  int first_batch = 0;

  /// After a task with this `Task::next_batch`.
  static INSTRIDE_DEVICE bool may_follow(const Params& params, int next_batch) {
    return next_batch != 0 || params.read_counts().tasks > params.blocks;
  }

  static INSTRIDE_DEVICE TaskId warp_next(const Params& params, int next_batch) {
    if (next_batch != 0) return {.first_batch = next_batch};
    return {warp_claim(&params.scratch.counts->next_task)};
  }
};

struct Task {
  Tile tile;
  int mma_tiles;  ///< 0 for no task.
  Placement placement;
  int split;
  Range keys;
  int next_batch;  ///< As in `PlacedSequence`.

  INSTRIDE_DEVICE bool is_split() const { return placement.splits.count > 1; }

  /// For a kernel whose MMAs have `MmaRows` rows.
  template <int MmaRows>
  static INSTRIDE_DEVICE Task warp_find(const Params& params, TaskId id) {
    if (id.number >= params.read_counts().tasks) return {};
    const Problem& problem = params.problem;
    const Packing& packing = params.packing;
    const int place = packing.packs.divide(id.number);
    const int pack = id.number - place * packing.packs.value();
    Task task{};
    Tile& tile = task.tile;
    const PlacedSequence sequence =
        warp_find_sequence<&Placement::first_tile>(params, place, id.first_batch);
    if (sequence.batch < 0) return task;
    tile.batch = sequence.batch;
    task.placement = sequence.placement;
    task.next_batch = sequence.next_batch;
    const Request request = Request::of(problem, tile.batch);
    const int tiles = packing.tiles(request.queries);
    const int local = place - task.placement.first_tile;
    task.split = local / tiles;
    const int begin = request.keys.begin + task.split * task.placement.splits.keys - sequence.skip;
    task.keys = {max(begin, request.keys.begin),
                 min(begin + task.placement.splits.keys, request.keys.end)};

    tile.query_outer = request.query_outer;
    tile.key_outer = request.key_outer;
    tile.mask = request.mask;
    tile.kv_head = packing.group_packs.divide(pack);
    const int pack_in_group = pack - tile.kv_head * packing.group_packs.value();
    tile.first_head = tile.kv_head * packing.group + (pack_in_group << packing.head_shift);
    tile.head_end = (tile.kv_head + 1) * packing.group;
    const int end = request.queries - ((local - task.split * tiles) << packing.query_shift);
    const Range used{max(end - (1 << packing.query_shift), 0), end};
    const int heads = min(tile.head_end - tile.first_head, 1 << packing.head_shift);
    task.mma_tiles = ceil_div(((used.size() - 1) << packing.head_shift) + heads, MmaRows);
    tile.first_query = end - max(MmaRows * task.mma_tiles >> packing.head_shift, 1);
    tile.unmasked = tile.mask.seen_by_all(problem.window, used);
    return task;
  }
};

/// Calls `write(half, index of its result)` for each used row of a thread, among the 16 from
/// `first_row`.
template <class Write>
INSTRIDE_DEVICE void for_own_results(const Params& params, const Task& task, int first_row,
                                     const Write& write) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const QueryRow row = params.schedule.row(task.tile, first_row + Accumulator<16>::row(half));
    if (!row.used) continue;
    write(half, params.first_result(task.placement, row.query, row.head) + task.split);
  }
}

/// Not the LSE: beside a huge score it loses the row sum. `scale` is the softmax's.
INSTRIDE_DEVICE void warp_write_max_sums(const Params& params, const Task& task, int first_row,
                                         const OnlineSoftmax& softmax, float scale) {
  const float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
  for_own_results(params, task, first_row, [&](int half, std::int64_t index) INSTRIDE_INLINED {
    if (lane_index() % 4 != 0) return;
    params.scratch.max_sums[index] = {softmax.running_max(half) * scale, sums[half]};
  });
}

/// `out` holds the columns from `first_column`.
template <int Size>
INSTRIDE_DEVICE void warp_write_partial_out(const Params& params, const Task& task, int first_row,
                                            const Accumulator<Size>& out, int first_column = 0) {
  const int columns = params.splitter.columns();
  for_own_results(params, task, first_row, [&](int half, std::int64_t index) INSTRIDE_INLINED {
    float* values = params.scratch.partial_out + index * columns + first_column;
#pragma unroll
    for (int entry = 0; entry < out.kPerRow; entry += 2) {
      if (first_column + out.column(entry) < columns) {
        reinterpret_cast<float2&>(values[out.column(entry)]) = {out.at(half, entry),
                                                                out.at(half, entry + 1)};
      }
    }
  });
}

}  // namespace instride::attention::decode
