// The index arithmetic of `gemm_stream_k`.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "gemm/decode/sm90/stream_k/layout.hpp"

namespace instride::gemm::stream_k {
namespace {

struct Taken {
  int block;
  Segment segment;
};

TEST(StreamK, EachStepIsTakenOnceAndATilesLastBlockKnowsItsPartners) {
  int shared = 0;
  for (unsigned seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](unsigned most) { return static_cast<int>(random() % most) + 1; };
    const int blocks = up_to(140), steps = up_to(seed % 2 == 0 ? 12 : 300);
    const int tiles = up_to(seed % 3 == 0 ? 9 : 500) - 1;
    const Sharing sharing = Sharing::of(steps, blocks, up_to(64));

    std::map<int, std::vector<Taken>> by_tile;
    for (int block = 0; block < blocks; ++block) {
      Shares shares(tiles, sharing, block);
      int passed_on = 0, waited = 0;
      for (Segment own = shares.next(); own.tile >= 0; own = shares.next()) {
        by_tile[own.tile].push_back({block, own});
        // A block has room for one tile's accumulators, and they must not wait on a wait.
        if (own.steps.end < steps) {
          ASSERT_EQ(passed_on++ + waited, 0);
        }
        waited += own.partners;
      }
    }

    ASSERT_EQ(std::ssize(by_tile), tiles);
    for (const auto& [tile, all] : by_tile) {
      int end = 0, block = all.front().block;
      for (const Taken& taken : all) {
        ASSERT_EQ(taken.block, block++);
        ASSERT_EQ(taken.segment.steps.begin, end);
        ASSERT_GT(taken.segment.steps.end, end);
        end = taken.segment.steps.end;
      }
      ASSERT_LT(tile, tiles);
      ASSERT_EQ(end, steps);
      ASSERT_EQ(all.back().segment.partners, std::ssize(all) - 1);
      // The host asks for no workspace unless sharing saves steps.
      ASSERT_TRUE(all.size() == 1 || sharing.saved_steps(tiles) > 0);
      shared += all.size() > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(shared, 10000);
}

TEST(StreamK, InEveryLayoutEachLineHasOneQuad) {
  for (const int line_bits : {0, 4, 8, 16, 32}) {
    const Boxes boxes{line_bits};
    std::set<int> lines;
    for (int quad = 0; quad < 8 * kConsumerWarps; ++quad) {
      lines.insert({boxes.first_line(quad), boxes.first_line(quad) + boxes.line_step()});
    }
    EXPECT_EQ(std::ssize(lines), kLines) << line_bits;
    EXPECT_EQ(*lines.rbegin(), kLines - 1) << line_bits;
  }
}

}  // namespace
}  // namespace instride::gemm::stream_k
