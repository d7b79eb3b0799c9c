// Cuts the keys of sequences with few queries into pieces, and lays out the pieces' results.
#pragma once

#include <cstddef>

#include "attention/common/problem.hpp"

namespace instride::attention::split {

inline constexpr int kMostHeadSize = 256;
/// A piece is a multiple of this many keys, so only a sequence's last step is short.
inline constexpr int kKeyUnit = 32;

/// A warp's tile has one or two slabs of 16 rows, as its registers allow.
constexpr int most_slabs(int head_size) { return head_size <= 128 ? 2 : 1; }

/// A tile's rows are 2^query_shift queries times 2^head_shift heads of one KV head. As in
/// `Schedule`, a lane is one such set of heads.
struct Packing {
  int head_shift, query_shift;
  int group;
  Divisor group_lanes, lanes;

  static Packing of(const Problem& p, int slabs) {
    const int group = p.heads / p.kv_heads;
    const int row_shift = floor_log2(16 * slabs);
    int head_shift = 0;
    while (head_shift < row_shift && 1 << head_shift < group) ++head_shift;
    const int group_lanes = ceil_div(group, 1 << head_shift);
    return {head_shift, row_shift - head_shift, group, Divisor(group_lanes),
            Divisor(group_lanes * p.kv_heads)};
  }

  INSTRIDE_PORTABLE int tiles(int queries) const { return ((queries - 1) >> query_shift) + 1; }
};

/// What a sequence asks of the split kernels. One that is not theirs has no queries and no keys.
struct Request {
  int queries = 0, query_outer = 0, key_outer = 0;
  Mask mask{};
  Range keys;  ///< That some query sees.

  static INSTRIDE_PORTABLE Request of(const Problem& p, int batch) {
    const Sequence queries = p.queries.sequence(batch);
    const Sequence keys = p.keys.sequence(batch);
    if (queries.length == 0 || queries.length > p.most_split_queries) return {};
    const Mask mask = Mask::of(p.window, queries.length, keys.length);
    return {queries.length, queries.outer, keys.outer, mask,
            mask.seen_by_any(p.window, {0, queries.length})};
  }
};

/// Pieces of `keys` each, but for the last.
struct Cut {
  int pieces, keys;

  /// Into equal pieces, no more than `most`.
  static INSTRIDE_PORTABLE Cut of(int keys, int most) {
    if (keys == 0) return {1, 0};
    const int each = ceil_div(ceil_div(keys, most), kKeyUnit) * kKeyUnit;
    return {ceil_div(keys, each), each};
  }

  INSTRIDE_PORTABLE int slots(int queries) const { return pieces > 1 ? pieces * queries : 0; }
};

/// Sums over the sequences that have keys.
struct Demand {
  float tiles, queries;
  float tile_keys, query_keys;  ///< Each tile and each query, times its sequence's keys.
  int longest;

  /// `count` sequences like this one.
  INSTRIDE_PORTABLE void add(const Request& request, const Packing& packing, float count = 1) {
    if (request.keys.size() == 0) return;
    const auto keys = static_cast<float>(request.keys.size());
    const float own_tiles = count * static_cast<float>(packing.tiles(request.queries));
    const float own_queries = count * static_cast<float>(request.queries);
    *this = {tiles + own_tiles, queries + own_queries, tile_keys + own_tiles * keys,
             query_keys + own_queries * keys, max(longest, request.keys.size())};
  }
};

/// Chooses the cuts, so that their results fit. A slot holds those of one query and one piece, for
/// all heads. A sequence of one piece takes none.
class Cutter {
 public:
  static Cutter of(const Problem& p) {
    Cutter c;
    c.deterministic_ = p.deterministic;
    c.columns_ = ceil_div(p.value_size, 4) * 4;
    const std::int64_t slot_bytes = std::int64_t{4} * p.heads * (c.columns_ + 2);
    c.budget_ =
        static_cast<int>(p.deterministic ? clamp<std::int64_t>(kSequenceBytes / slot_bytes, 16, 512)
                                         : kCallBytes / slot_bytes);
    const int queries = min(p.most_split_queries, p.queries.rows);
    const int keys = min(p.keys.rows, p.window.left + p.window.right + queries);
    const int pieces = ceil_div(keys, p.deterministic ? kFixedKeys : kLeastKeys);
    const std::int64_t rows = min(std::int64_t{queries} * p.batch, p.queries.total_rows(p.batch));
    const std::int64_t room = std::int64_t{c.budget_} * (p.deterministic ? p.batch : 1);
    c.slots_ = pieces > 1
                   ? static_cast<int>(min<std::int64_t>(min<std::int64_t>(rows, kMaxRows) * pieces,
                                                        min<std::int64_t>(room, kMaxRows)))
                   : 0;
    return c;
  }

