// The decode GEMM's parameters, and what its producers and consumers share.
#pragma once

#include "device/launch.cuh"
#include "device/pipeline.cuh"
#include "gemm/decode/epilogue.cuh"
#include "gemm/decode/layout.hpp"

namespace instride::gemm::decode {

using namespace device;

/// Scales that are floats. The members are those of `quant::Problem`.
struct ScaleSource {
  quant::Lines scales, zeros;
  DType dtype;
  bool squares;
  int zero_offset;
  Divisor blocks_in_scale;
};

/// What the first loads need comes first: each line of the parameters misses the constant cache.
struct Params {
  TileShape shape;
  int stages, steps, splits;
  int k;
  Divisor column_tiles;
  Format format;  ///< Unless the weights have no scales, and so are 16-bit.
  /// The kernel before this one writes neither the weights nor the groups' tables.
  bool weights_are_ready;
  RowTiles row_tiles;
  const int* tokens;  ///< As in `Operand`.
  Columns columns;
  Layout layout;
  ScaleSource float_scales;
  TileEpilogue epilogue;
};

/// Where a consumer thread's weights lie. It keeps little else between steps but its accumulators.
struct Offsets {
  unsigned run;   ///< Which 32 of the step's K the thread has.
  unsigned data;  ///< Of the first column, in a stage.
  /// That of each column's scales, wherever they are. In GGUF, the address of its data.
  unsigned of_column[4];
  int group, first_column;  ///< Of b.
};

struct alignas(16) Header {
  Pipeline<kMostStages> pipeline;
  std::uintptr_t data_lines[kMostColumns], scale_lines[kMostColumns], rows[kMostRows];
  EpilogueInputs<kMostColumns> inputs;
  BlockTile tile;
};
static_assert(sizeof(Header) <= kHeaderBytes && kMostRows <= kProducerThreads);

INSTRIDE_DEVICE unsigned char* first_stage() {
  return &shared_storage<unsigned char>() + kHeaderBytes;
}

/// How far a K-major line's step lies from the start of its line in the stage.
INSTRIDE_DEVICE unsigned skew_of(const Source& source, unsigned line_address, int step) {
  return (line_address + step * source.step_bytes) & source.skew_mask;
}

INSTRIDE_DEVICE unsigned low_bits(const void* address) {
  return static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address));
}

}  // namespace instride::gemm::decode
