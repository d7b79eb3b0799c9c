// What the mma.sync forward and backward kernels share beside their gather.
#pragma once

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "sparse/attention/sm80/gather.cuh"
#include "sparse/gpu/access.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm80 {

inline constexpr int kTileHeads = 16;

/// A block has `HeadTiles` tiles of 16 heads of one row. The blocks of a row are neighbours, so
/// that they find its keys in L2.
template <int HeadTiles>
struct BlockHeads {
  int row, first;

  static INSTRIDE_PORTABLE unsigned per_row(const Attention& p) {
    return ceil_div<unsigned>(p.heads, HeadTiles * kTileHeads);
  }

  static dim3 blocks(const Attention& p) { return dim3(p.rows * per_row(p)); }

  INSTRIDE_DEVICE explicit BlockHeads(const Attention& p)
      : row(blockIdx.x / per_row(p)), first(blockIdx.x % per_row(p) * HeadTiles * kTileHeads) {}
};

/// d += a * the block of `tile` at its `slice`, for an operand B in the role `As`.
template <Role As, class Tile>
INSTRIDE_DEVICE void multiply_slice(Accumulator<16>& d, const std::uint32_t (&a)[4],
                                    const Tile& tile, int slice) {
  std::uint32_t b[4];
  warp_load_block<As>(b, tile, 0, slice);
  device::mma_16x16<typename Tile::Element>(d, 0, a, b);
}

}  // namespace instride::sparse::sm80
