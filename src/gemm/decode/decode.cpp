#include "gemm/decode/decode.hpp"

#include <limits>
#include <tuple>

#include "gemm/decode/layout.hpp"

namespace instride::gemm::decode {
namespace {

/// Half of a tile must be 16 bytes of an N-major row.
int least_columns(const Gemm& gemm) {
  const bool packs_lines = gemm.b_quant && quant::info_of(gemm.b_quant->problem.format).packs_lines;
  return packs_lines ? 2 * kWarpColumns : kWarpColumns;
}

/// A step has whole blocks, and the consumers have a thread for each row's `probs`.
int least_warps_k(const Gemm& gemm, int columns) {
  const int block = gemm.b_quant ? quant::info_of(gemm.b_quant->problem.format).block.elements : 1;
  return max(ceil_div(block, kWarpK), ceil_div(kMostRows, columns));
}

/// In the time that an SM takes to dequantise one weight.
float estimate(const Gemm& gemm, const DeviceFacts& device, int rows, int columns, int splits) {
  constexpr float kProductPerRow = 0.025F, kCopyPerRow = 1.4F, kSecondKernel = 60000,
                  kPartialSum = 0.33F;
  const auto waves = static_cast<float>(
      ceil_div<std::int64_t>(tile_count(gemm, rows, columns) * splits, device.sm_count));
  const float per_k =
      static_cast<float>(columns) * (1 + kProductPerRow * static_cast<float>(rows)) +
      kCopyPerRow * static_cast<float>(min(rows, mean_rows(gemm)));
  const float time = waves * per_k * static_cast<float>(ceil_div(gemm.k, splits));
  if (splits == 1) return time;
  return time + kSecondKernel + kPartialSum * static_cast<float>(result_count(gemm) * splits);
}

}  // namespace

bool suits_few_rows(const Gemm& gemm, Decline decline) {
  if (gemm.a_quant) return decline(gemm.a_name, " is quantised");
  if (gemm.grouping == Grouping::k) return decline("the groups divide K");
  if (gemm.epilogue_kind == Epilogue::glu_backward) return decline("the epilogue is a backward");
  if (gemm.rows == 0 || gemm.columns == 0 || gemm.k == 0) return decline("M, N or K is 0");
  return true;
}

bool serves(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  constexpr int kMaxK = 1 << 29;  // A line's bytes are counted in an int.
  if (!suits_few_rows(gemm, decline)) return false;
  if (gemm.k % 2 != 0) return decline("K is odd");
  if (gemm.k > kMaxK) return decline("K is above ", kMaxK);
  const std::int64_t blocks =
      (std::int64_t{gemm.rows} / kFewRows + gemm.groups + 1) * ceil_div(gemm.columns, kWarpColumns);
  if (blocks > INT_MAX) return decline("it may need more than ", INT_MAX, " blocks");
  if (!gemm.b_quant) {
    return !operand_b(gemm).mn_major || decline(gemm.b_name, " is 16-bit, and N-major");
  }
  if (!gemm.b_quant->along_k) return decline("the blocks of ", gemm.b_name, " do not run along K");
  const quant::Problem& b = gemm.b_quant->problem;
  return !quant::has_float_scales(b.format) ||
         std::abs(b.scales.line) * ((b.lines - 1) / (b.squares ? quant::kTile : 1)) <= INT_MAX ||
         decline("the scales of ", gemm.b_name, " lie too far apart");
}

/// Its warps divide K whatever the rows are, so it fills the GPU with no split-K.
bool wins(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  if (!wins_on_sm80(gemm, device, decline)) return false;
  return gemm.batch_invariant || mean_rows(gemm) <= kMostRows ||
         decline("a weight meets ", mean_rows(gemm), " rows, and it is for up to ", kMostRows);
}

/// That engine's other kernel passes the dequantised weights through shared memory, which is slower
/// for any number of rows.
bool wins_on_sm80(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  return gemm.b_quant || decline(gemm.b_name, " is not quantised");
}

Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns) {
  constexpr int kMostWarpsK = 8;
  columns = max(columns, least_columns(gemm));
  // The warps along K decide the order of the sums, so a deterministic call's ignore its rows.
  TileShape shape{gemm.batch_invariant ? kMostRows : rows, columns / kWarpColumns, 0};
  const auto fits = [&](int blocks_per_sm) {
    const int share = Memory::share(device, blocks_per_sm);
    return shape.consumer_threads() * blocks_per_sm <= 32 * most_consumer_warps(shape.rows) &&
           Memory(shape, layout_of(gemm, shape).stage_bytes, 2, share).stages == 2;
  };
  // With more tiles than SMs, one block's start and end hide behind another's loop.
  const bool has_waves = tile_count(gemm, rows, columns) > device.sm_count;
  const int blocks = has_waves && !gemm.batch_invariant ? 2 : 1;
  const int least = least_warps_k(gemm, columns);
  shape.warps_k =
      clamp(most_consumer_warps(shape.rows) / blocks / shape.warps_n, least, kMostWarpsK);
  while (shape.warps_k > least && (shape.step_k() >= 2 * gemm.k || !fits(blocks))) {
    shape.warps_k /= 2;
  }
  if (columns == kMostColumns && !fits(1)) shape.warps_n /= 2;
  shape.rows = rows;
  const int blocks_per_sm = has_waves && fits(2) ? 2 : 1;
  return {shape.columns(), rows, rows, rows, rows, blocks_per_sm * device.sm_count, shape.step_k()};
}

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device) {
  const int rows = tile_rows(gemm);
  if (gemm.batch_invariant) {
    const bool is_wide = gemm.columns > 2 * kWarpColumns * device.sm_count;
    return {tiling(gemm, device, rows, is_wide ? kMostColumns : 2 * kWarpColumns)};
  }
  constexpr int kLeastSplitK = 4 * kWarpK;
  const int most_splits = gemm.grouping == Grouping::none ? ceil_div(gemm.k, kLeastSplitK) : 1;
  std::tuple best{std::numeric_limits<float>::infinity(), 0, 0};
  for (int columns = kMostColumns; columns >= least_columns(gemm); columns /= 2) {
    const auto in_one_wave = static_cast<int>(device.sm_count / tile_count(gemm, rows, columns));
    for (const int splits : {1, clamp(in_one_wave, 1, most_splits)}) {
      best = std::min(best, {estimate(gemm, device, rows, columns, splits), columns, splits});
    }
  }
  const auto [time, columns, splits] = best;
  Tiling tiles = tiling(gemm, device, rows, columns);
  if (splits > ceil_div(gemm.k, tiles.step_k)) tiles.step_k = kLeastSplitK;
  return {tiles, splits};
}

}  // namespace instride::gemm::decode
