// Which results a bad offset or length governs, and so are NaN. Only the device sees those values.
//
// A sequence is spoiled if one of its offsets lies outside the tensor, if it has a row that falling
// offsets give to another sequence too, or if one of its lengths lies outside its rows. A sequence
// without queries is an idle slot, whatever its keys' side holds.
#pragma once

#include "attention/common/schedule.hpp"

// These loops are cold, and stand in many kernels.
#ifdef __CUDA_ARCH__
#define INSTRIDE_ROLLED _Pragma("unroll 1")
#else
#define INSTRIDE_ROLLED
#endif

namespace instride::attention {

class Faults {
 public:
  /// Whether the problem has offsets or lengths at all.
  static INSTRIDE_PORTABLE bool are_possible(const Problem& p) {
    return p.queries.varlen() || p.queries.lengths.data != nullptr ||
           p.keys.lengths.data != nullptr;
  }

  /// Looks at every `step`-th sequence from `first`. Valid calls need nothing else from this file.
  static INSTRIDE_PORTABLE bool any_among(const Problem& p, int first, int step) {
    bool any = false;
    INSTRIDE_ROLLED
    for (int index = first; index < p.batch && are_possible(p); index += step) {
      const Checked queries = check(p.queries, index), keys = check(p.keys, index);
      any |= !queries.valid_offsets || !keys.valid_offsets || !queries.valid_length ||
             (!keys.valid_length && !queries.is_empty);
    }
    return any;
  }

  /// Reads every offset.
  static INSTRIDE_PORTABLE Faults of(const Problem& p) {
    Faults faults;
    faults.shared_queries_ = shared_rows(p.queries, p.batch);
    faults.shared_keys_ = shared_rows(p.keys, p.batch);
    return faults;
  }

  INSTRIDE_PORTABLE bool spoils(const Problem& p, int index) const {
    return !owns_rows(p.queries, shared_queries_, index) || !has_valid_lengths(p, index) ||
           (p.queries.sequence(index).length > 0 && !owns_rows(p.keys, shared_keys_, index));
  }

  /// Calls `fill(gap, is_nan)` for the rows of a result, laid out as the keys or as the queries,
  /// that no sound sequence computes. No row is both NaN and not.
  template <class Fill>
  INSTRIDE_PORTABLE void for_each_gap(const Problem& p, bool of_keys, const Fill& fill) const {
    const Side& side = of_keys ? p.keys : p.queries;
    const Range shared = of_keys ? shared_keys_ : shared_queries_;
    INSTRIDE_ROLLED
    for (int index = 0; index < p.batch + (side.varlen() ? 2 : 0); ++index) {
      const Gap unused = Gap::of(side, p.batch, index);
      int nan_end = 0;
      if (index >= p.batch) {
        nan_end = overlap(unused.rows, shared) ? unused.rows.end : 0;
      } else if (!owns_rows(side, shared, index)) {
        nan_end = unused.rows.end;
      } else if (spoils(p, index)) {
        nan_end = side.has_valid_length(index) ? unused.rows.begin : unused.rows.end;
      }
      const Range nans{index >= p.batch ? unused.rows.begin : 0, nan_end};
      const Range zeros{max(unused.rows.begin, nan_end), unused.rows.end};
      INSTRIDE_ROLLED
      for (int is_nan = 0; is_nan < 2; ++is_nan) {
        fill(Gap{unused.outer, is_nan != 0 ? nans : zeros}, is_nan != 0);
      }
    }
  }

  /// Calls `spoil(gradient, index)` for every `step`-th element from `first` of what spoiled
  /// sequences add to in dsinks and dbias.
  template <class Spoil>
  INSTRIDE_PORTABLE void for_each_reduced(const Problem& p, const Operand& dsinks,
                                          const Bias& dbias, std::int64_t first, std::int64_t step,
                                          const Spoil& spoil) const {
    const std::int64_t keys = dbias.last_key + 1, matrix = keys * (dbias.last_query + 1);
    const std::int64_t entries =
        !dbias.present() ? 0 : matrix * (dbias.stride[kHead] != 0 ? p.heads : 1);
    INSTRIDE_ROLLED
    for (int index = 0; index < p.batch; ++index) {
      if (!spoils(p, index)) continue;
      INSTRIDE_ROLLED
      for (std::int64_t head = first; head < p.heads && dsinks.present(); head += step) {
        spoil(dsinks, head * dsinks.stride[kHead]);
      }
      INSTRIDE_ROLLED
      for (std::int64_t i = first; i < entries; i += step) {
        spoil(dbias, index * dbias.stride[kBatch] + i / matrix * dbias.stride[kHead] +
                         i % matrix / keys * dbias.stride[kQuery] + i % keys * dbias.stride[kKey]);
      }
      if (dbias.stride[kBatch] == 0) return;
    }
  }

 private:
  struct Checked {
    bool valid_offsets, valid_length, is_empty;  ///< The last two hold under valid offsets.
  };

  /// It reads each value once: every call runs this, before its code is in any cache.
  static INSTRIDE_PORTABLE Checked check(const Side& side, int index) {
    std::int64_t begin = 0, end = side.rows;
    if (side.varlen()) begin = side.offsets.read(index), end = side.offsets.read(index + 1);
    const bool valid_offsets = 0 <= begin && begin <= end && end <= side.rows;
    const std::int64_t span = valid_offsets ? end - begin : 0;
    const std::int64_t length = side.lengths.data != nullptr ? side.lengths.read(index) : span;
    return {valid_offsets, 0 <= length && length <= span, length == 0};
  }

  static INSTRIDE_PORTABLE bool overlap(Range a, Range b) {
    return a.begin < b.end && b.begin < a.end;
  }

  static INSTRIDE_PORTABLE bool has_valid_lengths(const Problem& p, int index) {
    return p.queries.has_valid_length(index) &&
           (p.keys.has_valid_length(index) || p.queries.sequence(index).length == 0);
  }

  /// Spans every fall of the offsets.
  static INSTRIDE_PORTABLE Range shared_rows(const Side& side, int batch) {
    Range rows{side.rows, 0};
    if (!side.varlen()) return rows;
    if (side.offsets.read(0) > side.rows) return {0, side.rows};
    INSTRIDE_ROLLED
    for (int index = 0; index < batch; ++index) {
      const int begin = side.offset(index), end = side.offset(index + 1);
      if (end < begin) rows = {min(rows.begin, end), max(rows.end, begin)};
    }
    return rows;
  }

  static INSTRIDE_PORTABLE bool owns_rows(const Side& side, Range shared, int index) {
    return !side.varlen() || (side.has_valid_offsets(index) &&
                              !overlap({side.offset(index), side.offset(index + 1)}, shared));
  }

  Range shared_queries_, shared_keys_;
};

}  // namespace instride::attention

#undef INSTRIDE_ROLLED
