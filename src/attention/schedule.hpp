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
  int steps;    ///< 0 for no tile. Queries that see no key take one step over negative positions.
  int key_end;  ///< Step s covers the keys up to key_end - s * Schedule::step_keys.
  Range unmasked;   ///< A step that stays inside these keys needs no mask.
  int first_query;  ///< May be negative.
  int first_head, head_end;
  int query_outer;
  Mask mask;
  int key_outer, kv_head;
  int batch;
};

/// A lane is a run of tiles down one sequence, for one set of heads. A block is a place in a lane.
struct Schedule {
  int pack_shift;  ///< A tile's rows are tile_queries positions times 2^pack_shift heads.
  Divisor tile_queries;
  Divisor step_keys;
  int group;            ///< Query heads for each KV head.
  Divisor group_lanes;  ///< Lanes for each KV head.
  Divisor lanes;        ///< Lanes for each sequence.
  int cached_keys;      ///< Keys whose K and V fit in half of L2, which may hold each line twice.
  int tiles;            ///< Numbers below this are valid. Some stand for no tile.

  static constexpr int kMaxPackShift = 6;

  /// `tile_rows` is a multiple of 2^kMaxPackShift.
  static Schedule make(const Problem& problem, int tile_rows, int step_keys, int l2_bytes) {
    Schedule s{};
    s.group = problem.heads / problem.kv_heads;
    s.pack_shift = best_pack_shift(problem, s.group, tile_rows);
    s.tile_queries = Divisor(tile_rows >> s.pack_shift);
    s.step_keys = Divisor(step_keys);
    s.group_lanes = Divisor(ceil_div(s.group, 1 << s.pack_shift));
    s.lanes = Divisor(problem.kv_heads * s.group_lanes.value());
    s.cached_keys = l2_bytes / 2 / (2 * (problem.head_size + problem.value_size));
    const int blocks = problem.queries.packed()
                           ? s.tile_queries.divide(problem.queries.rows) + problem.batch
                           : s.dense_blocks(problem) * problem.batch;
    s.tiles = problem.batch == 0 ? 0 : blocks * s.lanes.value();
    return s;
  }

  INSTRIDE_PORTABLE QueryRow row(const Tile& tile, int index) const {
    const int query = tile.first_query + (index >> pack_shift);
    const int head = tile.first_head + (index & ((1 << pack_shift) - 1));
    return {query, head, lesser(query, tile.head_end - 1 - head) >= 0};
  }

  INSTRIDE_PORTABLE Tile tile(const Problem& problem, int number) const {
    if (!problem.queries.packed()) {
      const Place place = locate(number, problem.batch * lanes.value(), dense_blocks(problem),
                                 section_shift(problem.window, problem.keys.rows));
      const int batch = lanes.divide(place.lane);
      return tile_at(problem, batch, problem.queries.sequence(batch), problem.keys.sequence(batch),
                     {place.lane - batch * lanes.value(), place.block});
    }
    const int batch = sequence_of_block(problem, lanes.divide(number));
    const Sequence queries = problem.queries.sequence(batch);
    const Sequence keys = problem.keys.sequence(batch);
    const int first = first_block(batch, queries.outer);
    const int blocks = first_block(batch + 1, queries.outer + queries.span) - first;
    const int local = number - first * lanes.value();
    if (local < 0 || local >= blocks * lanes.value()) return {};
    return tile_at(
        problem, batch, queries, keys,
        locate(local, lanes.value(), blocks, section_shift(problem.window, keys.length)));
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
    for (int shift = 1; shift <= kMaxPackShift && (1 << (shift - 1)) < group; ++shift) {
      if (count(shift) <= count(best)) best = shift;
    }
    return best;
  }

  INSTRIDE_PORTABLE int dense_blocks(const Problem& problem) const {
    return tile_queries.divide(problem.queries.rows + tile_queries.value() - 1);
  }

  /// A packed sequence owns the blocks from this number to the next sequence's: as many as it
  /// needs, or one more. Unlike an exact count this takes no prefix sum.
  INSTRIDE_PORTABLE int first_block(int batch, int offset) const {
    return tile_queries.divide(offset) + batch;
  }

  /// The last sequence whose first block is at most `block`, else 0.
  INSTRIDE_PORTABLE int sequence_of_block(const Problem& problem, int block) const {
    int low = 0;
    int high = problem.batch - 1;
    while (low < high) {
      const int middle = high - ((high - low) >> 1);
      const bool reached = first_block(middle, problem.queries.offset(middle)) <= block;
      low = reached ? middle : low;
      high = reached ? high : middle - 1;
    }
    return low;
  }

  /// About 2^this lanes can run together with their K and V staying in L2.
  INSTRIDE_PORTABLE int section_shift(const Window& window, int keys) const {
    const int live_keys = greater(lesser(keys, window.left + window.right), step_keys.value());
    const int heads_shift = greater(floor_log2(cached_keys + 1) - floor_log2(live_keys - 1) - 1, 0);
    return lesser(heads_shift + floor_log2(group_lanes.value()), 30);
  }

  /// Lanes go in sections, and a section takes its longest tiles first. Counting from the end puts
  /// the one narrow section first, so that the last has enough short tiles to level the finish.
  static INSTRIDE_PORTABLE Place locate(int number, int lane_count, int blocks, int shift) {
    const auto divide = [](unsigned a, unsigned b) { return static_cast<int>(a / b); };
    const int from_end = lane_count * blocks - 1 - number;
    const int lanes_after = divide(from_end, blocks) >> shift << shift;
    const int width = lesser(1 << shift, lane_count - lanes_after);
    const int within = from_end - lanes_after * blocks;
    const int rounds = divide(within, width);
    return {lane_count - 1 - lanes_after - (within - rounds * width), blocks - 1 - rounds};
  }

  INSTRIDE_PORTABLE Tile tile_at(const Problem& problem, int batch, const Sequence& queries,
                                 const Sequence& keys, Place place) const {
    const int query_end = queries.length - place.block * tile_queries.value();
    Tile tile{};
    tile.batch = batch;
    tile.query_outer = queries.outer;
    tile.key_outer = keys.outer;
    tile.first_query = query_end - tile_queries.value();
    tile.kv_head = group_lanes.divide(place.lane);
    const int lane_in_group = place.lane - tile.kv_head * group_lanes.value();
    tile.first_head = tile.kv_head * group + (lane_in_group << pack_shift);
    tile.head_end = (tile.kv_head + 1) * group;
    tile.mask = Mask::of(problem.window, queries.length, keys.length);
    const Range used{greater(tile.first_query, 0), query_end};
    const Range seen = tile.mask.seen_by_any(problem.window, used);
    const int seen_keys = greater(seen.size(), 0);
    tile.unmasked = tile.mask.seen_by_all(problem.window, used);
    tile.key_end = seen_keys > 0 ? seen.end : 0;
    tile.steps = query_end > 0 ? step_keys.divide(greater(seen_keys - 1, 0)) + 1 : 0;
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
