#include "gemm/decode/stream_k.hpp"

#include <limits>

#include "gemm/decode/decode.hpp"
#include "gemm/decode/sm90/stream_k/layout.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm::stream_k {
namespace {

int tiles_of(const Gemm& gemm, const Tiling& tiling) {
  return static_cast<int>(
      min<std::int64_t>(decode::tile_count(gemm, tiling.max_rows, tiling.columns), INT_MAX / 2));
}

/// In steps of a wide tile with one row.
float estimate(const Gemm& gemm, const Tiling& tiling, int cluster) {
  constexpr float kTileCost = 0.7F, kRowCost = 0.008F, kClusterCost = 1.5F;
  const int rows =
      max(min(decode::mean_rows(gemm), tiling.max_rows), 8) * (kLines / tiling.columns);
  const float step = 1 + kRowCost * static_cast<float>(rows);
  const int steps = ceil_div(gemm.k, tiling.step_k), tiles = tiles_of(gemm, tiling);
  if (cluster > 1)
    return step * static_cast<float>(ceil_div(steps, cluster)) + kTileCost + kClusterCost;
  const auto waves = static_cast<float>(ceil_div(tiles, tiling.slots));
  const int saved = max(sharing_of(gemm, tiling).saved_steps(tiles), 0);
  return step * (waves * static_cast<float>(steps) - static_cast<float>(saved)) + waves * kTileCost;
}

/// The largest of which one wave holds one for each tile.
int largest_cluster(const Gemm& gemm, const Tiling& tiling) {
  if (gemm.grouping != Grouping::none) return 1;
  const int tiles = tiles_of(gemm, tiling), steps = ceil_div(gemm.k, tiling.step_k);
  const int most =
      max(min(tiling.slots / tiles, 2), decode::room_for_clusters(tiling.slots) / tiles);
  const int share = ceil_div(steps, clamp(most, 1, decode::kLargestCluster));
  return ceil_div(steps, share);
}

/// Up to where it is faster than the kernels with tiles of 256 rows. Those read some formats faster
/// than others, and do not share the tiles of their last wave.
int most_rows(const Gemm& gemm, const DeviceFacts& device) {
  if (gemm.grouping == Grouping::m) return gemm.b_quant ? kMostRows : kFewRows;
  const int slots = sm90::clusters_of(device),
            tiles = ceil_div(gemm.callers_shape().columns, kLines);
  const bool wastes_sms = 5.0 * tiles < 4.0 * slots * ceil_div(tiles, slots);
  if (!gemm.b_quant) return wastes_sms ? kMostRows / 2 : 0;
  const Format format = gemm.b_quant->problem.format;
  const bool is_slow_there = quant::is_int4(format) || quant::info_of(format).needs_codebooks;
  return is_slow_there || (wastes_sms && tiles > slots) ? 2 * kMostRows : kMostRows;
}

}  // namespace

bool serves(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  constexpr int kMaxK = 1 << 24, kMaxColumns = 1 << 28;  // Steps and bytes are counted in an int.
  if (gemm.batch_invariant) return decline("its split-K follows M, and the call is deterministic");
  if (!decode::suits_few_rows(gemm, decline)) return false;
  if (gemm.k > kMaxK || gemm.columns > kMaxColumns) {
    return decline("K is above ", kMaxK, ", or N above ", kMaxColumns);
  }
  const int run = gemm.gated_run, half = kLines / 2;
  return run == 0 || half % run == 0 || run % half == 0 || 2 * run == gemm.columns ||
         decline("a tile cannot pair gates with ups that lie ", run, " columns on");
}

bool wins(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  const Shape shape = gemm.callers_shape();
  const int rows = gemm.swapped ? shape.rows : decode::mean_rows(gemm),
            most = most_rows(gemm, device);
  if (rows > most) return decline("a weight meets ", rows, " rows, and it is for up to ", most);
  const std::int64_t slices =
      decode::tile_count(gemm, kMostRows, kLines) * ceil_div(gemm.k, slice_k_of(gemm));
  return (4 * slices >= device.sm_count && (gemm.b_quant || shape.columns > kMostRows)) ||
         decline("the weights are too few to share among ", device.sm_count, " SMs");
}

Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns) {
  return {columns, rows, rows, rows, rows, device.sm_count, kLines / columns * slice_k_of(gemm)};
}

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device) {
  const int rows = decode::tile_rows(gemm);
  KernelConfig best;
  float least = std::numeric_limits<float>::infinity();
  for (int slices = 1; slices * rows <= kMostRows; slices *= 2) {
    const Tiling tiles = tiling(gemm, device, rows, kLines / slices);
    for (const int cluster : {1, largest_cluster(gemm, tiles)}) {
      if (const float time = estimate(gemm, tiles, cluster); time < least) {
        best = {tiles, 1, cluster}, least = time;
      }
    }
  }
  return best;
}

Sharing sharing_of(const Gemm& gemm, const Tiling& tiling) {
  return Sharing::of(ceil_div(gemm.k, tiling.step_k), tiling.slots,
                     min(decode::mean_rows(gemm), tiling.max_rows));
}

std::size_t workspace_bytes(const Gemm& gemm, const KernelConfig& config) {
  const Tiling& tiling = config.tiling;
  const bool may_share = gemm.grouping == Grouping::m ||
                         (config.splits * config.cluster_splits == 1 &&
                          sharing_of(gemm, tiling).saved_steps(tiles_of(gemm, tiling)) > 0);
  return may_share ? std::size_t{1} * tiling.slots * partial_bytes(tiling.max_rows) : 0;
}

}  // namespace instride::gemm::stream_k
