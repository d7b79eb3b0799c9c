// Cuts a problem into query tiles and orders them. Any tile is found from its number alone, with no
// table and no knowledge of the lengths on the host.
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

/// Consecutive queries of one sequence, for some heads of one KV head (GQA packing). A step of the
/// main loop takes one block of keys. Tiles are laid from a sequence's end backwards and so are
/// their key blocks, so whatever a tile overhangs has a negative position: the short tile is the
/// cheap one under a causal mask, and TMA reads the overhang as 0.
struct alignas(16) Tile {
  int steps;    ///< 0 for no tile. Queries that see no key take one step over negative positions.
  int key_end;  ///< Of its last key block. key_blocks.hpp walks them.
  Range unmasked;   ///< A key block inside these keys needs no mask.
  int first_query;  ///< May be negative.
  int first_head, head_end;
  int query_outer;
  Mask mask;
  int key_outer, kv_head;
  int batch;
  int first_used;  ///< Rows before this position are another tile's, or lie before the sequence.
  int split;       ///< Which share of its rows' key blocks it takes.
};

/// What a kernel asks of a schedule.
struct Tiling {
  int block_m;  ///< Rows of a tile, a multiple of 32.
  int block_n;  ///< Keys of a block.
  bool pack_heads = true;
  /// For a transposed problem, whose longest tiles come first in a sequence: lays tiles from the
  /// start. The last is still flush with the end, and overlaps the one before.
  bool from_start = false;
  /// Lays every tile's key blocks on one grid, from the end of the keys.
  bool common_grid = false;
  /// Key blocks start on multiples of this power of two, and the first may then pass the keys' end.
  int key_unit = 1;
  /// Packs heads as for long sequences, whatever the batch holds.
  bool fixed_packing = false;
  /// Shares the key blocks of each run of rows among this many tiles, whose results the caller
  /// adds.
  int splits = 1;
  /// Numbers the tiles one pack after another, with no L2 sections.
  bool pack_by_pack = false;

  /// A row's bits depend on the packing. And where decode takes the short sequences, long ones are
  /// left.
  static Tiling of_forward(const Problem& problem, int rows, int block_n, int key_unit = 1) {
    return {.block_m = rows,
            .block_n = block_n,
            .key_unit = key_unit,
            .fixed_packing = problem.deterministic || problem.max_decode_queries > 0};
  }
};

/// A pack is the query heads that share a tile, and has a run of tiles down each sequence. An
/// m-block is a place in that run.
struct Schedule {
  int pack_shift;  ///< A tile's rows are tile_queries positions times 2^pack_shift heads.
  Divisor tile_queries;
  Divisor block_n;
  int group;            ///< Query heads for each KV head.
  Divisor group_packs;  ///< For each KV head.
  Divisor packs;        ///< For each sequence.
  int l2_keys;          ///< Keys whose K and V fit in half of L2, which may hold each line twice.
  int level_tiles;      ///< An L2 section has about this many tiles even if its keys do not fit.
  bool from_start, common_grid, pack_by_pack;
  int key_unit;
  Divisor splits;
  int tiles;  ///< Numbers below this are valid. Some stand for no tile.

  static Schedule make(const Problem& problem, const Tiling& tiling, const DeviceFacts& device) {
    Schedule s{};
    s.from_start = tiling.from_start;
    s.common_grid = tiling.common_grid;
    s.pack_by_pack = tiling.pack_by_pack;
    s.key_unit = tiling.key_unit;
    s.group = problem.heads / problem.kv_heads;
    s.pack_shift = tiling.pack_heads ? best_pack_shift(problem, s.group, tiling) : 0;
    s.tile_queries = Divisor(tiling.block_m >> s.pack_shift);
    s.block_n = Divisor(tiling.block_n);
    s.group_packs = Divisor(ceil_div(s.group, 1 << s.pack_shift));
    s.packs = Divisor(problem.kv_heads * s.group_packs.value());
    s.level_tiles = tiling.from_start ? 2 * device.sm_count : 0;
    s.l2_keys = device.l2_bytes / 2 / (2 * (problem.head_size + problem.value_size));
    const int m_blocks = problem.queries.varlen()
                             ? s.tile_queries.divide(problem.queries.rows) + problem.batch
                             : s.dense_m_blocks(problem) * problem.batch;
    s.splits = Divisor(tiling.splits);
    s.tiles = problem.batch == 0 ? 0 : m_blocks * s.packs.value() * tiling.splits;
    return s;
  }

