// The parameters of `gemm_stream_k`, and what its warps share.
#pragma once

#include "device/launch.cuh"
#include "device/tma.cuh"
#include "gemm/decode/epilogue.cuh"
#include "gemm/decode/sm90/stream_k/layout.hpp"
#include "gemm/host/engines.hpp"

namespace instride::gemm::stream_k {

using namespace device;
using decode::BlockTile;

inline constexpr int kRowWarps = 3, kQueuedTiles = 4, kConsumerThreads = 32 * kConsumerWarps;

/// The weights' scales or their zero points, in any layout. Strides count bytes.
struct ScaleLines {
  const std::uint8_t* data = nullptr;
  std::int64_t group_stride = 0, line_stride = 0, k_stride = 0;
  int line_shift = 0;  ///< Of the lines that share one.
  bool packed = false;

  INSTRIDE_DEVICE const std::uint8_t* line(int group, unsigned column) const {
    const quant::ScaleMatrix matrix{packed, group * group_stride, line_stride, 0};
    return data + matrix.index(column >> line_shift, 0);
  }

  INSTRIDE_DEVICE std::int64_t along(unsigned which) const {
    const unsigned adjacent = packed ? which % quant::kPackedBlocks : 0;
    return (which - adjacent) * k_stride + adjacent;
  }
};

struct Scales {
  ScaleLines scales, zeros;
  DType dtype;
  int blocks;  ///< Of a line.
  Divisor blocks_in_scale;
  int zero_offset;
  /// From one slice to the next, if a run's scales of one byte can be loaded at once. Otherwise 0.
  int word_stride;
};

/// The rows of a. Strides count bytes.
struct Rows {
  const std::uint8_t* data;
  std::int64_t row_stride, k_stride;
  const int* tokens;  ///< As in `Operand`.
  int plain_slices;   ///< The first ones, which are whole, if the rows are `aligned`.
  bool aligned;       ///< They run along K from 16-byte boundaries.
  bool interleaved;   ///< The weights' pair i of 8 elements has elements i and i + 4.
};

/// What the first loads need comes first: each line of the parameters misses the constant cache.
struct Params {
  CUtensorMap weights;
  decode::RowTiles row_tiles;
  Divisor column_tiles;
  int dense_tiles;  ///< If there are no groups.
  Sharing sharing;
  /// Split-K in equal parts, with a block for each part of each tile. They meet `in_cluster`, or
  /// else in a later kernel.
  int splits;
  bool in_cluster;
  int slices, slice_shift;  ///< Of a step, and its logarithm.
  int slice_k, slice_bytes, k;
  int stages, stage_bytes, stage_chunks;
  int rows_bytes;  ///< The rows come first in a stage,
  int rows_pitch;  ///< and this far apart for each slice.
  Boxes boxes;
  bool is_quantized, is_read_once;
  /// The kernel before this one writes neither the weights nor the groups' tables.
  bool weights_are_ready;
  Format format;
  bool is_usual_int4;  ///< Its scales have the program's type, and its strides fit an unsigned.
  int codebook;        ///< The first entry of the format's, or -1.
  Rows a;
  Scales b;
  unsigned char* partials;
  decode::TileEpilogue epilogue;
};

/// Sets the blocks and the shared memory of `grid`.
Status prepare(const KernelCall& call, const DeviceFacts& device, Params& p, Grid& grid);

struct alignas(16) QueuedTile : BlockTile {
  int partners;  ///< As in `Segment`, or -1 if a later block writes the tile.
  int split;
  int halves[2];  ///< The first column of each.
};

struct alignas(1024) Header {
  static constexpr int kSumsPitch = kLines + 4;

  float sums[kFewRows][kSumsPitch];
  decode::EpilogueInputs<kLines> inputs;
  const std::uint8_t* rows[kRowWarps][kMostRows];
  QueuedTile tiles[kQueuedTiles];
  Pipeline<kQueuedTiles> queue;
  Pipeline<kMostStages> pipeline;
};

INSTRIDE_DEVICE unsigned char* stage_at(const Params& p, int index) {
  return &shared_storage<unsigned char>() + sizeof(Header) + index * p.stage_bytes;
}

INSTRIDE_DEVICE unsigned consumer_index() { return unhoisted(threadIdx.x) - kWarpgroupThreads; }

/// Of b and of the step, for a line of a stage.
INSTRIDE_DEVICE int column_of(const Params& p, const QueuedTile& tile, int line) {
  const int half = kLines / 2 >> p.slice_shift;
  return ((line & half) == 0 ? tile.halves[0] : tile.halves[1]) + (line & (half - 1));
}
INSTRIDE_DEVICE int slice_of(const Params& p, unsigned line) {
  return (line << p.slice_shift) / kLines;
}

/// Of a stage's rows, in a kernel for tiles of up to `MostRows`: 64 elements of each.
template <int MostRows>
inline constexpr int kPanelBytes = MostRows* kPanelRowBytes;

/// A warp's next tile. It has no rows after the last.
INSTRIDE_DEVICE QueuedTile warp_take_tile(PipelineState<kQueuedTiles>& state) {
  Header& header = shared_storage<Header>();
  header.queue.wait(state);
  QueuedTile tile = header.tiles[state.stage()];
  // The loops then count in uniform registers.
  for (int* own : {&tile.rows, &tile.steps.begin, &tile.steps.end, &tile.partners}) {
    *own = __shfl_sync(kWholeWarp, *own, 0);
  }
  header.queue.warp_release<true>(state);
  return tile;
}

}  // namespace instride::gemm::stream_k
