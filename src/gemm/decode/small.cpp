#include "gemm/decode/small.hpp"

namespace instride::gemm::small {
namespace {

/// More splits than this leave their accumulators in the workspace.
constexpr int kMaxInCluster = 8;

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
  // Clusters of more than two blocks cannot cover the whole GPU.
  const bool in_cluster = splits <= kMaxInCluster;
  const int room = splits > 2 && in_cluster ? device.sm_count * 3 / 4 : device.sm_count;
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

bool serves(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  constexpr int kMaxLines = 64 * 65535;  // A grid's y and z.
  if (gemm.grouping != Grouping::none) return decline("the GEMM is grouped");
  if (gemm.a_quant || gemm.b_quant) return decline("an operand is quantised");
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
  // Most GEMMs that win do so with no split-K, and then cost the host one estimate less.
  Estimate unsplit;
  improve(unsplit, gemm.callers_shape(), 1, device);
  return unsplit.clocks <= kMaxClocks ||
         fastest(gemm.callers_shape(), device).clocks <= kMaxClocks ||
         decline("the GEMM is too large for one short wave on ", device.sm_count, " SMs");
}

Tiling tiling(const Gemm& /*gemm*/, const DeviceFacts& device, int rows, int columns) {
  return {columns, rows, 64, 64, 64, device.sm_count};
}

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device) {
  Estimate best = fastest(gemm.callers_shape(), device);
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
