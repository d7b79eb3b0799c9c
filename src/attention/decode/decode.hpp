// Forward for sequences of few queries, as in decoding, whose keys are split across the card.
#pragma once

#include "attention/decode/splits.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// What `Problem::most_split_queries` should be: 0 if no sequence is to be split. With
/// `deterministic` it depends on neither the batch's size, its keys, nor a packed batch's rows.
inline int most_split_queries(const Problem& problem) {
  // Past this many rows of a KV head, reading its keys once for all of them wins.
  constexpr int kMostRows = 64;
  // Up to this many keys, a sequence is over before more launches would pay.
  constexpr int kFewKeys = 512;
  // Up to this many tiles, all of them read their keys sooner than one multiprocessor would.
  constexpr int kFewTiles = 160;

  const Side& queries = problem.queries;
  const int size = max(problem.head_size, problem.value_size);
  if (size > split::kMostHeadSize || problem.batch == 0) return 0;
  const auto packing = split::Packing::of(problem, split::most_slabs(size));
  const int most = max(kMostRows / (packing.group_lanes.value() << packing.head_shift), 1);

  // With more rows than a warp takes, each key would be read again. Lanes enough for about half a
  // card read them once, and as fast, in the main kernel.
  constexpr int kWarpRows = 32, kManyLanes = 64;
  if (!problem.deterministic && !problem.has_cache() && !queries.packed() &&
      queries.lengths.data == nullptr &&
      std::int64_t{queries.rows} * problem.heads > kWarpRows * std::int64_t{problem.kv_heads} &&
      std::int64_t{problem.batch} * problem.kv_heads >= kManyLanes) {
    return 0;
  }

  const int mean_queries = ceil_div(queries.rows, queries.packed() ? problem.batch : 1);
  const int mean_keys = problem.keys.rows / (problem.keys.packed() ? problem.batch : 1);
  const int seen_keys = min(mean_keys, problem.window.left + problem.window.right);
  if (!problem.deterministic && seen_keys >= 4 * kFewKeys && seen_keys / 8 >= queries.rows) {
    const std::int64_t tiles =
        std::int64_t{packing.tiles(queries.rows)} * (queries.packed() ? 1 : problem.batch);
    if (tiles <= kFewTiles / packing.lanes.value()) return max(most, queries.rows);
  }

  if (!queries.packed() && queries.lengths.data == nullptr && queries.rows > most) return 0;
  if (problem.has_cache()) return most;
  if (problem.deterministic ? queries.packed() : mean_queries > most) return 0;
  // A padded batch's keys are as many as its longest sequence has.
  return problem.deterministic || mean_keys > kFewKeys ? most : 0;
}

/// These two take a problem in which that is set, and is not 0. The bytes are a multiple of 16.
inline std::size_t split_workspace_bytes(const Problem& problem) {
  return split::Layout::of(problem, split::Cutter::of(problem)).end;
}

/// What the split kernels leave for a persistent main kernel.
struct alignas(16) Remainder {
  int claimed = 0;  ///< Its counter of tiles.
  Range sequences;  ///< Holds all that have more queries.
};

/// Writes `out` and `lse` of every sequence that has from 1 to `most_split_queries` queries, and of
/// the rows of no sequence or of a spoiled one, and any `remainder`. The first of its kernels is an
/// ordinary launch.
Status forward_split(const Problem& problem, const Launch& launch, Remainder* remainder = nullptr);

}  // namespace instride::attention