  INSTRIDE_PORTABLE QueryRow row(const Tile& tile, int index) const {
    const int query = tile.first_query + (index >> pack_shift);
    const int head = tile.first_head + (index & ((1 << pack_shift) - 1));
    return {query, head, min(query - tile.first_used, tile.head_end - 1 - head) >= 0};
  }

  INSTRIDE_PORTABLE Tile tile(const Problem& problem, int number) const {
    if (!problem.queries.varlen()) {
      const Place place = locate(number, problem.batch * packs.value(), dense_m_blocks(problem),
                                 section_shift(problem.window, problem.keys.rows));
      const int batch = packs.divide(place.pack);
      return tile_at(problem, batch, problem.queries.sequence(batch), problem.keys.sequence(batch),
                     {place.pack - batch * packs.value(), place.m_block});
    }
    const int batch = sequence_of_m_block(problem, packs.divide(number));
    const Sequence queries = problem.queries.sequence(batch);
    const Sequence keys = problem.keys.sequence(batch);
    const int first = first_m_block(batch, queries.outer);
    const int m_blocks = first_m_block(batch + 1, queries.outer + queries.span) - first;
    const int local = number - first * packs.value();
    if (local < 0 || local >= m_blocks * packs.value()) return {};
    return tile_at(
        problem, batch, queries, keys,
        locate(local, packs.value(), m_blocks, section_shift(problem.window, keys.length)));
  }

  /// `tile`, for a schedule that may have splits. One with no key block left takes a step over
  /// negative positions.
  INSTRIDE_PORTABLE Tile split(const Problem& problem, int number) const {
    const int whole = splits.divide(number);
    Tile tile = this->tile(problem, whole);
    if (tile.steps == 0) return tile;
    tile.split = number - whole * splits.value();
    const int share = splits.divide(tile.steps + splits.value() - 1);
    const int left = tile.steps - tile.split * share;
    tile.key_end = left > 0 ? tile.key_end - tile.split * share * block_n.value() : 0;
    tile.steps = clamp(left, 1, share);
    return tile;
  }

  /// Holds the numbers of the tiles of these sequences.
  INSTRIDE_PORTABLE Range numbers_of(const Problem& problem, Range sequences) const {
    if (sequences.size() == 0) return {};
    if (!problem.queries.varlen()) return {0, tiles};
    const auto first = [&](int batch) {
      return first_m_block(batch, problem.queries.offset(batch)) * packs.value();
    };
    return {first(sequences.begin), first(sequences.end)};
  }

  /// With `pack_by_pack`: holds the numbers of the tiles of these packs of one sequence.
  INSTRIDE_PORTABLE Range numbers_of(const Problem& problem, int batch, Range own_packs) const {
    int m_blocks = dense_m_blocks(problem), first = batch * m_blocks;
    if (problem.queries.varlen()) {
      const Sequence queries = problem.queries.sequence(batch);
      first = first_m_block(batch, queries.outer);
      m_blocks = first_m_block(batch + 1, queries.outer + queries.span) - first;
    }
    first *= packs.value();
    return {first + own_packs.begin * m_blocks, first + own_packs.end * m_blocks};
  }

 private:
  struct Place {
    int pack;
    int m_block;  ///< 0 is the longest under a causal mask.
  };

