// The Hopper engine's choice of backward algorithm, and the addresses of the fused pass's sums.
#include "attention/sm90/backward_cost.hpp"

#include <gtest/gtest.h>

#include <set>

#include "attention/sm90/dq_sums.hpp"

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

TEST(BackwardCosts, TheFusedPassServesOnlyPlainNarrowCallsThatMayVary) {
  std::array<BackwardProblem, 3> problems;
  problems.fill(causal(2, 8192, 8192, 128));
  problems[0].forward.deterministic = true;
  problems[1].forward.softcap = 30;
  problems[2].forward.value_size = 129;
  for (const BackwardProblem& problem : problems) {
    EXPECT_FALSE(BackwardCosts::of(problem, kHopper).fused);
  }
}

TEST(DqSums, PackedSequencesShareNoBlock) {
  const std::array offsets{3, 3, 67, 68, 200, 256, 321};
  Problem p = causal(offsets.size() - 1, offsets.back(), 0, 64).forward;
  p.heads = 2;
  p.queries.offsets = {offsets.data(), 1, false};
  std::vector<float> memory(DqSums::of(p, nullptr).count(p.heads));
  const DqSums sums = DqSums::of(p, memory.data());
  std::set<float*> blocks;
  for (int job = 0; job < p.heads * p.batch; ++job) {
    const Sequence sequence = p.queries.sequence(job % p.batch);
    for (int behind = 0; behind < sequence.length; behind += DqSums::kQueries) {
      float* block =
          sums.block(job / p.batch, sums.first_block(job % p.batch, sequence.outer), behind);
      EXPECT_TRUE(blocks.insert(block).second);
      EXPECT_LT(block, memory.data() + memory.size());
    }
  }
}

}  // namespace
}  // namespace instride::attention::sm90
