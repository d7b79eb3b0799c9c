// How the keys of short sequences are cut, walked on the host.
#include "attention/decode/decode.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace instride::attention::split {
namespace {

Demand demand_of(const Problem& p, const Packing& packing) {
  Demand demand{};
  for (int b = 0; b < p.batch; ++b) {
    const Request request = Request::of(p, b);
    if (request.keys.size() == 0) continue;
    const auto keys = static_cast<float>(request.keys.size());
    const auto tiles = static_cast<float>(packing.tiles(request.queries));
    const auto queries = static_cast<float>(request.queries);
    demand = {demand.tiles + tiles, demand.queries + queries, demand.tile_keys + tiles * keys,
              demand.query_keys + queries * keys, max(demand.longest, request.keys.size())};
  }
  return demand;
}

TEST(Split, PiecesCoverTheKeysAndTheirResultsFitTheWorkspace) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return std::uniform_int_distribution<int>(low, high)(random);
    };
    Problem p;
    p.batch = pick(1, 1 << pick(0, 9));
    p.kv_heads = pick(1, 8);
    p.heads = p.kv_heads * pick(1, 16);
    p.head_size = p.value_size = 8 * pick(1, 32);
    p.deterministic = pick(0, 1) == 1;
    p.e4m3 = true;
    p.keys.rows = 1 << pick(4, 20);
    std::vector<int> offsets{0}, lengths;
    for (int b = 0; b < p.batch; ++b) {
      offsets.push_back(offsets.back() + pick(0, 1 << pick(0, 6)));
      lengths.push_back(pick(0, p.keys.rows) >> pick(0, 1) * pick(0, 8));
    }
    p.queries = {{offsets.data(), 1}, {}, offsets.back() + 1};
    p.keys.lengths = {lengths.data(), 1};
    p.most_split_queries = most_split_queries(p);
    ASSERT_GT(p.most_split_queries, 0);

    const Cutter cutter = Cutter::of(p);
    const Packing packing = Packing::of(p, most_slabs(p.head_size));
    const int piece_keys =
        p.deterministic ? 0 : cutter.piece_keys(demand_of(p, packing), pick(1, 1056));
    int slots = 0;
    for (int b = 0; b < p.batch; ++b) {
      const Request request = Request::of(p, b);
      const Cut cut = cutter.cut(request, piece_keys);
      EXPECT_GE(cut.pieces * cut.keys, request.keys.size());
      EXPECT_LT((cut.pieces - 1) * cut.keys, max(request.keys.size(), 1));
      if (cut.pieces > 1) slots += cut.pieces * request.queries;
    }
    EXPECT_LE(slots, cutter.slots());
  }
}

TEST(Split, APaddedTrainingBatchIsLeftWhole) {
  const std::vector<int> lengths(8, 4000);
  Problem p;
  p.batch = p.kv_heads = 8;
  p.heads = 32;
  p.head_size = p.value_size = 128;
  p.queries = p.keys = {{}, {lengths.data(), 1}, 4096};
  EXPECT_EQ(most_split_queries(p), 0);
}

}  // namespace
}  // namespace instride::attention::split
