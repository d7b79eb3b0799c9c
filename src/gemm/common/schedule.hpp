// The tile scheduler's arithmetic: cuts a GEMM into numbered tiles, for both GPU engines.
//
// A group's rows are shared out evenly among its row tiles, in whole units, so no tile is a thin
// remainder. How many row tiles to make is chosen by a cost model: on the host where the sizes are
// known there, and otherwise on the device, into a table.
#pragma once

#include "gemm/common/program.hpp"

namespace instride::gemm {

/// The K of one step of a main loop.
inline constexpr int kStepK = 64;

/// What a kernel takes as one tile, and in how many `slots` it works on tiles at once.
struct Tiling {
  int columns = 0;
  int max_rows = 0;
  /// A tile costs as if its rows were rounded up to a multiple of one of these: as a rule, when a's
  /// rows are gathered, and when a is M-major.
  int unit = 0, gathered_unit = 0, m_major_unit = 0;
  int slots = 0;
  int step_k = kStepK;
  bool copies = false;  ///< The kernel's epilogue can write quantised copies.
  float slowness = 1;   ///< How many times `cost` a step takes.

  /// In rows of one step: `row_tiles` tiles with `rows` between them, `times` over.
  INSTRIDE_PORTABLE float cost(int rows, int row_tiles, int tallest, int times) const {
    const int waves = ceil_div(row_tiles * times, slots);
    const float mean = static_cast<float>(rows) / static_cast<float>(max(row_tiles, 1));
    return static_cast<float>(waves - 1) * step_cost(mean) + step_cost(static_cast<float>(tallest));
  }

 private:
  /// A short tile waits for L2, which delivers about 40 bytes a clock to an SM.
  static INSTRIDE_PORTABLE float step_cost(float rows) {
    constexpr float kLoadOfB = 102, kLoadOfARow = 0.4F, kOverhead = 16;
    return max(rows, kLoadOfB + kLoadOfARow * rows) + kOverhead;
  }
};

struct alignas(16) Tile {
  int rows = 0;  ///< 0 when there is no such tile.
  int first_row = 0;
  int column = 0;   ///< Counts tiles.
  int group = 0;    ///< Or the split of K. Matrices that have no groups ignore it.
  int tallest = 0;  ///< No tile of the GEMM that has steps has more rows.
  /// The steps start at `first_k`, counted from `k_origin`. What lies before the origin, or past
  /// the GEMM's K, is loaded as zeros. A tile of the rest or of a faulty group has no steps.
  int steps = 0, first_k = 0, k_origin = 0;

  /// Of a tile with no steps: whether it is filled with NaN instead of 0.
  INSTRIDE_PORTABLE bool is_faulty() const { return first_k < 0; }
};

/// The first index below `count` whose entry exceeds `value`, else `count`. The entries rise.
INSTRIDE_PORTABLE int first_above(const int* entries, int count, int value) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (entries[middle] > value) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

struct Schedule {
  Grouping grouping = Grouping::none;
  int rows = 0, k = 0, groups = 0;
  int column_tiles = 0;
  int unit = 0;
  int step_k = kStepK;
  int row_tiles = 0;             ///< Grouped along M: a bound on those of all groups together.
  int splits = 1;                ///< Split-K, with no groups. Each split has its own out.
  const int* ends = nullptr;     ///< Of the groups.
  const bool* faulty = nullptr;  ///< For each group, and then for the rest.
  /// Grouped along M: the row tiles up to each group's end and the rest's, then `Tile::tallest`.
  const int* tile_ends = nullptr;

  /// The numbers below this may stand for a tile. Those that do come first.
  INSTRIDE_PORTABLE int bound() const {
    return row_tiles * column_tiles * (grouping == Grouping::k ? groups : splits);
  }

  INSTRIDE_PORTABLE Tile tile(int number) const {
    if (number >= bound()) return {};
    if (grouping == Grouping::m) return tile_of_rows(number);
    const int outer = number / (row_tiles * column_tiles);
    Tile tile = place(number % (row_tiles * column_tiles), {0, rows}, row_tiles);
    tile.group = outer;
    tile.tallest = tallest({0, rows}, row_tiles, unit);
    if (grouping == Grouping::k) {
      const Range own = group(outer);
      tile.k_origin = own.begin;
      set_steps(tile, own.size());
      // Flush with the group's end, so that only the first step is partial.
      tile.first_k = own.size() - tile.steps * step_k;
      if (own.size() == 0 && faulty[outer]) set_faulty(tile);
    } else {
      set_steps(tile, k);
      const Range steps = share(tile.steps, splits, outer);
      tile.first_k += steps.begin * step_k;
      tile.steps = steps.size();
    }
    return tile;
  }

  static INSTRIDE_PORTABLE int tallest(Range span, int tiles, int unit) {
    return ceil_div(ceil_div(span.size(), unit), tiles) * unit;
  }

  /// Index `groups` is the rest.
  INSTRIDE_PORTABLE Range group(int index) const {
    return {index == 0 ? 0 : ends[index - 1], index == groups ? rows : ends[index]};
  }