  /// Packing heads narrows a tile's span of positions, so less of it hangs over a mask's edge or a
  /// sequence's end. Takes the widest packing among those that need the fewest tiles.
  static int best_pack_shift(const Problem& problem, int group, const Tiling& tiling) {
    const int sequences = problem.queries.varlen() ? max(problem.batch, 1) : 1;
    constexpr int kLong = 3072;
    const int tile_rows = tiling.block_m;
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

  INSTRIDE_PORTABLE int dense_m_blocks(const Problem& problem) const {
    return tile_queries.divide(problem.queries.rows + tile_queries.value() - 1);
  }

  /// A varlen sequence owns the m-blocks from this number to the next sequence's: as many as it
  /// needs, or one more. Unlike an exact count this takes no prefix sum.
  INSTRIDE_PORTABLE int first_m_block(int batch, int offset) const {
    return tile_queries.divide(offset) + batch;
  }

  /// The last sequence whose first m-block is at most `m_block`, else 0.
  INSTRIDE_PORTABLE int sequence_of_m_block(const Problem& problem, int m_block) const {
    int low = 0;
    int high = problem.batch - 1;
    while (low < high) {
      const int middle = high - ((high - low) >> 1);
      const bool reached = first_m_block(middle, problem.queries.offset(middle)) <= m_block;
      low = reached ? middle : low;
      high = reached ? high : middle - 1;
    }
    return low;
  }

  /// About 2^this packs can run together with their K and V staying in L2.
  INSTRIDE_PORTABLE int section_shift(const Window& window, int keys) const {
    const int live_keys = max(min(keys, window.left + window.right), block_n.value());
    const int heads_shift = max(floor_log2(l2_keys + 1) - floor_log2(live_keys - 1) - 1, 0);
    return min(heads_shift + floor_log2(group_packs.value()), 30);
  }

  /// Packs go in L2 sections, and a section takes its longest tiles first. Counting from the end
  /// puts the one narrow section first, so that the last has enough short tiles to level the
  /// finish.
  INSTRIDE_PORTABLE Place locate(int number, int pack_count, int m_blocks, int l2_shift) const {
    const int shift =
        pack_by_pack ? 0 : max(l2_shift, floor_log2(level_tiles + 1) - floor_log2(m_blocks));
    const auto divide = [](unsigned a, unsigned b) { return static_cast<int>(a / b); };
    const int from_end = pack_count * m_blocks - 1 - number;
    const int packs_after = divide(from_end, m_blocks) >> shift << shift;
    const int width = min(1 << shift, pack_count - packs_after);
    const int within = from_end - packs_after * m_blocks;
    const int rounds = divide(within, width);
    return {pack_count - 1 - packs_after - (within - rounds * width), m_blocks - 1 - rounds};
  }

  INSTRIDE_PORTABLE Tile tile_at(const Problem& problem, int batch, const Sequence& queries,
                                 const Sequence& keys, Place place) const {
    if (queries.length <= problem.max_decode_queries) return {};
    const int skipped = place.m_block * tile_queries.value();
    const int query_end =
        from_start ? min(skipped + tile_queries.value(), queries.length) : queries.length - skipped;
    Tile tile{};
    tile.first_used = from_start ? skipped : 0;
    tile.batch = batch;
    tile.query_outer = queries.outer;
    tile.key_outer = keys.outer;
    tile.first_query = query_end - tile_queries.value();
    tile.kv_head = group_packs.divide(place.pack);
    const int pack_in_group = place.pack - tile.kv_head * group_packs.value();
    tile.first_head = tile.kv_head * group + (pack_in_group << pack_shift);
    tile.head_end = (tile.kv_head + 1) * group;
    tile.mask = Mask::of(problem.window, queries.length, keys.length);
    const Range used{max(tile.first_query, tile.first_used), query_end};
    Range seen = tile.mask.seen_by_any(problem.window, used);
    if (seen.size() <= 0) {
      seen = {};
    } else if (common_grid) {
      seen.end = keys.length - block_n.divide(keys.length - seen.end) * block_n.value();
    }
    seen.end = (seen.end + key_unit - 1) & -key_unit;
    const bool overlaps = from_start && used.begin > tile.first_query;
    tile.unmasked = overlaps ? Range{} : tile.mask.seen_by_all(problem.window, used);
    tile.key_end = seen.end;
    tile.steps = used.size() > 0 ? block_n.divide(max(seen.size() - 1, 0)) + 1 : 0;
    return tile;
  }
};

/// The rows of one side that follow a sequence and belong to none, counted from `outer`. In a
/// varlen batch gap `batch` is the rows before the first sequence, and the next those after the
/// last.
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
    return {side.lengths.data != nullptr ? 0 : batch, batch + (side.varlen() ? 2 : 0)};
  }
};

}  // namespace instride::attention
