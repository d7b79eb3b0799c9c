// Split-KV with no plan kernel, for a batch whose sequences differ only in their keys.
//
// The sequences' keys lie end to end on a line, which is cut into equal shares, one for each tile
// that the GPU runs at once. A split is what one share holds of one sequence. If that makes no
// share longer, each sequence starts a new share. Otherwise a share may hold several (stream-K).
#pragma once

#include "attention/decode/splits.hpp"

namespace instride::attention::decode {

/// Where a sequence lies among the shares.
struct SharedSplits {
  int first_share;
  Splits splits;
  int skip;  ///< The first split is this many keys short.
};

class Line {
 public:
  INSTRIDE_PORTABLE Line(int share, int gap) : share_(share), gap_(gap) {}

  /// Whether each sequence starts a share.
  INSTRIDE_PORTABLE bool is_aligned() const { return gap_ == 0; }

  /// From one sequence to the next. Here and below, `keys` is a result of `Shares::rounded`.
  INSTRIDE_PORTABLE int extent(int keys) const {
    return is_aligned() ? ceil_div(keys, share_) * share_ : gap_ + keys;
  }

  /// `offset` adds up the extents before it.
  INSTRIDE_PORTABLE SharedSplits place(int offset, int keys) const {
    const int start = offset + gap_, first = start / share_, skip = start - first * share_;
    return {first, {ceil_div(skip + keys, share_), share_}, skip};
  }

 private:
  int share_;
  int gap_;  ///< Before each sequence: the cost of starting a task, in keys.
};

class Shares {
 public:
  /// Beyond this, walking the lengths takes each warp longer than the plan kernel takes.
  static constexpr int kMostSequences = 128;

  Shares() = default;

  /// Splits are multiples of `unit`, a power of two, and so is `gap`.
  Shares(int count, int batch, int unit, int gap)
      : count_(count),
        per_sequence_(max(count / batch, 1)),
        spare_(max(count - batch, 1)),
        batch_(batch),
        unit_(unit),
        gap_(gap) {}

  INSTRIDE_PORTABLE int count() const { return count_.value(); }

  /// A sequence without keys still needs a task, to write its rows.
  INSTRIDE_PORTABLE int rounded(int keys) const { return (max(keys, 1) + unit_ - 1) & -unit_; }

  /// From the sum and the largest of the sequences' rounded keys.
  INSTRIDE_PORTABLE Line line(int total, int longest) const {
    const auto share = [&](int keys, const Divisor& parts) {
      return max(rounded(parts.divide(keys - 1) + 1), int{Splitter::kLeastKeys});
    };
    const int streamed = share(total + batch_ * gap_, count_);
    int aligned = share(longest, per_sequence_);
    // Rounding up adds less than one share to each sequence.
    if (count() > batch_) aligned = min(aligned, share(total, spare_));
    return count() >= batch_ && aligned <= streamed ? Line(aligned, 0) : Line(streamed, gap_);
  }

 private:
  Divisor count_, per_sequence_, spare_;
  int batch_ = 0, unit_ = 0, gap_ = 0;
};

}  // namespace instride::attention::decode
