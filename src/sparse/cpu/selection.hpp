// Walks the keys of one row, a tile at a time.
#pragma once

#include "core/threads.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse::cpu {

inline constexpr int kTileKeys = 48;

/// The keys that leave the remainder `part` when divided by `parts`.
struct Share {
  int part = 0, parts = 1;

  bool has(int key) const { return parts == 1 || key % parts == part; }

  std::int64_t first_from(std::int64_t key) const {
    return key + (part + parts - key % parts) % parts;
  }
};

/// Starts at the first tile. Invalid slots, and keys of other shares, take no place in a tile.
class Selection {
 public:
  Selection(const Slots& slots, int row, Share share = {})
      : slots_(&slots),
        row_(row),
        share_(share),
        next_(0),
        end_(slots.length(row)),
        bad_(slots.is_bad(row)) {
    advance();
  }

  Selection(const Ranges& ranges, int row, Share share = {}) : Selection(ranges.of(row), share) {
    bad_ = ranges.is_bad(row);
  }

  explicit Selection(Range keys, Share share = {})
      : share_(share), next_(share.first_from(keys.begin)), end_(keys.end) {
    advance();
  }

  bool done() const { return count_ == 0; }
  /// Whether the row's length or range is bad, or one of the slots so far.
  bool bad() const { return bad_; }
  int count() const { return count_; }
  int operator[](int place) const { return keys_[place]; }

  void advance() {
    stop_if_interrupted();
    for (count_ = 0; count_ < kTileKeys && next_ < end_;) {
      const auto next = static_cast<int>(next_);
      if (slots_ == nullptr) {
        keys_[count_++] = next;
        next_ += share_.parts;
      } else {
        const int key = slots_->key(row_, next, end_);
        if (key >= 0 && share_.has(key)) keys_[count_++] = key;
        bad_ |= key == Slots::kBad;
        ++next_;
      }
    }
  }

 private:
  const Slots* slots_ = nullptr;
  int row_ = 0;
  Share share_;
  std::int64_t next_;
  int end_;
  bool bad_ = false;
  int count_ = 0;
  int keys_[kTileKeys] = {};
};

}  // namespace instride::sparse::cpu
