// Cuts a problem into query tiles and orders them. Any tile is found from its number alone, with
// no table and no knowledge of the lengths on the host.
#pragma once

#include "attention/problem.hpp"

namespace instride::attention {

/// One row of a tile: a query position and a query head.
struct QueryRow {
  int query;
  int head;
  bool used;
};

/// Consecutive queries of one sequence, for some heads of one KV head. Tiles are laid from a
/// sequence's end backwards and so are their key steps, so whatever a tile overhangs has a negative
/// position: the short tile is the cheap one under a causal mask, and TMA reads the overhang as 0.
struct alignas(16) Tile {
  int first_query;  ///< May be negative.
  int first_head, head_end;
  int query_outer;
  Mask mask;
  int key_end;  ///< Step s covers the keys up to key_end - s * Schedule::step_keys.
  int steps;    ///< 0 for no tile. Queries that see no key take one step over negative positions.
  int batch, key_outer, kv_head;
};

struct Schedule {
  int tile_queries;  ///< A tile's rows are tile_queries positions times 2^pack_shift heads.
  int pack_shift;
  int step_keys;
  int group;         ///< Query heads for each KV head.
  int group_parts;   ///< Tiles side by side that cover a group.
  int cached_keys;   ///< Keys whose K and V fit the share of L2 that we count on.
  int tiles;         ///< Numbers below this are valid. Some stand for no tile.
  bool out_in_chunks;  ///< Whether every output row is whole, aligned pieces of 16 bytes.

  static constexpr int kMaxPackShift = 6;

  /// `tile_rows` is a multiple of 2^kMaxPackShift.
  static Schedule make(const Problem& problem, int tile_rows, int step_keys, int cache_bytes) {
    Schedule s{};
    s.step_keys = step_keys;
    s.group = problem.heads / problem.kv_heads;
    s.pack_shift = best_pack_shift(problem, s.group, tile_rows);
    s.tile_queries = tile_rows >> s.pack_shift;
    s.group_parts = ceil_div(s.group, 1 << s.pack_shift);
    s.cached_keys = cache_bytes / (2 * (problem.head_size + problem.value_size));
    const int rows = problem.queries.rows;
    const int blocks = problem.queries.packed() ? rows / s.tile_queries + problem.batch
                                                : ceil_div(rows, s.tile_queries) * problem.batch;
    s.tiles = problem.batch == 0 ? 0 : blocks * problem.kv_heads * s.group_parts;
    s.out_in_chunks = problem.out.has_aligned_rows() && problem.value_size % 8 == 0;
    return s;
  }

  INSTRIDE_PORTABLE QueryRow row(const Tile& tile, int index) const {
    const int query = tile.first_query + (index >> pack_shift);
    const int head = tile.first_head + (index & ((1 << pack_shift) - 1));
    return {query, head, lesser(query, tile.head_end - 1 - head) >= 0};
  }

  /// The query positions of some of a tile's rows.
  INSTRIDE_PORTABLE Range queries(const Tile& tile, Range rows) const {
    return {row(tile, rows.begin).query, row(tile, rows.end - 1).query + 1};
  }

  INSTRIDE_PORTABLE Tile tile(const Problem& problem, int number) const {
    // A lane is a run of tiles down one sequence, for one set of heads.
    const int lanes = problem.kv_heads * group_parts;
    if (!problem.queries.packed()) {
      const int blocks = ceil_div(problem.queries.rows, tile_queries);
      const Place place = locate(number, problem.batch * lanes, blocks,
                                 section_lanes(problem.window, problem.keys.rows));
      const int batch = place.lane / lanes;
      return tile_at(problem, batch, problem.keys.sequence(batch), place.lane - batch * lanes,
                     place.block);
    }
    const int batch = sequence_of_block(problem, number / lanes);
    const int first = first_block(problem, batch);
    const int blocks = first_block(problem, batch + 1) - first;
    const int local = number - first * lanes;
    if (local < 0 || local >= blocks * lanes) return {};
    const Sequence keys = problem.keys.sequence(batch);
    const Place place = locate(local, lanes, blocks, section_lanes(problem.window, keys.length));
    return tile_at(problem, batch, keys, place.lane, place.block);
  }

 private:
  struct Place {
    int lane;
    int block;  ///< 0 is the sequence's last tile.
  };

