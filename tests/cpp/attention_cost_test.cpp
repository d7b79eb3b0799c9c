// The Hopper engine's choices of tiles and algorithms, from shapes far from where they tip.
#include <gtest/gtest.h>

#include "attention/sm90/backward/cost.hpp"
#include "attention/sm90/forward/cost.hpp"

namespace instride::attention::sm90 {
namespace {

constexpr DeviceFacts kHopper{0, 90, 132, 50 << 20};

BackwardProblem causal(int batch, int queries, int keys, int head_size) {
  BackwardProblem problem;
  Problem& p = problem.forward;
  p.batch = batch;
  p.heads = 32;
  p.kv_heads = 8;
  p.head_size = p.value_size = head_size;
  p.queries.rows = queries;
  p.keys.rows = keys;
  p.window.right = 0;
  return problem;
}

bool fuses(const BackwardProblem& problem) {
  return BackwardCosts::of(problem, kHopper).prefer_fused();
}

TEST(BackwardCosts, LongRowsAndFewQueriesAreFused) {
  EXPECT_TRUE(fuses(causal(2, 8192, 8192, 128)));
  EXPECT_TRUE(fuses(causal(4, 4096, 4096, 64)));
  EXPECT_TRUE(fuses(causal(1, 70, 8192, 128)));
}

TEST(BackwardCosts, ShortOrWindowedRowsAreNot) {
  EXPECT_FALSE(fuses(causal(16, 1024, 1024, 128)));
  EXPECT_FALSE(fuses(causal(0, 0, 0, 128)));
  BackwardProblem windowed = causal(2, 8192, 8192, 64);
  windowed.forward.window.left = 127;
  EXPECT_FALSE(fuses(windowed));
}

TEST(BackwardCosts, TheFusedPassServesOnlyNarrowCallsThatMayVaryAndStageNoBias) {
  std::array<BackwardProblem, 3> problems;
  problems.fill(causal(2, 8192, 8192, 128));
  problems[0].forward.deterministic = true;
  problems[1].forward.bias = {.data = &problems, .query = 8192, .key = 1};
  problems[2].forward.value_size = 129;
  for (const BackwardProblem& problem : problems) {
    EXPECT_FALSE(BackwardCosts::of(problem, kHopper).fused);
  }
}

TEST(BackwardCosts, DropoutIsFusedAtShorterLengthsAsThatHashesOnce) {
  BackwardProblem problem = causal(16, 1024, 1024, 64);
  EXPECT_FALSE(fuses(problem));
  problem.forward.dropout = Dropout::of(0.1F, 1, nullptr);
  EXPECT_TRUE(fuses(problem));
}

TEST(BackwardCosts, TheFusedPassDoesItsChoresOnlyInManyWavesOfLongRows) {
  const auto does = [](int batch, int length) {
    return BackwardCosts::of(causal(batch, length, length, 128), kHopper).fused_does_chores;
  };
  EXPECT_TRUE(does(2, 8192));
  EXPECT_FALSE(does(1, 4096));
  EXPECT_FALSE(does(64, 1024));
  BackwardProblem cut = causal(1, 7000, 7000, 128);
  cut.forward.window = {};
  EXPECT_GT(BackwardCosts::of(cut, kHopper).fused.value().parts, 1);
  EXPECT_FALSE(BackwardCosts::of(cut, kHopper).fused_does_chores);
}

TEST(BackwardCosts, OnlyLongTilesTooFewToFillTheCardAreCut) {
  const auto parts = [](const BackwardProblem& problem) {
    return BackwardCosts::of(problem, kHopper).chosen().parts;
  };
  BackwardProblem few = causal(1, 2048, 2048, 128);
  few.forward.kv_heads = 1;
  EXPECT_GT(parts(few), 1);
  few.forward.deterministic = true;
  EXPECT_GT(parts(few), 1);
  EXPECT_EQ(parts(causal(16, 8192, 8192, 128)), 1);
  EXPECT_EQ(parts(causal(1, 8192, 8192, 128)), 1);
  EXPECT_EQ(parts(causal(2, 4099, 4099, 128)), 1);
  EXPECT_EQ(parts(causal(1, 16, 256, 128)), 1);
}

TEST(BackwardCosts, EveryShapeHasFiniteCostsAndPartsOfBoundedSize) {
  for (const int batch : {0, 1, 3, 500}) {
    for (const int queries : {0, 1, 300, 5000, 1 << 20}) {
      for (const int keys : {0, 1, 300, 5000, 1 << 20}) {
        SCOPED_TRACE(testing::PrintToString(std::array{batch, queries, keys}));
        const BackwardCosts costs = BackwardCosts::of(causal(batch, queries, keys, 64), kHopper);
        for (const auto& [microseconds, parts] : {costs.two_passes, costs.fused.value()}) {
          EXPECT_TRUE(std::isfinite(microseconds));
          EXPECT_GE(microseconds, costs.chosen().microseconds);
          EXPECT_GE(parts, 1);
          // Each part has a dk and dv of its own in the workspace.
          EXPECT_LE(std::int64_t{parts - 1} * batch * 8 * keys, 1 << 20);
        }
      }
    }
  }
}

TEST(BackwardCosts, ManyShortTilesAreNeitherFewNorLong) {
  const auto holds = [](int batch, int length) {
    return BackwardCosts::of(causal(batch, length, length, 128), kHopper).many_short_tiles;
  };
  EXPECT_TRUE(holds(512, 256));
  EXPECT_FALSE(holds(1, 256));
  EXPECT_FALSE(holds(512, 32768));
}

double unmasked_cost(int batch, int queries, int keys, int rows) {
  Problem p = causal(batch, queries, keys, 128).forward;
  p.heads = p.kv_heads = kHopper.sm_count;
  p.window = {};
  return forward_cost(p, kHopper, rows, 128, 1);
}

TEST(ForwardCost, CountsWavesOfEqualTiles) {
  const double one = unmasked_cost(1, 128, 1024, 128);
  EXPECT_EQ(unmasked_cost(0, 128, 1024, 128), 0);
  EXPECT_DOUBLE_EQ(unmasked_cost(1, 192, 1024, 192), one);
  EXPECT_DOUBLE_EQ(unmasked_cost(1, 129, 1024, 128), 2 * one);
  EXPECT_DOUBLE_EQ(unmasked_cost(3, 128, 1024, 128), 3 * one);
  EXPECT_DOUBLE_EQ(unmasked_cost(1, 128, 1025, 128), one + 1);
}

TEST(ForwardCost, ACausalMaskHalvesAFullCardButNotItsLongestTile) {
  const auto share = [](Problem p) {
    const double masked = forward_cost(p, kHopper, 128, 128, 1);
    p.window = {};
    return masked / forward_cost(p, kHopper, 128, 128, 1);
  };
  EXPECT_NEAR(share(causal(8, 32768, 32768, 128).forward), 0.5, 0.05);
  Problem few = causal(1, 4096, 4096, 128).forward;
  few.heads = few.kv_heads = 1;
  EXPECT_NEAR(share(few), 1, 0.05);
}

}  // namespace
}  // namespace instride::attention::sm90
