// Split-KV: how the keys of sequences with few queries are split, and where the splits' results
// lie.
#pragma once

#include "attention/common/problem.hpp"
#include "core/carver.hpp"

namespace instride::attention::decode {

inline constexpr int kMaxHeadSize = 256;
/// A split is a multiple of this many keys, so only a sequence's last step is short.
inline constexpr int kKeyUnit = 32;

/// The rows of the tallest tile that a warp's registers allow.
constexpr int max_block_m(int head_size) { return head_size <= 128 ? 32 : 16; }

/// A tile's rows are 2^query_shift queries times 2^head_shift heads of one KV head. As in
/// `Schedule`, a pack is one such set of heads.
struct Packing {
  int head_shift, query_shift;
  int group;
  Divisor group_packs, packs;

  static Packing of(const Problem& p, int block_m) {
    const int group = p.heads / p.kv_heads;
    const int row_shift = floor_log2(block_m);
    int head_shift = 0;
    while (head_shift < row_shift && 1 << head_shift < group) ++head_shift;
    const int group_packs = ceil_div(group, 1 << head_shift);
    return {head_shift, row_shift - head_shift, group, Divisor(group_packs),
            Divisor(group_packs * p.kv_heads)};
  }

  INSTRIDE_PORTABLE int tiles(int queries) const { return ((queries - 1) >> query_shift) + 1; }
};

/// What a sequence asks of decode. One that is the main kernel's has no queries and no keys.
struct Request {
  int queries = 0, query_outer = 0, key_outer = 0;
  Mask mask{};
  Range keys;  ///< That some query sees.

  static INSTRIDE_PORTABLE Request of(const Problem& p, int batch) {
    const Sequence queries = p.queries.sequence(batch);
    const Sequence keys = p.keys.sequence(batch);
    if (queries.length == 0 || queries.length > p.max_decode_queries) return {};
    const Mask mask = Mask::of(p.window, queries.length, keys.length);
    return {queries.length, queries.outer, keys.outer, mask,
            mask.seen_by_any(p.window, {0, queries.length})};
  }
};

/// A sequence's splits, of `keys` each but for the last.
struct Splits {
  int count, keys;

  /// Into equal ones, no more than `most`.
  static INSTRIDE_PORTABLE Splits of(int keys, int most) {
    if (keys == 0) return {1, 0};
    const int each = ceil_div(ceil_div(keys, most), kKeyUnit) * kKeyUnit;
    return {ceil_div(keys, each), each};
  }

  INSTRIDE_PORTABLE int slots(int queries) const { return count > 1 ? count * queries : 0; }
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

/// Chooses the splits, so that their results fit. A slot holds those of one query and one split,
/// for all heads. A sequence of one split takes none.
class Splitter {
 public:
  static constexpr int kLeastKeys = 64;

  static Splitter of(const Problem& p) {
    Splitter c;
    c.deterministic_ = p.deterministic;
    c.columns_ = ceil_div(p.value_size, 4) * 4;
    const std::int64_t slot_bytes = std::int64_t{4} * p.heads * (c.columns_ + 2);
    // A split of MLA has many wide heads.
    const bool is_mla = p.head_size > kMaxHeadSize;
    const std::int64_t call_bytes = is_mla ? 2 * kCallBytes : kCallBytes;
    c.fixed_keys_ = is_mla ? 4 * kFixedKeys : kFixedKeys;
    c.budget_ =
        static_cast<int>(p.deterministic ? clamp<std::int64_t>(kSequenceBytes / slot_bytes, 16, 512)
                                         : call_bytes / slot_bytes);
    const int queries = min(p.max_decode_queries, p.queries.rows);
    const int keys = min(p.keys.rows, p.window.left + p.window.right + queries);
    const int splits = ceil_div(keys, p.deterministic ? c.fixed_keys_ : kLeastKeys);
    // Stream-K can cut a sequence once more.
    const int most_splits = splits + (p.deterministic ? 0 : 1);
    const std::int64_t rows = min(std::int64_t{queries} * p.batch, p.queries.total_rows(p.batch));
    const std::int64_t room = std::int64_t{c.budget_} * (p.deterministic ? p.batch : 1);
    c.slots_ =
        splits > 1
            ? static_cast<int>(min<std::int64_t>(min<std::int64_t>(rows, kMaxRows) * most_splits,
                                                 min<std::int64_t>(room, kMaxRows)))
            : 0;
    return c;
  }

