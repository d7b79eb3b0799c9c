#include "gemm/decode/small.hpp"

#include "gemm/decode/tiles.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm::small {
namespace {

/// More splits than this leave their accumulators in the workspace.
constexpr int kMaxInCluster = decode::kLargestCluster;

/// A step has 128 bytes of each line. The cost model counts K as if it had 16 bits.
Shape in_16_bits(const Gemm& gemm) {
  Shape shape = gemm.callers_shape();
  if (gemm.b_quant) shape.k = ceil_div(shape.k, 2);
  return shape;
}

/// As it starts, it stands for a GEMM that no one wave covers.
struct Estimate {
  int tile_rows = 128, tile_columns = 128, splits = 1;
  int clocks = 1 << 30;
};

/// Tries each tile shape with this many splits.
void improve(Estimate& best, Shape shape, int splits, const DeviceFacts& device) {
  // L2 delivers a line of a step in about three clocks.
  constexpr int kLine = 3, kPanel = 125, kAdding = 1200, kAddingAPanel = 1000, kAddingASplit = 150,
                kSecondKernel = 12000;
  const int steps = ceil_div(shape.k, kStepK);
  if (splits > steps) return;
  const bool in_cluster = splits <= kMaxInCluster;
  const int room =
      splits > 2 && in_cluster ? decode::room_for_clusters(device.sm_count) : device.sm_count;
  for (const int rows : {64, 128}) {
    for (const int columns : {64, 128}) {
      const std::int64_t blocks =
          std::int64_t{ceil_div(shape.rows, rows)} * ceil_div(shape.columns, columns) * splits;
      const int lines = min(rows, shape.rows) + min(columns, shape.columns);
      const int panels = rows / 64 * (columns / 64);
      const int step = max(kLine * lines, kPanel * panels);
      const int adding =
          kAddingAPanel * panels + (in_cluster ? kAdding + kAddingASplit * splits : kSecondKernel);
      const std::int64_t clocks =
          std::int64_t{ceil_div(steps, splits)} * step + 4 * columns + (splits > 1 ? adding : 0);
      if (blocks > room || clocks >= best.clocks) continue;
      best = {rows, columns, splits, static_cast<int>(clocks)};
    }
  }
}

/// For a few 16-bit rows by a weight that tiles of 128 columns do not cover in one wave: the width
/// that does. Otherwise 0.
int wide_tile(const Gemm& gemm, const DeviceFacts& device) {
  const Shape shape = gemm.callers_shape();
  const int panels = ceil_div(ceil_div(shape.columns, 64), device.sm_count);
  return shape.rows <= 64 && !gemm.b_quant && (panels == 3 || panels == 4) ? 64 * panels : 0;
}

Estimate fastest(Shape shape, const DeviceFacts& device) {
  Estimate best;
  for (int splits = 1; splits <= kMaxInCluster; splits *= 2) improve(best, shape, splits, device);
  for (const int side : {64, 128}) {
    const std::int64_t tiles =
        std::int64_t{ceil_div(shape.rows, side)} * ceil_div(shape.columns, side);
    const auto splits = static_cast<int>(device.sm_count / tiles);
    if (splits > kMaxInCluster) improve(best, shape, splits, device);
  }
  return best;
}

}  // namespace

bool serves(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  constexpr int kMaxLines = 64 * 65535;  // A grid's y and z.
  if (gemm.grouping != Grouping::none) return decline("the GEMM is grouped");
  if (gemm.a_quant || gemm.b_quant) {
    if (!sm90::suits_fp8_wgmma(gemm, device, decline)) return false;
    if (!gemm.b_quant->problem.squares) return decline(gemm.b_name, " has a scale for each column");
  }
  if (gemm.epilogue_kind != Epilogue::store || gemm.beta != 0 || gemm.bias.present()) {
    return decline("its epilogue applies alpha alone, with no beta or bias");
  }
  if (gemm.out.dtype == DType::float32) return decline("out is float32");
  if (gemm.rows == 0 || gemm.columns == 0 || gemm.k == 0) return decline("M, N or K is 0");
  return max(gemm.rows, gemm.columns) <= kMaxLines || decline("M or N is above ", kMaxLines);
}

bool wins(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  // Past this the persistent kernel's larger tiles make up for its start.
  constexpr int kMaxClocks = 50000;
  if (gemm.batch_invariant) return decline("its split-K follows M, and the call is deterministic");
  if (gemm.b_quant && gemm.rows > 128) return decline("in fp8_block it is for up to 128 rows");
  if (wide_tile(gemm, device) > 0) return true;
  // Most GEMMs that win do so with no split-K, and then cost the host one estimate less.
  Estimate unsplit;
  improve(unsplit, in_16_bits(gemm), 1, device);
  return unsplit.clocks <= kMaxClocks || fastest(in_16_bits(gemm), device).clocks <= kMaxClocks ||
         decline("the GEMM is too large for one short wave on ", device.sm_count, " SMs");
}

Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns) {
  return {gemm.b_quant ? min(columns, 128) : columns, rows, 64, 64, 64, device.sm_count,
          gemm.b_quant ? 2 * kStepK : kStepK};
}

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device) {
  if (const int columns = wide_tile(gemm, device)) return {tiling(gemm, device, 64, columns)};
  Estimate best = fastest(in_16_bits(gemm), device);
  if (gemm.swapped) {
    // The splits stay, as they decide the bits.
    best.clocks = Estimate().clocks;
    improve(best, {gemm.rows, gemm.columns, gemm.k}, best.splits, device);
  }
  const Tiling tiles = tiling(gemm, device, best.tile_rows, best.tile_columns);
  if (best.splits > kMaxInCluster) return {.tiling = tiles, .splits = best.splits};
  return {.tiling = tiles, .cluster_splits = best.splits};
}

}  // namespace instride::gemm::small