 private:
  /// Share `index` of `count` things in `shares` nearly equal shares.
  static INSTRIDE_PORTABLE Range share(int count, int shares, int index) {
    const int least = count / shares, larger = count % shares;
    const int begin = index * least + min(index, larger);
    return {begin, begin + least + (index < larger ? 1 : 0)};
  }

  /// With K = 0 there is still one step, of zeros.
  INSTRIDE_PORTABLE void set_steps(Tile& tile, int length) const {
    tile.steps = max((length + step_k - 1) >> floor_log2(step_k), 1);
    tile.first_k = length == 0 ? -step_k : 0;
  }

  INSTRIDE_PORTABLE void set_faulty(Tile& tile) const {
    tile.steps = 0;
    tile.first_k = -step_k;
  }

  INSTRIDE_PORTABLE Tile tile_of_rows(int number) const {
    const int table_tallest = tile_ends[groups + 1];
    const int index = first_above(tile_ends, groups + 1, number / column_tiles);
    if (index > groups) return {};
    const int first = index == 0 ? 0 : tile_ends[index - 1];
    Tile tile = place(number - first * column_tiles, group(index), tile_ends[index] - first);
    tile.tallest = table_tallest;
    if (index == groups) {
      if (faulty[groups]) set_faulty(tile);
      return tile;
    }
    tile.group = index;
    set_steps(tile, k);
    return tile;
  }

  /// Walks to and fro along bands of about eight row tiles, so that the tiles in flight share their
  /// operands in L2 (the swizzle of the grid).
  INSTRIDE_PORTABLE Tile place(int number, Range span, int tiles_down) const {
    const int band_height = ceil_div(tiles_down, max((tiles_down + 4) / 8, 1));
    const int band = number / (band_height * column_tiles);
    const int in_band = number % (band_height * column_tiles);
    const int height = min(band_height, tiles_down - band * band_height);
    const Range units =
        share(ceil_div(span.size(), unit), tiles_down, band * band_height + in_band % height);
    Tile tile;
    tile.column = band % 2 == 0 ? in_band / height : column_tiles - 1 - in_band / height;
    tile.first_row = span.begin + units.begin * unit;
    tile.rows = min(span.begin + units.end * unit, span.end) - tile.first_row;
    return tile;
  }
};

/// The heights that the device chooses among, for a GEMM grouped along M.
struct Heights {
  static constexpr int kCount = 6;

  static INSTRIDE_PORTABLE int at(const Tiling& tiling, int index) {
    return max(tiling.max_rows - 32 * index * max(tiling.unit / 32, 1), tiling.unit);
  }

  /// `row_tiles[i]` is what the groups, with `rows` in all, need at height i.
  static INSTRIDE_PORTABLE int cheapest(const Tiling& tiling, int rows, const int* row_tiles,
                                        int column_tiles) {
    int best = 0;
    float least = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // The kernel that runs this spends its time fetching its code.
#endif
    for (int i = 0; i < kCount; ++i) {
      const float cost = tiling.cost(rows, row_tiles[i], at(tiling, i), column_tiles);
      if (i > 0 && cost >= least) continue;
      best = i;
      least = cost;
    }
    return at(tiling, best);
  }
};

struct RowChoice {
  int row_tiles = 0;
  float cost = 0;
};

/// The cheapest number of row tiles, when each is needed `times` over.
inline RowChoice choose_row_tiles(const Tiling& tiling, int unit, int rows, int times) {
  constexpr int kCandidates = 12, kLeastRows = 64;
  const int units = ceil_div(rows, unit);
  const int fewest = max(ceil_div(rows, tiling.max_rows), 1);
  const int most = clamp(rows / max(unit, kLeastRows), fewest, fewest + kCandidates);
  RowChoice best;
  for (int tiles = fewest; tiles <= most; ++tiles) {
    const float cost =
        tiling.cost(units * unit, tiles, Schedule::tallest({0, rows}, tiles, unit), times);
    if (tiles == fewest || cost < best.cost) best = {tiles, cost};
  }
  return best;
}

/// Split-K, for a GEMM with no groups. It fills idle slots, and costs a kernel that adds up the
/// partial results.
inline int choose_splits(const Tiling& tiling, const Gemm& gemm) {
  constexpr int kLeastSteps = 4;
  // In the unit of `Tiling::cost`, which is about four clocks.
  constexpr float kKernelCost = 1000, kCostOfASum = 0.001F;
  const Shape shape = gemm.callers_shape();
  if (gemm.grouping != Grouping::none || shape.rows == 0 || shape.columns == 0) return 1;
  const int steps = ceil_div(shape.k, tiling.step_k);
  const int weight = tiling.step_k / kStepK;
  const int across = ceil_div(shape.columns, tiling.columns);
  const int splits = min(tiling.slots / (ceil_div(shape.rows, tiling.max_rows) * across),
                         steps / ceil_div(kLeastSteps, weight));
  if (splits < 2) return 1;
  const auto time = [&](int cut) {
    return choose_row_tiles(tiling, tiling.unit, shape.rows, across * cut).cost * tiling.slowness *
           static_cast<float>(weight * ceil_div(steps, cut));
  };
  const auto sums = static_cast<float>(splits * shape.rows * shape.columns);
  return time(splits) + kKernelCost + kCostOfASum * sums < time(1) ? splits : 1;
}

}  // namespace instride::gemm
