// Which blocks of keys a tile visits, in which order, and which of them need a mask. Every GPU
// attention loop, producer or consumer, asks this file and nothing else.
#pragma once

#include "attention/common/schedule.hpp"

namespace instride::attention {

/// `Keys` consecutive positions. Negative ones, and those past the sequence, hold no key.
template <int Keys>
struct KeyBlock {
  int first_key;

  /// For rows that all see the keys of `seen_by_all`.
  INSTRIDE_PORTABLE bool is_unmasked(Range seen_by_all) const {
    return first_key >= seen_by_all.begin && first_key + Keys <= seen_by_all.end;
  }
};

/// Without `MayRise` the blocks come from the last keys to the first.
template <int Keys, bool MayRise = false>
class KeyBlocks {
 public:
  KeyBlocks() = default;

  INSTRIDE_PORTABLE explicit KeyBlocks(const Tile& tile, bool rises = false)
      : stride_(MayRise && rises ? Keys : -Keys),
        first_key_(tile.key_end - (stride_ > 0 ? tile.steps : 1) * Keys),
        left_(tile.steps) {}

  /// Rises from the first of `keys`.
  INSTRIDE_PORTABLE explicit KeyBlocks(Range keys)
      : stride_(Keys), first_key_(keys.begin), left_(ceil_div(keys.size(), Keys)) {
    static_assert(MayRise);
  }

  /// For a loop whose steps begin with `advance`, and do not end with it.
  static INSTRIDE_PORTABLE KeyBlocks before(const Tile& tile) {
    KeyBlocks blocks(tile);
    blocks.first_key_ = tile.key_end;
    return blocks;
  }

  INSTRIDE_PORTABLE KeyBlock<Keys> current() const { return {first_key_}; }
  INSTRIDE_PORTABLE KeyBlock<Keys> ahead(int steps) const { return {first_key_ + steps * stride_}; }

  /// The steps that have yet to `advance`.
  INSTRIDE_PORTABLE int left() const { return left_; }
  INSTRIDE_PORTABLE bool more() const { return left_ > 0; }

  INSTRIDE_PORTABLE void advance() {
    first_key_ += stride_;
    --left_;
  }

  /// Whether the current block exists, and the walk has yet to come to `keys`.
  INSTRIDE_PORTABLE bool is_short_of(Range keys) const {
    return more() && is_before(stride_ > 0 ? keys.begin - Keys + 1 : keys.end);
  }

  /// Whether it exists, and the walk has not passed `keys`.
  INSTRIDE_PORTABLE bool reaches(Range keys) const {
    return more() && is_before(stride_ > 0 ? keys.end : keys.begin - Keys + 1);
  }

 private:
  /// Below `bound` when rising, and else at it or above.
  INSTRIDE_PORTABLE bool is_before(int bound) const {
    return MayRise ? ((first_key_ - bound) ^ stride_) < 0 : first_key_ >= bound;
  }

  int stride_ = -Keys, first_key_ = 0, left_ = 0;
};

}  // namespace instride::attention
