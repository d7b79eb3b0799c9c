// Which keys a query sees.
#pragma once

#include "core/portable.hpp"

namespace instride::attention {

/// No tensor has more rows in one batch entry, so sums of a few positions fit an int.
inline constexpr int kMaxRows = 1 << 29;

/// Keys kept on each side of the diagonal. `kMaxRows` is unbounded, and no side is larger.
struct Window {
  int left = kMaxRows;
  int right = kMaxRows;
  bool top_left = false;
};

/// A window laid over one sequence. Positions count from the sequence's start.
struct Mask {
  int diagonal;  ///< Query i faces key i + diagonal.
  int keys;

  static INSTRIDE_PORTABLE Mask of(const Window& window, int queries, int keys) {
    return {window.top_left ? 0 : keys - queries, keys};
  }

  /// The keys of one query. Both ends lie in [0, keys] and never fall as `query` rises.
  INSTRIDE_PORTABLE Range seen_by(const Window& window, int query) const {
    return {clamp(query + diagonal - window.left, 0, keys),
            clamp(query + diagonal + window.right + 1, 0, keys)};
  }

  /// The keys that at least one of `queries` sees.
  INSTRIDE_PORTABLE Range seen_by_any(const Window& window, Range queries) const {
    return {seen_by(window, queries.begin).begin, seen_by(window, queries.end - 1).end};
  }

  /// The keys that all of `queries` see. Its size may be negative.
  INSTRIDE_PORTABLE Range seen_by_all(const Window& window, Range queries) const {
    return {seen_by(window, queries.end - 1).begin, seen_by(window, queries.begin).end};
  }
};

}  // namespace instride::attention