  /// Enough, unless sequences overlap.
  INSTRIDE_PORTABLE int slots() const { return slots_; }
  /// Of a head's result in a slot.
  INSTRIDE_PORTABLE int columns() const { return columns_; }

  /// The longest split to allow, if `wave_tiles` tiles of each pack run at once. Not for
  /// `deterministic`.
  INSTRIDE_PORTABLE int split_keys(const Demand& demand, int wave_tiles) const {
    const auto budget = static_cast<float>(budget_);
    const auto places = static_cast<float>(wave_tiles);
    // Splits of like lengths run best all at once. Others must be short, to level the finish.
    const auto longest = static_cast<float>(demand.longest);
    const float share = demand.tile_keys / places;
    float keys = max(share / 3, min(share, 256.0F));
    if (demand.tiles > 0 && demand.tiles <= places &&
        longest * demand.tiles <= 1.125F * demand.tile_keys) {
      keys =
          static_cast<float>(ceil_div(demand.longest, wave_tiles / static_cast<int>(demand.tiles)));
    }
    // Rounding up adds less than one split to a sequence, which at most doubles its count.
    const float whole_slots = max(max(budget / 2, budget - demand.queries), 0.5F);
    keys = max(keys, demand.query_keys / whole_slots + 1);
    return max(static_cast<int>(min(keys, float{kMaxRows})), int{kLeastKeys});
  }

  /// With `deterministic`, a function of the request alone.
  INSTRIDE_PORTABLE Splits split(const Request& request, int split_keys) const {
    const int keys = request.keys.size();
    if (keys == 0) return Splits::of(0, 1);
    const int wanted = ceil_div(keys, deterministic_ ? fixed_keys_ : split_keys);
    return Splits::of(keys, max(min(wanted, budget_ / request.queries), 1));
  }

 private:
  static constexpr std::int64_t kCallBytes = 32 << 20;
  /// These two hold with `deterministic`.
  static constexpr std::int64_t kSequenceBytes = 1 << 20;
  static constexpr int kFixedKeys = 256;

  bool deterministic_ = false;
  int budget_ = 0;      ///< Slots for a sequence with `deterministic`, else for the call.
  int fixed_keys_ = 0;  ///< The shortest split with `deterministic`.
  int slots_ = 0;
  int columns_ = 0;
};

/// A warp combines some columns of one result. Its lanes take 4 columns each, and the more splits
/// there are, the more lanes share the same columns.
struct CombineShape {
  int width_shift;  ///< 2^this lanes lie side by side.
  int warps;        ///< For each result.

  static INSTRIDE_PORTABLE CombineShape of(int splits, int columns) {
    const int width_shift = 5 - min(floor_log2(2 * ceil_div(splits, 8) - 1), 4);
    return {width_shift, ((columns / 4 - 1) >> width_shift) + 1};
  }

  /// A bound on the sum of `warps` over `sequences` that have `splits` in all.
  static int most_warps(int splits, int sequences, int columns) {
    return ceil_div(columns, 128) * (ceil_div(splits, 4) + sequences);
  }
};

/// A sequence's splits, and the running totals of those before it.
struct Placement {
  Splits splits;
  int first_slot;
  int first_tile;  ///< Counts each split's tiles, in one pack.
  int first_warp;  ///< Counts `CombineShape::warps` of each query, for one head.

  /// With the totals of this one sequence.
  static INSTRIDE_PORTABLE Placement after(Splits splits, int queries, const Packing& packing,
                                           const Splitter& splitter) {
    return {
        splits, splits.slots(queries), splits.count * packing.tiles(queries),
        splits.count > 1 ? CombineShape::of(splits.count, splitter.columns()).warps * queries : 0};
  }
};

struct alignas(16) Counts {
  int next_task, tasks, combines;
};

/// A split's P is exp(logit - row_max), and adds up to `row_sum`.
struct alignas(8) MaxSum {
  float row_max, row_sum;
};

/// The workspace. Results lie by sequence, query, head and split.
struct Scratch {
  Counts* counts;
  Placement* placements;
  MaxSum* max_sums;
  float* partial_out;  ///< Not yet divided by the row sum.
  std::size_t bytes;

  static Scratch carve(const Problem& p, void* workspace) {
    const Splitter splitter = Splitter::of(p);
    const std::size_t results = static_cast<std::size_t>(splitter.slots()) * p.heads;
    Carver carver(workspace);
    return {carver.array<Counts>(1), carver.array<Placement>(p.batch),
            carver.array<MaxSum>(results), carver.array<float>(results * splitter.columns()),
            carver.bytes()};
  }
};

}  // namespace instride::attention::decode
