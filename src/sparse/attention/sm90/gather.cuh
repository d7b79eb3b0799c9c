// The wgmma kernels' gathered KV source. TMA cannot gather, so each warp copies eight rows of a
// tile with cp.async.
#pragma once

#include "device/copy.cuh"
#include "sparse/attention/gpu/pending_key.cuh"

namespace instride::sparse::sm90 {

using namespace device;

inline constexpr int kTileKeys = 64, kWarpRows = 8;

/// The slot of the lane's row, in the tile from `first_slot`.
INSTRIDE_DEVICE int own_slot(int first_slot, int warp) {
  return first_slot + kWarpRows * warp + lane_index() % kWarpRows;
}

/// Starts to copy the first `Columns` of the warp's rows. Lane l has the `index` of row l % 8,
/// which counts `stride` from `origin`. A negative one gives zeros.
template <int Columns, class T, int Rows, int TileColumns>
INSTRIDE_DEVICE void warp_gather(SharedTile<T, Rows, TileColumns>& tile, int warp, const T* origin,
                                 std::int64_t stride, int index) {
  const int lane = unhoisted(lane_index()) & 31;
#pragma unroll
  for (int first = 0; first < kWarpRows; first += 4) {
    const int row = first + lane / 8, own = __shfl_sync(kWholeWarp, index, row);
    const T* source = origin + static_cast<unsigned>(max(own, 0)) * stride + lane % 8 * 8;
    const std::uint32_t target =
        tile.address() + kWarpRows * warp * kPanelRowBytes + tile.offset(row, lane % 8);
#pragma unroll
    for (int panel = 0; panel < Columns / kPanelColumns; ++panel) {
      copy_async(target + panel * tile.kPanelBytes, source + panel * kPanelColumns,
                 own < 0 ? 0 : 16);
    }
  }
}

/// The `index` for a tile of heads.
INSTRIDE_DEVICE int head_to_gather(const Attention& p, int first_head, int warp) {
  const int head = first_head + kWarpRows * warp + lane_index() % kWarpRows;
  return head < p.heads ? head : -1;
}

}  // namespace instride::sparse::sm90
