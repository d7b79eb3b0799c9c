// The warp of `gemm_stream_k` that finds the tiles and loads the weights.
#pragma once

#include "gemm/decode/sm90/stream_k/params.cuh"

namespace instride::gemm::stream_k {

/// Of the stages. Two cover the latency of DRAM, and more only make every other load wait longer.
inline constexpr int kMostInFlight = 2;

INSTRIDE_DEVICE void warp_load_weights(const Params& p, const QueuedTile& tile, int step,
                                       std::uint32_t target, Barrier& full) {
  const Boxes& boxes = p.boxes;
  const int lane = lane_index();
  const bool is_k_major = boxes.line_bits == 0;
  if (lane == 0) full.arrive_expecting(kLines * (is_k_major ? boxes.row_bytes : 128));
  __syncwarp();
  const int run = lane % 4, line = (is_k_major ? lane : lane / 4) * boxes.lines;
  if (line >= kLines) return;
  const int column = column_of(p, tile, line);
  const int slice = (step << p.slice_shift) + slice_of(p, line);
  const int2 at =
      is_k_major ? int2{slice * p.slice_bytes & ~15, column}
                 : int2{column / 2 * (boxes.line_bits / 4), (4 * slice + run) * boxes.run_rows()};
  stream_box(target + (is_k_major ? line * boxes.row_bytes : boxes.offset(run, line, 0)), p.weights,
             at.x, {at.y, tile.group, 0}, full, p.is_read_once);
}

/// The consumers load these at a tile's start, and would wait for DRAM.
INSTRIDE_DEVICE void warp_prefetch(const Params& p, const QueuedTile& tile) {
  constexpr int kMostPrefetched = 256;  // A tile of longer lines makes up for its start.
  const decode::Columns& columns = p.epilogue.columns;
  const Matrix& bias = p.epilogue.bias;
  const int half = columns.width / 2, lane = lane_index();
  const int first = min(lane % 2 == 0 ? tile.halves[0] : tile.halves[1], columns.count - 1);
  const int end = min(first + half, columns.count - 1);
  if (lane < 2 && p.b.word_stride != 0 && p.b.scales.line_stride <= kMostPrefetched) {
    prefetch_range_to_l2(p.b.scales.line(tile.group, first), p.b.scales.line(tile.group, end));
  }
  if (lane < 2 && bias.present() && bias.column_stride() == 1) {
    const int shift = bias.dtype == DType::float32 ? 2 : 1;
    const auto* row =
        static_cast<const char*>(bias.data) + (tile.group * bias.group_stride() << shift);
    prefetch_range_to_l2(row + (first << shift), row + (end << shift));
  }
}

/// Finds the block's tiles, tells the other warps, and loads the weights.
INSTRIDE_DEVICE void produce_weights(const Params& p) {
  Header& header = shared_storage<Header>();
  const decode::RowTiles& rows = p.row_tiles;
  if (!p.weights_are_ready) wait_for_previous_kernel();
  const int across = p.column_tiles.value(), blocks = gridDim.x;
  int tiles = p.dense_tiles, with_rest = 0;
  if (rows.ends != nullptr) {
    tiles = rows.groups > 0 ? rows.tile_ends[rows.groups - 1] * across : 0;
    with_rest = rows.tile_ends[rows.groups] * across;
  }
  const int steps = p.sharing.steps.value();
  const int block = p.splits > 1 ? blockIdx.x / p.splits : blockIdx.x,
            split = blockIdx.x - block * p.splits;
  Shares shares(tiles, p.sharing, block);
  int of_rest = tiles + blockIdx.x;
  PipelineState<kQueuedTiles> queued;
  PipelineState<kMostStages> state, landed;
  int in_flight = 0;
#pragma unroll 1
  for (bool more = true, is_first = true; more; is_first = false, queued.advance()) {
    // Find a tile.
    Segment segment = shares.next();
    if (segment.tile < 0 && of_rest < with_rest) segment = {of_rest, {0, steps}}, of_rest += blocks;
    QueuedTile tile{{}, segment.steps.end < steps ? -1 : segment.partners, split, {}};
    more = segment.tile >= 0;
    if (more) {
      if (p.splits > 1) {
        segment.steps = {split * steps / p.splits, (split + 1) * steps / p.splits};
      }
      const int row_tile = p.column_tiles.divide(segment.tile);
      static_cast<BlockTile&>(tile) =
          rows.warp_find(row_tile, segment.tile - row_tile * across, segment.steps);
      const decode::Columns& columns = p.epilogue.columns;
      tile.halves[0] = columns.at(tile.column, 0);
      tile.halves[1] = columns.at(tile.column, columns.width / 2);
    }
    header.queue.acquire(queued);
    if (lane_index() == 0) {
      header.tiles[queued.stage()] = tile;
      header.queue.commit(queued);
    }
    // Load its steps.
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step) {
      if (in_flight < kMostInFlight) {
        ++in_flight;
      } else {
        header.pipeline.wait(landed);
        landed.advance_within(p.stages);
      }
      warp_load_weights(p, tile, step, shared_address(stage_at(p, state.stage())) + p.rows_bytes,
                        header.pipeline.acquire(state));
      state.advance_within(p.stages);
      if (step == tile.steps.begin && !is_first) warp_prefetch(p, tile);
    }
  }
}

}  // namespace instride::gemm::stream_k
