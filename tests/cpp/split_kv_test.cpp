// How decode splits the keys of short sequences, walked on the host.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "attention/decode/shares.hpp"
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

TEST(SplitKv, SharesCoverEveryKeyOnceAndAreLevel) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return std::uniform_int_distribution<int>(low, high)(random);
    };
    const int batch = pick(1, 1 << pick(0, 7)), count = pick(1, 1 << pick(0, 11));
    const int unit = kKeyUnit * pick(1, 2), gap = 64 * pick(1, 4), columns = 4 * pick(1, 128);
    const Shares shares(count, batch, unit, gap);
    const auto draw = [&] { return pick(0, kMaxRows / batch) >> pick(0, 1) * pick(0, 24); };
    std::vector<int> lengths(batch, draw());
    if (pick(0, 2) != 0) std::ranges::generate(lengths, draw);
    int total = 0;
    for (const int keys : lengths) total += shares.rounded(keys);
    const Line line = shares.line(total, shares.rounded(std::ranges::max(lengths)));

    int offset = 0, end_share = 0, end_slot = 0, warps = 0;
    for (int b = 0; b < batch; ++b) {
      const int keys = lengths[b], rounded = shares.rounded(keys);
      const auto [first, splits, skip] = line.place(offset, rounded);
      EXPECT_GE(splits.count * splits.keys - skip, keys);
      EXPECT_LT((splits.count - 1) * splits.keys - skip, max(keys, 1));
      EXPECT_LE(splits.keys, (total + batch * gap) / count + 64);
      EXPECT_GE(first, line.is_aligned() ? end_share : end_share - 1);
      EXPECT_GE(first + b, end_slot);
      offset += line.extent(rounded);
      end_share = first + splits.count;
      end_slot = end_share + b;
      warps += splits.count > 1 ? CombineShape::of(splits.count, columns).warps : 0;
    }
    EXPECT_LE(end_share, count);
    EXPECT_LE(warps, CombineShape::most_warps(count + batch, batch, columns));
  }
}

}  // namespace
}  // namespace instride::attention::decode
