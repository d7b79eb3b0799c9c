#include "gemm/decode/decode.hpp"

#include <cstdio>

#include "gemm/decode/layout.hpp"
#include "gemm/sm80/tiling.hpp"

namespace instride::gemm::decode {
namespace {

int mean_rows(const Gemm& gemm) {
  return gemm.grouping == Grouping::m ? ceil_div(gemm.rows, max(gemm.groups, 1)) : gemm.rows;
}

/// A group that overflows its tile reads its weights again, so there is room for twice the mean.
int tile_rows(const Gemm& gemm) {
  const int wanted = min(2 * min(mean_rows(gemm), kMostRows), gemm.rows);
  return static_cast<int>(std::bit_ceil<unsigned>(clamp(wanted, 8, kMostRows)));
}

/// Grouped, as many as there may be if the rows are spread evenly.
int row_tiles(const Gemm& gemm, int rows) {
  const int groups = gemm.grouping == Grouping::m ? min(gemm.groups, gemm.rows) : 1;
  return max(groups, 1) * ceil_div(mean_rows(gemm), rows);
}

/// Half of a tile must be 16 bytes of an N-major row.
int least_columns(const Gemm& gemm) {
  const bool packs_lines = gemm.b_quant && quant::info_of(gemm.b_quant->problem.format).packs_lines;
  return packs_lines ? 2 * kWarpColumns : kWarpColumns;
}

}  // namespace

bool serves(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  constexpr int kMaxK = 1 << 29;  // A line's bytes are counted in an int.
  if (gemm.a_quant) return decline(gemm.a_name, " is quantised");
  if (gemm.grouping == Grouping::k) return decline("the groups divide K");
  if (gemm.epilogue_kind == Epilogue::glu_backward) return decline("the epilogue is a backward");
  if (gemm.rows == 0 || gemm.columns == 0 || gemm.k == 0) return decline("M, N or K is 0");
  if (gemm.k % 2 != 0) return decline("K is odd");
  if (gemm.k > kMaxK) return decline("K is above ", kMaxK);
  const std::int64_t blocks =
      (std::int64_t{gemm.rows} / 8 + gemm.groups + 1) * ceil_div(gemm.columns, kWarpColumns);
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

bool wins(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  const int most = gemm.grouping == Grouping::m ? 48 : 128;
  if (const char* e = getenv("DECODE"); e && *e == 'n') return false;  // KNOB
  if (const char* e = getenv("DECODE"); e && *e) return true;          // KNOB
  if (!gemm.b_quant) return decline(gemm.b_name, " is not quantised");
  if (gemm.batch_invariant) return true;
  return mean_rows(gemm) <= most ||
         decline("a weight meets ", mean_rows(gemm), " rows, and it is for up to ", most);
}

bool wins_on_sm80(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  return (gemm.b_quant && sm80::is_read_by_elements(gemm.b_quant->problem)) ||
         wins(gemm, device, decline);
}

Tiling tiling(const Gemm& gemm, const DeviceFacts& device, int rows, int columns) {
  constexpr int kWarps = 8, kLeastWarpsK = 2, kGoodStages = 3;
  columns = max(columns, least_columns(gemm));
  // The warps along K decide the order of the sums.
  TileShape shape{gemm.batch_invariant ? kMostRows : rows, columns / kWarpColumns, 0};
  const auto fits = [&](int blocks_per_sm) {
    return Memory(shape, layout_of(gemm, shape).stage_bytes, kGoodStages,
                  Memory::share(device, blocks_per_sm))
               .stages == kGoodStages;
  };
  shape.warps_k = kWarps / shape.warps_n;
  while (shape.warps_k > kLeastWarpsK && (!fits(1) || shape.step_k() >= 2 * gemm.k)) {
    shape.warps_k /= 2;
  }
  shape.rows = rows;
  const int blocks_per_sm = rows <= kFewRows && fits(2) ? 2 : 1;
  return {columns, rows, rows, rows, rows, blocks_per_sm * device.sm_count, shape.step_k()};
}

KernelConfig configure(const Gemm& gemm, const DeviceFacts& device) {
  const int rows = tile_rows(gemm);
  // KNOB
  if (const char* e = getenv("DECODE"); e && *e) {
    if (const char* f = getenv("DECODE2"); f && *f && gemm.epilogue_kind == Epilogue::store) e = f;
    int r, wn, wk, b, s;
    sscanf(e, "%d,%d,%d,%d,%d", &r, &wn, &wk, &b, &s);
    if (r == 0) r = rows;
    const TileShape shape{r, wn, wk};
    const int steps = ceil_div(gemm.k, shape.step_k());
    if (Memory(shape, layout_of(gemm, shape).stage_bytes, 9, Memory::share(device, b)).stages >=
            2 &&
        wn * wk <= most_warps(r) && 32 * wn >= least_columns(gemm))
      return {{32 * wn, r, r, r, r, b * device.sm_count, 128 * wk}, min(s, steps)};
    throw std::runtime_error("no room");
  }
  // END KNOB
  if (gemm.batch_invariant) {
    const bool is_wide = gemm.columns > 2 * kWarpColumns * device.sm_count;
    return {tiling(gemm, device, rows, is_wide ? kMostColumns : 2 * kWarpColumns)};
  }
  KernelConfig best;
  float least = 0;
  for (int columns = kMostColumns; columns >= least_columns(gemm); columns /= 2) {
    const Tiling tiles = tiling(gemm, device, rows, columns);
    const auto blocks = std::int64_t{row_tiles(gemm, rows)} * ceil_div(gemm.columns, columns);
    const int steps = ceil_div(gemm.k, tiles.step_k);
    const int most_splits = gemm.grouping == Grouping::none ? device.sm_count / blocks : 1;
    for (const int splits : {1, clamp(most_splits, 1, steps)}) {
      const float time = ceil_div<std::int64_t>(blocks * splits, device.sm_count) *
                             (columns + min(rows, mean_rows(gemm))) * 1.0F *
                             ceil_div(steps, splits) * tiles.step_k +
                         (splits > 1 ? 150000 : 0);
      if (least > 0 && time >= least) continue;
      least = time;
      best = {tiles, splits};
    }
  }
  return best;
}

}  // namespace instride::gemm::decode
