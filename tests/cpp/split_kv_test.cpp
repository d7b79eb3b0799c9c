// How decode splits the keys of short sequences, walked on the host.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "attention/decode/splits.hpp"
#include "attention/host/kernels.hpp"

namespace instride::attention::decode {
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

TEST(SplitKv, SplitsCoverTheKeysAndTheirResultsFitTheWorkspace) {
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
    p.max_decode_queries = choose_kernels(Engine::sm80, p, {}, nullptr).max_decode_queries;
    ASSERT_GT(p.max_decode_queries, 0);

    const Splitter splitter = Splitter::of(p);
    const Packing packing = Packing::of(p, max_block_m(p.head_size));
    const int split_keys =
        p.deterministic ? 0 : splitter.split_keys(demand_of(p, packing), pick(1, 1056));
    int slots = 0;
    for (int b = 0; b < p.batch; ++b) {
      const Request request = Request::of(p, b);
      const Splits splits = splitter.split(request, split_keys);
      EXPECT_GE(splits.count * splits.keys, request.keys.size());
      EXPECT_LT((splits.count - 1) * splits.keys, max(request.keys.size(), 1));
      if (splits.count > 1) slots += splits.count * request.queries;
    }
    EXPECT_LE(slots, splitter.slots());
  }
}

}  // namespace
}  // namespace instride::attention::decode
