// Compares the tiles of the Hopper forward kernel, from shapes alone.
#pragma once

#include "attention/common/schedule.hpp"

namespace instride::attention::sm90 {

/// The microseconds of a dense batch in tiles of `rows`, whose steps of `keys` each take `step`.
inline double forward_cost(const Problem& problem, const DeviceFacts& device, int rows, int keys,
                           double step) {
  constexpr double kTile = 1.6;
  const Schedule schedule =
      Schedule::make(problem, Tiling::of_forward(problem, rows, keys), device);
  if (schedule.tiles == 0) return 0;
  const int span = schedule.tile_queries.value(), queries = problem.queries.rows;
  const Mask mask = Mask::of(problem.window, queries, problem.keys.rows);
  const auto tile_ending_at = [&](int end) {
    const Range seen = mask.seen_by_any(problem.window, {max(end - span, 0), end});
    return kTile + step * ceil_div(max(seen.size(), 1), keys);
  };
  const double first = tile_ending_at((queries - 1) % span + 1), last = tile_ending_at(queries);
  const double middle = tile_ending_at(queries - (queries - 1) / span / 2 * span);
  const double longest = max(first, last), mean = (first + 2 * middle + last) / 4;
  if (first == last) return ceil_div(schedule.tiles, device.sm_count) * mean;
  return max(mean * schedule.tiles / device.sm_count, longest);
}

}  // namespace instride::attention::sm90
