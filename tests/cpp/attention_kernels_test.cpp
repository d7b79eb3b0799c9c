// The choice of attention's kernels on made-up GPUs, from shapes far from where it tips.
#include <gtest/gtest.h>

#include <set>

#include "attention/host/kernels.hpp"
#include "attention/sm90/backward/cost.hpp"
#include "attention/sm90/forward/cost.hpp"

namespace instride::attention {
namespace {

using Names = std::vector<std::string>;

constexpr DeviceFacts kH100{0, 90, 132, 50 << 20};
constexpr const char* kReduce = "attention_bwd_reduce_dkv";
constexpr const char* kInline = "attention_bwd_inline_preprocess";
constexpr const char* kPreprocess = "attention_bwd_preprocess";
int some_memory = 0;

Problem causal(int batch, int queries, int keys, int head_size, int value_size = 0) {
  Problem p;
  p.batch = batch;
  p.heads = 32;
  p.kv_heads = 8;
  p.head_size = head_size;
  p.value_size = value_size > 0 ? value_size : head_size;
  p.queries.rows = queries;
  p.keys.rows = keys;
  p.window.right = 0;
  p.k.stride[kColumn] = p.v.stride[kColumn] = p.out.stride[kColumn] = 1;
  return p;
}

Problem paged(Problem p) {
  p.pages.table.data = &some_memory;
  return p;
}

Problem capped(Problem p) {
  p.softcap = 30;
  return p;
}

/// The parameter is the number of SMs.
class AttentionKernels : public testing::TestWithParam<int> {
 protected:
  template <class AnyProblem>
  auto choose(const AnyProblem& problem) {
    choice = {};
    const Site site{Device::cuda(), facts(), {}, forced};
    return choose_kernels(engine, problem, site, &choice);
  }

  static DeviceFacts facts() { return {0, 90, GetParam(), 50 << 20}; }

  Names forward(const Problem& p) {
    choose(p);
    return choice.kernels;
  }

  BackwardKernels choose_backward(const Problem& p) {
    BackwardProblem problem;
    problem.forward = p;
    return choose(problem);
  }

  std::string backward(const Problem& p) { return choose_backward(p).main->name; }

  /// Of the last choice.
  testing::AssertionResult declined(const std::string& kernel, const char* words) const {
    const auto entry =
        std::ranges::find(choice.declined_kernels, kernel, &Choice::Declined::kernel);
    if (entry == choice.declined_kernels.end()) return testing::AssertionFailure() << "it did not";
    return testing::AssertionResult(entry->reason.find(words) != std::string::npos)
           << entry->reason;
  }

