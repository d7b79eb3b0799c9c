// Cuts a problem into query tiles and orders them. Any tile is found from its number alone, with
// no table and no knowledge of the lengths on the host.
#pragma once

#include "attention/common/problem.hpp"
#include "core/launch.hpp"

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
  int first_used;  ///< Rows before this position are another tile's, or lie before the sequence.
  int part;        ///< Which share of its rows' steps it takes.
};

/// What a kernel asks of a schedule.
struct Tiling {
  int rows;  ///< A multiple of 32.
  int step_keys;
  bool pack_heads = true;
  /// For a transposed problem, whose longest tiles come first in a sequence: lays tiles from the
  /// start. The last is still flush with the end, and overlaps the one before.
  bool from_start = false;
  /// Lays every tile's steps on one grid, from the end of the keys.
  bool common_steps = false;
  /// Steps start on multiples of this power of two, and the first may then pass the keys' end.
  int key_unit = 1;
  /// Packs heads as for long sequences, whatever the batch holds.
  bool fixed_packing = false;
  /// Cuts the steps of each run of rows into this many tiles, whose results the caller adds up.
  int parts = 1;
  /// Numbers the tiles one lane after another, with no sections.
  bool lane_by_lane = false;

  /// A row's bits depend on the packing. And where short sequences are split, long ones are left.
  static Tiling of_forward(const Problem& problem, int rows, int step_keys, int key_unit = 1) {
    return {.rows = rows,
            .step_keys = step_keys,
            .key_unit = key_unit,
            .fixed_packing = problem.deterministic || problem.most_split_queries > 0};
  }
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
  int level_tiles;      ///< A section has about this many tiles even if L2 cannot hold its keys.
  bool from_start, common_steps, lane_by_lane;
  int key_unit;
  Divisor parts;
  int tiles;  ///< Numbers below this are valid. Some stand for no tile.

  static Schedule make(const Problem& problem, const Tiling& tiling, const DeviceFacts& device) {
    Schedule s{};
    s.from_start = tiling.from_start;
    s.common_steps = tiling.common_steps;
    s.lane_by_lane = tiling.lane_by_lane;
    s.key_unit = tiling.key_unit;
    s.group = problem.heads / problem.kv_heads;
    s.pack_shift = tiling.pack_heads ? best_pack_shift(problem, s.group, tiling) : 0;
    s.tile_queries = Divisor(tiling.rows >> s.pack_shift);
    s.step_keys = Divisor(tiling.step_keys);
    s.group_lanes = Divisor(ceil_div(s.group, 1 << s.pack_shift));
    s.lanes = Divisor(problem.kv_heads * s.group_lanes.value());
    s.level_tiles = tiling.from_start ? 2 * device.sm_count : 0;
    s.cached_keys = device.l2_bytes / 2 / (2 * (problem.head_size + problem.value_size));
    const int blocks = problem.queries.packed()
                           ? s.tile_queries.divide(problem.queries.rows) + problem.batch
                           : s.dense_blocks(problem) * problem.batch;
    s.parts = Divisor(tiling.parts);
    s.tiles = problem.batch == 0 ? 0 : blocks * s.lanes.value() * tiling.parts;
    return s;
  }