  /// Enough, unless sequences overlap.
  INSTRIDE_PORTABLE int slots() const { return slots_; }
  /// Of a head's result in a slot.
  INSTRIDE_PORTABLE int columns() const { return columns_; }

  /// The longest piece to allow, if `teams` tiles of each lane run at once. Not for
  /// `deterministic`.
  INSTRIDE_PORTABLE int piece_keys(const Demand& demand, int teams) const {
    const auto budget = static_cast<float>(budget_);
    const auto places = static_cast<float>(teams);
    // Pieces of like lengths run best all at once. Others must be short, to level the finish.
    const auto longest = static_cast<float>(demand.longest);
    const float share = demand.tile_keys / places;
    float keys = max(share / 3, min(share, 256.0F));
    if (demand.tiles > 0 && demand.tiles <= places &&
        longest * demand.tiles <= 1.125F * demand.tile_keys) {
      keys = static_cast<float>(ceil_div(demand.longest, teams / static_cast<int>(demand.tiles)));
    }
    // Rounding up adds less than one piece to a sequence, which at most doubles its count.
    const float whole_slots = max(max(budget / 2, budget - demand.queries), 0.5F);
    keys = max(keys, demand.query_keys / whole_slots + 1);
    return max(static_cast<int>(min(keys, float{kMaxRows})), int{kLeastKeys});
  }

  /// With `deterministic`, a function of the request alone.
  INSTRIDE_PORTABLE Cut cut(const Request& request, int piece_keys) const {
    const int keys = request.keys.size();
    if (keys == 0) return Cut::of(0, 1);
    const int wanted = ceil_div(keys, deterministic_ ? int{kFixedKeys} : piece_keys);
    return Cut::of(keys, max(min(wanted, budget_ / request.queries), 1));
  }

 private:
  static constexpr std::int64_t kCallBytes = 32 << 20;
  static constexpr int kLeastKeys = 64;
  /// These two hold with `deterministic`.
  static constexpr std::int64_t kSequenceBytes = 1 << 20;
  static constexpr int kFixedKeys = 256;

  bool deterministic_ = false;
  int budget_ = 0;  ///< Slots for a sequence with `deterministic`, else for the call.
  int slots_ = 0;
  int columns_ = 0;
};

/// A warp merges some columns of one result. Its lanes take 4 columns each, and the more pieces
/// there are, the more lanes share the same columns.
struct Merging {
  int width_shift;  ///< 2^this lanes lie side by side.
  int parts;        ///< Warps for each result.

  static INSTRIDE_PORTABLE Merging of(int pieces, int columns) {
    const int width_shift = 5 - min(floor_log2(2 * ceil_div(pieces, 8) - 1), 4);
    return {width_shift, ((columns / 4 - 1) >> width_shift) + 1};
  }
};

/// A sequence's cut, and the running totals of those before it.
struct Placement {
  Cut cut;
  int first_slot;
  int first_tile;  ///< Counts each piece's tiles, in one lane.
  int first_part;  ///< Counts `Merging::parts` of each query, for one head.

  /// With the totals of this one sequence.
  static INSTRIDE_PORTABLE Placement after(Cut cut, int queries, const Packing& packing,
                                           const Cutter& cutter) {
    return {cut, cut.slots(queries), cut.pieces * packing.tiles(queries),
            cut.pieces > 1 ? Merging::of(cut.pieces, cutter.columns()).parts * queries : 0};
  }
};

struct alignas(16) Counts {
  int next_task, tasks, merges;
};

/// A piece's weights are exp(score - peak), and sum to `total`.
struct alignas(8) Weight {
  float peak, total;
};

/// Byte offsets in the workspace, which starts with the `Counts`. Results lie by sequence, query,
/// head and piece.
struct Layout {
  std::size_t placements, weights, values, end;

  static Layout of(const Problem& p, const Cutter& cutter) {
    const auto after = [](std::size_t start, std::size_t bytes) {
      return ceil_div<std::size_t>(start + bytes, 16) * 16;
    };
    const std::size_t results = static_cast<std::size_t>(cutter.slots()) * p.heads;
    const std::size_t weights = after(sizeof(Counts), sizeof(Placement) * p.batch);
    const std::size_t values = after(weights, results * sizeof(Weight));
    return {sizeof(Counts), weights, values,
            after(values, results * cutter.columns() * sizeof(float))};
  }
};

}  // namespace instride::attention::split