  Engine engine = Engine::sm90;
  Names forced;
  Choice choice;
};

INSTANTIATE_TEST_SUITE_P(SmCounts, AttentionKernels, testing::Values(78, 114, 132, 144));

TEST_P(AttentionKernels, ACallTakesTheNarrowestKernelThatHoldsItsHeads) {
  struct Case {
    int head_size, value_size;
    std::string forward, backward, on_sm80;
  };
  for (const Case& c :
       std::initializer_list<Case>{{8, 64, "d64", "d64", "d64"},
                                   {65, 8, "d80", "d80", "d96"},
                                   {96, 96, "d96", "d96", "d96"},
                                   {64, 97, "d128", "d128", "d128"},
                                   {160, 128, "d192_v128", "d192_v128", "d192_v128"},
                                   {64, 160, "d160", "d160", "d256"},
                                   {161, 129, "d192", "d192_paired", "d256"},
                                   {256, 64, "d256", "d256_paired", "d256"}}) {
    Problem p = causal(4, 4096, 4096, c.head_size, c.value_size);
    p.deterministic = true;
    engine = Engine::sm90;
    EXPECT_EQ(forward(p), Names{"attention_fwd_" + c.forward});
    EXPECT_EQ(backward(p), "attention_bwd_" + c.backward);
    engine = Engine::sm80;
    EXPECT_EQ(forward(p), Names{"attention_fwd_" + c.on_sm80});
  }
  EXPECT_TRUE(declined("attention_fwd_d192_v128", "q has head size 256; the limit is 192"));
  EXPECT_EQ(forward(causal(4, 4096, 4096, 64, 512)), Names{"attention_fwd_d512_general"});
  EXPECT_EQ(backward(causal(4, 4096, 4096, 192)), "attention_bwd_d256_general");
  EXPECT_EQ(choice.kernels, (Names{kPreprocess, "attention_bwd_d256_general"}));
}

TEST_P(AttentionKernels, OptionsAndAKvCacheHaveKernelsOfTheirOwn) {
  Problem p = causal(4, 4096, 4096, 96);
  EXPECT_EQ(forward(capped(p)), Names{"attention_fwd_d128_general"});
  EXPECT_TRUE(declined("attention_fwd_d96", "softcap"));
  EXPECT_EQ(forward(paged(p)), Names{"attention_fwd_d128_kvcache"});
  EXPECT_TRUE(declined("attention_fwd_d96", "KV cache"));
  p.e4m3 = true;
  EXPECT_EQ(forward(p), Names{"attention_fwd_d128_kvcache_general"});
}

TEST_P(AttentionKernels, ShortTilesServeQueriesThatTallOnesFitBadly) {
  const auto unmasked = [&](int queries, int keys) {
    Problem p = causal(3, queries, keys, 128);
    p.heads = p.kv_heads = GetParam();
    p.window = {};
    return p;
  };
  EXPECT_EQ(forward(unmasked(189, 380)), Names{"attention_fwd_d128"});
  EXPECT_TRUE(declined("attention_fwd_d128_m128", "192 rows"));
  Problem p = unmasked(125, 1000);
  EXPECT_EQ(forward(p), Names{"attention_fwd_d128_m128"});
  p.deterministic = true;
  EXPECT_EQ(forward(p), Names{"attention_fwd_d128"});
  EXPECT_TRUE(declined("attention_fwd_d128_m128", "deterministic"));
}

TEST_P(AttentionKernels, FewQueriesOverManyKeysAreDecoded) {
  for (const Engine each : {Engine::sm90, Engine::sm80}) {
    engine = each;
    Problem p = causal(4, 1, 8192, 128);
    EXPECT_EQ(forward(p), Names{"attention_decode_d128"});
    EXPECT_EQ(forward(capped(p)), Names{"attention_decode_d128"});
    p.e4m3 = true;
    EXPECT_EQ(forward(p), Names{"attention_decode_d128_e4m3"});
    p.k.stride[kRow] = 8;
    EXPECT_EQ(forward(p), Names{"attention_decode_d256_e4m3_general"});
    EXPECT_TRUE(declined("attention_decode_d128_e4m3", "aligned"));
    p.e4m3 = false;
    p.alibi_slopes.data = &some_memory;
    EXPECT_EQ(forward(p), Names{"attention_decode_d256_general"});
  }
}

TEST_P(AttentionKernels, OnlyAServingBatchSharesItsSequencesWithDecode) {
  Problem p = causal(8, 4096, 4096, 128);
  p.queries.lengths.data = p.keys.lengths.data = &some_memory;
  EXPECT_EQ(forward(paged(p)), (Names{"attention_decode_d128", "attention_fwd_d128_kvcache"}));
  EXPECT_EQ(choose(p).decode, nullptr);
  EXPECT_TRUE(declined("attention_decode", "4096 queries"));
  EXPECT_EQ(choose(causal(4, 1, 300, 128)).decode, nullptr);
  EXPECT_TRUE(declined("attention_decode", "300 keys"));
}

TEST_P(AttentionKernels, AForcedForwardKernelRunsWhereItServes) {
  forced = {"attention_fwd_d192"};
  EXPECT_EQ(forward(causal(4, 1, 8192, 64)), forced);
  EXPECT_EQ(forward(causal(4, 1, 8192, 256)), Names{"attention_decode_d256"});
  forced = {"attention_decode_d256"};
  EXPECT_EQ(forward(causal(4, 1, 30, 64)), forced);
  EXPECT_EQ(choose(causal(4, 4096, 4096, 64)).decode, nullptr);
}

TEST_P(AttentionKernels, LongRowsAndFewQueriesAreFused) {
  EXPECT_EQ(backward(causal(2, 8192, 8192, 128)), "attention_bwd_d128_fused");
  EXPECT_EQ(choice.estimates.at(0).algorithm, "fused");
  EXPECT_EQ(backward(causal(4, 4096, 4096, 64)), "attention_bwd_d64_fused");
  EXPECT_EQ(backward(causal(1, 70, 8192, 80)), "attention_bwd_d128_fused");
}

TEST_P(AttentionKernels, ShortOrWindowedRowsAreNot) {
  EXPECT_EQ(backward(causal(16, 1024, 1024, 128)), "attention_bwd_d128");
  EXPECT_TRUE(declined("attention_bwd_d128_fused", "two passes"));
  EXPECT_EQ(choice.estimates.at(1).algorithm, "fused");
  Problem windowed = causal(2, 8192, 8192, 64);
  windowed.window.left = 127;
  EXPECT_EQ(backward(windowed), "attention_bwd_d64");
}

TEST_P(AttentionKernels, TheFusedPassServesOnlyNarrowCallsThatMayVaryAndStageNoBias) {
  forced = {"attention_bwd_d128_fused_general"};
  Problem p = causal(2, 100, 100, 128);
  EXPECT_EQ(backward(p), forced[0]);
  std::array problems{p, p, p, p};
  problems[0].deterministic = true;
  problems[1].bias = {{&some_memory, DType::float32, {0, 100, 0, 1}}};
  problems[2].value_size = 129;
  problems[3].batch = 0;
  for (const Problem& problem : problems) {
    EXPECT_FALSE(choose_backward(problem).main->has(table::kFused));
    EXPECT_EQ(choice.estimates.size(), 1U);
  }
}

TEST_P(AttentionKernels, DropoutIsFusedAtShorterLengthsAsThatHashesOnce) {
  Problem p = causal(16, 1024, 1024, 64);
  EXPECT_EQ(backward(p), "attention_bwd_d64");
  p.dropout = Dropout::of(0.1F, 1, nullptr);
  EXPECT_EQ(backward(p), "attention_bwd_d64_fused_general");
}

TEST_P(AttentionKernels, TheFusedPassPreprocessesOnlyInManyWavesOfLongWholeTiles) {
  choose_backward(causal(2, 8192, 8192, 128));
  EXPECT_EQ(choice.kernels, (Names{kInline, "attention_bwd_d128_fused"}));
  forced = {"attention_bwd_d128_fused"};
  EXPECT_FALSE(choose_backward(causal(1, 4096, 2048, 128)).inline_preprocess);
  EXPECT_FALSE(choose_backward(causal(64, 1024, 1024, 128)).inline_preprocess);
  forced.emplace_back(kInline);
  EXPECT_TRUE(choose_backward(causal(1, 4096, 100, 128)).inline_preprocess);
  EXPECT_FALSE(choose_backward(causal(1, 4096, 0, 128)).inline_preprocess);
  forced.emplace_back(kReduce);
  choose_backward(causal(2, 8192, 8192, 128));
  EXPECT_EQ(choice.kernels, (Names{kPreprocess, "attention_bwd_d128_fused", kReduce}));
}

TEST_P(AttentionKernels, TheDqPassPreprocessesTilesThatAreNeitherFewNorLong) {
  const auto does = [&](Problem p) {
    p.deterministic = true;
    return choose_backward(p).inline_preprocess;
  };
  EXPECT_FALSE(does(causal(1, 256, 256, 128)));
  EXPECT_FALSE(does(causal(512, 32768, 32768, 128)));
  Problem p = causal(512, 256, 256, 128);
  EXPECT_TRUE(does(p));
  p.out.stride[kRow] = 4;
  EXPECT_FALSE(does(p));
  EXPECT_TRUE(declined(kInline, "rows of out"));
  forced = {kPreprocess};
  EXPECT_FALSE(does(causal(512, 256, 256, 128)));
}

TEST_P(AttentionKernels, OnlyLongTilesTooFewToFillTheGpuAreSplit) {
  Problem few = causal(1, 2048, 2048, 128);
  few.kv_heads = 1;
  EXPECT_GT(choose_backward(few).splits, 1);
  EXPECT_EQ(choice.kernels.back(), kReduce);
  few.deterministic = true;
  EXPECT_GT(choose_backward(few).splits, 1);
  for (const Problem& p : {causal(16, 8192, 8192, 128), causal(1, 8192, 8192, 128),
                           causal(2, 4099, 4099, 128), causal(1, 16, 256, 128)}) {
    EXPECT_EQ(choose_backward(p).splits, 1);
  }
}

TEST_P(AttentionKernels, TheFusedWorkspaceHasTheKernelsColumnsAndNotTheCalls) {
  const auto bytes = [&](const char* kernel) {
    forced = {kernel};
    BackwardProblem problem;
    problem.forward = causal(1, 64, 64, 8);
    return workspace_bytes(choose(problem), problem, facts());
  };
  EXPECT_EQ(bytes("attention_bwd_d128_fused") - bytes("attention_bwd_d64_fused"),
            sizeof(float) * 32 * 64 * 64);
}

TEST_P(AttentionKernels, EveryShapeHasFiniteCostsAndSplitsOfBoundedSize) {
  for (const int batch : {0, 1, 3, 500}) {
    for (const int queries : {0, 1, 300, 5000, 1 << 20}) {
      for (const int keys : {0, 1, 300, 5000, 1 << 20}) {
        SCOPED_TRACE(testing::PrintToString(std::array{batch, queries, keys}));
        const auto costs =
            sm90::BackwardCosts::of(causal(batch, queries, keys, 64), false, facts());
        for (const auto& [microseconds, splits] : {costs.two_passes, costs.fused}) {
          EXPECT_TRUE(std::isfinite(microseconds));
          EXPECT_GE(splits, 1);
          // Each split has a dk and dv of its own in the workspace.
          EXPECT_LE(std::int64_t{splits - 1} * batch * 8 * keys, 1 << 20);
        }
      }
    }
  }
}

/// A row's instance is found by its sizes and traits.
TEST(KernelTable, NoTwoRowsShareANameOrAnInstance) {
  using Table = std::span<const NamedKernel>;
  for (const Table rows :
       std::initializer_list<Table>{table::kSm90Forward, table::kSm80Forward, table::kDecode,
                                    table::kSm90Mla, table::kSm90Backward, table::kSm80Backward}) {
    std::set<std::string> names;
    std::set<std::tuple<int, int, unsigned>> instances;
    for (const NamedKernel& row : rows) {
      EXPECT_TRUE(names.insert(row.name).second) << row.name;
      EXPECT_TRUE(instances.emplace(row.head_size, row.value_size, row.traits).second) << row.name;
    }
  }
}

double unmasked_cost(int batch, int queries, int keys, int rows) {
  Problem p = causal(batch, queries, keys, 128);
  p.heads = p.kv_heads = kH100.sm_count;
  p.window = {};
  return sm90::forward_cost(p, kH100, rows, 128, 1);
}

TEST(ForwardCost, CountsWavesOfEqualTiles) {
  const double one = unmasked_cost(1, 128, 1024, 128);
  EXPECT_EQ(unmasked_cost(0, 128, 1024, 128), 0);
  EXPECT_DOUBLE_EQ(unmasked_cost(1, 192, 1024, 192), one);
  EXPECT_DOUBLE_EQ(unmasked_cost(1, 129, 1024, 128), 2 * one);
  EXPECT_DOUBLE_EQ(unmasked_cost(3, 128, 1024, 128), 3 * one);
  EXPECT_DOUBLE_EQ(unmasked_cost(1, 128, 1025, 128), one + 1);
}

TEST(ForwardCost, ACausalMaskHalvesAFullGpuButNotItsLongestTile) {
  const auto share = [](Problem p) {
    const double masked = sm90::forward_cost(p, kH100, 128, 128, 1);
    p.window = {};
    return masked / sm90::forward_cost(p, kH100, 128, 128, 1);
  };
  EXPECT_NEAR(share(causal(8, 32768, 32768, 128)), 0.5, 0.05);
  Problem few = causal(1, 4096, 4096, 128);
  few.heads = few.kv_heads = 1;
  EXPECT_NEAR(share(few), 1, 0.05);
}

}  // namespace
}  // namespace instride::attention