  INSTRIDE_PORTABLE QueryRow row(const Tile& tile, int index) const {
    const int query = tile.first_query + (index >> pack_shift);
    const int head = tile.first_head + (index & ((1 << pack_shift) - 1));
    return {query, head, min(query - tile.first_used, tile.head_end - 1 - head) >= 0};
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

  /// `tile`, for a schedule that may have parts. One with no steps left takes a step over negative
  /// positions.
  INSTRIDE_PORTABLE Tile part(const Problem& problem, int number) const {
    const int whole = parts.divide(number);
    Tile tile = this->tile(problem, whole);
    if (tile.steps == 0) return tile;
    tile.part = number - whole * parts.value();
    const int share = parts.divide(tile.steps + parts.value() - 1);
    const int left = tile.steps - tile.part * share;
    tile.key_end = left > 0 ? tile.key_end - tile.part * share * step_keys.value() : 0;
    tile.steps = clamp(left, 1, share);
    return tile;
  }

  /// Holds the numbers of the tiles of these sequences.
  INSTRIDE_PORTABLE Range numbers_of(const Problem& problem, Range sequences) const {
    if (sequences.size() == 0) return {};
    if (!problem.queries.packed()) return {0, tiles};
    const auto first = [&](int batch) {
      return first_block(batch, problem.queries.offset(batch)) * lanes.value();
    };
    return {first(sequences.begin), first(sequences.end)};
  }

  /// With `lane_by_lane`: holds the numbers of the tiles of these lanes of one sequence.
  INSTRIDE_PORTABLE Range numbers_of(const Problem& problem, int batch, Range own_lanes) const {
    int blocks = dense_blocks(problem), first = batch * blocks;
    if (problem.queries.packed()) {
      const Sequence queries = problem.queries.sequence(batch);
      first = first_block(batch, queries.outer);
      blocks = first_block(batch + 1, queries.outer + queries.span) - first;
    }
    first *= lanes.value();
    return {first + own_lanes.begin * blocks, first + own_lanes.end * blocks};
  }

 private:
  struct Place {
    int lane;
    int block;  ///< 0 is the longest under a causal mask.
  };

  /// Packing heads narrows a tile's span of positions, so less of it hangs over a mask's edge or a
  /// sequence's end. Takes the widest packing among those that need the fewest tiles.
  static int best_pack_shift(const Problem& problem, int group, const Tiling& tiling) {
    const int sequences = problem.queries.packed() ? max(problem.batch, 1) : 1;
    constexpr int kLong = 3072;
    const int tile_rows = tiling.rows;
    const int length = tiling.fixed_packing ? kLong : ceil_div(problem.queries.rows, sequences);
    const auto count = [&](int shift) {
      return std::int64_t{ceil_div(group, 1 << shift)} * ceil_div(length, tile_rows >> shift);
    };
    int best = 0;
    for (int shift = 1; (1 << shift) <= min(tile_rows, 64) && (1 << (shift - 1)) < group; ++shift) {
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
    const int live_keys = max(min(keys, window.left + window.right), step_keys.value());
    const int heads_shift = max(floor_log2(cached_keys + 1) - floor_log2(live_keys - 1) - 1, 0);
    return min(heads_shift + floor_log2(group_lanes.value()), 30);
  }

  /// Lanes go in sections, and a section takes its longest tiles first. Counting from the end puts
  /// the one narrow section first, so that the last has enough short tiles to level the finish.
  INSTRIDE_PORTABLE Place locate(int number, int lane_count, int blocks, int cached_shift) const {
    const int shift =
        lane_by_lane ? 0 : max(cached_shift, floor_log2(level_tiles + 1) - floor_log2(blocks));
    const auto divide = [](unsigned a, unsigned b) { return static_cast<int>(a / b); };
    const int from_end = lane_count * blocks - 1 - number;
    const int lanes_after = divide(from_end, blocks) >> shift << shift;
    const int width = min(1 << shift, lane_count - lanes_after);
    const int within = from_end - lanes_after * blocks;
    const int rounds = divide(within, width);
    return {lane_count - 1 - lanes_after - (within - rounds * width), blocks - 1 - rounds};
  }

  INSTRIDE_PORTABLE Tile tile_at(const Problem& problem, int batch, const Sequence& queries,
                                 const Sequence& keys, Place place) const {
    if (queries.length <= problem.most_split_queries) return {};
    const int skipped = place.block * tile_queries.value();
    const int query_end =
        from_start ? min(skipped + tile_queries.value(), queries.length) : queries.length - skipped;
    Tile tile{};
    tile.first_used = from_start ? skipped : 0;
    tile.batch = batch;
    tile.query_outer = queries.outer;
    tile.key_outer = keys.outer;
    tile.first_query = query_end - tile_queries.value();
    tile.kv_head = group_lanes.divide(place.lane);
    const int lane_in_group = place.lane - tile.kv_head * group_lanes.value();
    tile.first_head = tile.kv_head * group + (lane_in_group << pack_shift);
    tile.head_end = (tile.kv_head + 1) * group;
    tile.mask = Mask::of(problem.window, queries.length, keys.length);
    const Range used{max(tile.first_query, tile.first_used), query_end};
    Range seen = tile.mask.seen_by_any(problem.window, used);
    if (seen.size() <= 0) {
      seen = {};
    } else if (common_steps) {
      seen.end = keys.length - step_keys.divide(keys.length - seen.end) * step_keys.value();
    }
    seen.end = (seen.end + key_unit - 1) & -key_unit;
    const bool overlaps = from_start && used.begin > tile.first_query;
    tile.unmasked = overlaps ? Range{} : tile.mask.seen_by_all(problem.window, used);
    tile.key_end = seen.end;
    tile.steps = used.size() > 0 ? step_keys.divide(max(seen.size() - 1, 0)) + 1 : 0;
    return tile;
  }
};

/// The rows of one side that follow a sequence and belong to none, counted from `outer`. When
/// packed, gap `batch` is the rows before the first sequence, and the next those after the last.
struct Gap {
  int outer;
  Range rows;

  static INSTRIDE_PORTABLE Gap of(const Side& side, int batch, int index) {
    if (index == batch) return {0, {0, side.offset(0)}};
    if (index > batch) return {0, {side.offset(batch), side.rows}};
    const Sequence sequence = side.sequence(index);
    return {sequence.outer, {sequence.length, sequence.span}};
  }

  /// The gaps that may hold rows.
  static INSTRIDE_PORTABLE Range possible(const Side& side, int batch) {
    if (side.rows == 0) return {};
    return {side.lengths.data != nullptr ? 0 : batch, batch + (side.packed() ? 2 : 0)};
  }
};

}  // namespace instride::attention