  /// Packing heads narrows a tile's span of positions, so less of it hangs over a mask's edge or a
  /// sequence's end. Takes the widest packing among those that need the fewest tiles.
  static int best_pack_shift(const Problem& problem, int group, int tile_rows) {
    const int sequences = problem.queries.packed() ? greater(problem.batch, 1) : 1;
    const int length = ceil_div(problem.queries.rows, sequences);
    const auto count = [&](int shift) {
      return std::int64_t{ceil_div(group, 1 << shift)} * ceil_div(length, tile_rows >> shift);
    };
    int best = 0;
    for (int shift = 1; shift <= kMaxPackShift && (1 << shift) < 2 * group; ++shift) {
      if (count(shift) <= count(best)) best = shift;
    }
    return best;
  }

  /// Packed sequence b owns the blocks from first_block(b) to first_block(b + 1): as many as it
  /// needs, or one more. Unlike an exact count this takes no prefix sum.
  INSTRIDE_PORTABLE int first_block(const Problem& problem, int batch) const {
    return problem.queries.offset(batch) / tile_queries + batch;
  }

  /// The last sequence with first_block(b) <= block, else 0.
  INSTRIDE_PORTABLE int sequence_of_block(const Problem& problem, int block) const {
    int low = 0;
    int high = problem.batch - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      if (problem.queries.offset(middle) < std::int64_t{block - middle + 1} * tile_queries) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  /// How many lanes can run together with their K and V staying in L2.
  INSTRIDE_PORTABLE int section_lanes(const Window& window, int keys) const {
    const int live_keys = lesser(keys, window.left + window.right) + step_keys;
    return greater(cached_keys / live_keys, 1) * group_parts;
  }

  /// Lanes go in sections, and a section takes its longest tiles first. Counting from the end puts
  /// the one narrow section first, so that the last has enough short tiles to level the finish.
  static INSTRIDE_PORTABLE Place locate(int number, int lanes, int blocks, int section_lanes) {
    const int full_width = lesser(section_lanes, lanes);
    const int from_end = lanes * blocks - 1 - number;
    const int lanes_after = from_end / (full_width * blocks) * full_width;
    const int width = lesser(full_width, lanes - lanes_after);
    const int within = from_end - lanes_after * blocks;
    return {lanes - 1 - lanes_after - within % width, blocks - 1 - within / width};
  }

  INSTRIDE_PORTABLE Tile tile_at(const Problem& problem, int batch, const Sequence& keys, int lane,
                                 int block) const {
    const Sequence queries = problem.queries.sequence(batch);
    const int query_end = queries.length - block * tile_queries;
    if (query_end <= 0) return {};
    Tile tile{};
    tile.batch = batch;
    tile.query_outer = queries.outer;
    tile.key_outer = keys.outer;
    tile.first_query = query_end - tile_queries;
    tile.kv_head = lane / group_parts;
    tile.first_head = tile.kv_head * group + ((lane - tile.kv_head * group_parts) << pack_shift);
    tile.head_end = (tile.kv_head + 1) * group;
    tile.mask = Mask::of(problem.window, queries.length, keys.length);
    const Range seen =
        tile.mask.seen_by_any(problem.window, {greater(tile.first_query, 0), query_end});
    tile.key_end = seen.size() > 0 ? seen.end : 0;
    tile.steps = greater(ceil_div(seen.size(), step_keys), 1);
    return tile;
  }
};

/// The rows of the query side that follow sequence `batch` and belong to none, counted from
/// `outer`. When packed, gap `problem.batch` is the rows before the first sequence and the next one
/// is the rows after the last.
struct Gap {
  int outer;
  Range rows;

  static INSTRIDE_PORTABLE Gap of(const Problem& problem, int batch) {
    const Side& side = problem.queries;
    if (batch == problem.batch) return {0, {0, side.offset(0)}};
    if (batch > problem.batch) return {0, {side.offset(problem.batch), side.rows}};
    const Sequence sequence = side.sequence(batch);
    return {sequence.outer, {sequence.length, sequence.span}};
  }

  /// The gaps that may hold rows.
  static INSTRIDE_PORTABLE Range possible(const Problem& problem) {
    return {problem.queries.lengths.data != nullptr ? 0 : problem.batch,
            problem.batch + (problem.queries.packed() ? 2 : 0)};
  }
};

}  // namespace instride::attention
