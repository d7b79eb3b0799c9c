// Mask ranges against the definition, key by key.
#include "attention/common/mask.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace instride::attention {
namespace {

std::vector<Window> windows() {
  std::vector<Window> all;
  for (const int left : {0, 1, 3, 20, kMaxRows}) {
    for (const int right : {0, 2, 20, kMaxRows}) {
      all.push_back({left, right, false});
      all.push_back({left, right, true});
    }
  }
  return all;
}

bool sees(const Window& window, int queries, int keys, int query, int key) {
  const std::int64_t facing = std::int64_t{query} + (window.top_left ? 0 : keys - queries);
  return facing - window.left <= key && key <= facing + window.right;
}

bool holds(Range range, int position) { return range.begin <= position && position < range.end; }

void expect_ranges(const Window& window, int queries, int keys, Range rows) {
  const Mask mask = Mask::of(window, queries, keys);
  for (int key = -1; key <= keys; ++key) {
    int seers = 0;
    for (int query = rows.begin; query < rows.end; ++query) {
      const bool seen = holds({0, keys}, key) && sees(window, queries, keys, query, key);
      ASSERT_EQ(holds(mask.seen_by(window, query), key), seen) << query << " on key " << key;
      seers += seen ? 1 : 0;
    }
    ASSERT_EQ(holds(mask.seen_by_any(window, rows), key), seers > 0) << "key " << key;
    ASSERT_EQ(holds(mask.seen_by_all(window, rows), key), seers == rows.size()) << "key " << key;
  }
}

TEST(Mask, AgreesWithBruteForce) {
  for (const Window& window : windows()) {
    for (int queries = 1; queries <= 8; ++queries) {
      for (int keys = 0; keys <= 8; ++keys) {
        for (int begin = 0; begin < queries; ++begin) {
          for (int end = begin + 1; end <= queries; ++end) {
            ASSERT_NO_FATAL_FAILURE(expect_ranges(window, queries, keys, {begin, end}))
                << "window " << window.left << ", " << window.right << ", " << window.top_left
                << "; rows " << begin << " to " << end << " of " << queries << " by " << keys;
          }
        }
      }
    }
  }
}

TEST(Mask, HoldsAtTheLargestLengths) {
  for (const Window& window : windows()) {
    for (const int queries : {1, kMaxRows}) {
      for (const int keys : {1, kMaxRows}) {
        for (const int query : {0, queries - 1}) {
          const Range seen = Mask::of(window, queries, keys).seen_by(window, query);
          for (const int key : {0, keys / 2, keys - 1}) {
            EXPECT_EQ(holds(seen, key), sees(window, queries, keys, query, key));
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace instride::attention
