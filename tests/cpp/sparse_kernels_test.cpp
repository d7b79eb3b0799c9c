// Which named kernels serve sparse calls on made-up GPUs, and why the others decline.
#include <gtest/gtest.h>

#include "sparse/host/kernels.hpp"
#include "sparse/host/lower.hpp"

namespace instride::test {
namespace {

using Names = std::vector<std::string>;

constexpr std::array kTargets{80, 90};
constexpr int kMiB = 1 << 20;

/// bfloat16 calls with no memory.
class SparseKernels : public testing::Test {
 protected:
  Tensor compact(std::initializer_list<std::int64_t> shape, DType dtype = DType::bfloat16) const {
    return Tensor::compact(nullptr, dtype, site.device, shape);
  }

  SparseAttentionTensors attention(int heads, int d, int rows = 7, int keys = 50,
                                   int slots = 5) const {
    return {compact({rows, heads, d}), compact({keys, d}), compact({rows, slots}, DType::int32),
            compact({rows, heads, 512})};
  }

  Indexer indexer(int heads, DType dtype = DType::bfloat16) const {
    return {compact({7, heads, 128}, dtype), compact({50, 128}, dtype), compact({7, heads})};
  }

  template <class... Tensors>
  Names kernels(const Tensors&... tensors) {
    auto problem = sparse::lower(description, tensors...);
    const sparse::Support& support = **sparse::choose(site, description, &problem, nullptr);
    choice = {};
    const auto chosen = sparse::Kernels<decltype(problem)>::choose(support, problem, site, &choice);
    choice.workspace_bytes = chosen.workspace_bytes(problem, site.facts);
    return choice.kernels;
  }

  Names backward(const SparseAttentionTensors& t) {
    return kernels(t, SparseAttentionGradients{t.out, t.q, t.kv});
  }

  /// In the last call.
  std::string reason_of(const std::string& kernel) const {
    const auto found =
        std::ranges::find(choice.declined_kernels, kernel, &Choice::Declined::kernel);
    return found != choice.declined_kernels.end() ? found->reason : "";
  }

  void force(Names names) {
    forced_ = std::move(names);
    site.forced_kernels = forced_;
  }

  Site site{Device::cuda(), {0, 90, 132, 50 * kMiB}, {kTargets, {}}};
  SparseDescription description{site.device};
  Choice choice;

 private:
  Names forced_;
};

TEST_F(SparseKernels, AttentionGoesByHeadsAndHeadSizeWhateverTheSmCount) {
  struct Case {
    int capability, heads, d;
    const char *forward, *backward;
  };
  constexpr Case kCases[] = {
      {90, 16, 512, "sparse_fwd_mma_h16", "sparse_bwd_h16_d512"},
      {90, 1, 576, "sparse_fwd_mma_h16", "sparse_bwd_h16_d576"},
      {90, 17, 512, "sparse_fwd_h32_d512", "sparse_bwd_h32_d512"},
      {90, 32, 576, "sparse_fwd_h32_d576", "sparse_bwd_h32_d576"},
      {90, 33, 512, "sparse_fwd_h64_d512", "sparse_bwd_h64_d512"},
      {90, 130, 576, "sparse_fwd_h64_d576", "sparse_bwd_h64_d576"},
      {80, 16, 576, "sparse_fwd_mma_h16", "sparse_bwd_mma_h16"},
      {80, 17, 512, "sparse_fwd_mma_h32", "sparse_bwd_mma_h32"},
      {86, 130, 576, "sparse_fwd_mma_h32", "sparse_bwd_mma_h32"},
  };
  for (const int sm_count : {16, 78, 132}) {
    for (const Case& c : kCases) {
      site.facts = {0, c.capability, sm_count, 50 * kMiB};
      EXPECT_EQ(kernels(attention(c.heads, c.d)), Names{c.forward});
      EXPECT_EQ(backward(attention(c.heads, c.d)), (Names{"key_grad_fp32", c.backward}));
    }
  }
}

TEST_F(SparseKernels, EachFasterForwardKernelSaysWhyItDeclined) {
  kernels(attention(128, 576));
  EXPECT_EQ(reason_of("sparse_fwd_h32_d576"), "q has 128 heads; the kernel takes at most 32");
  EXPECT_EQ(reason_of("sparse_fwd_h64_d512"), "q has head size 576; the kernel takes 512");
  kernels(attention(16, 576));
  EXPECT_EQ(reason_of("sparse_fwd_h32_d576"), "up to 16 heads, mma.sync keeps up with the gather");
  auto negative = attention(128, 576);
  negative.scale = -1;
  EXPECT_EQ(kernels(negative), Names{"sparse_fwd_mma_h32"});
  EXPECT_TRUE(reason_of("sparse_fwd_h64_d576").ends_with("the kernel needs a positive one"));
}

TEST_F(SparseKernels, AForcedKernelRunsOnlyWhereItServes) {
  force({"sparse_fwd_h32_d576", "sparse_bwd_h64_d576", "key_grad_fp32"});
  EXPECT_EQ(kernels(attention(3, 576)), Names{"sparse_fwd_h32_d576"});
  EXPECT_EQ(kernels(attention(3, 512)), Names{"sparse_fwd_mma_h16"});
  EXPECT_EQ(kernels(attention(33, 576)), Names{"sparse_fwd_h64_d576"});
  description.deterministic = true;
  EXPECT_EQ(backward(attention(3, 576)), (Names{"key_grad_fixed_point", "sparse_bwd_h64_d576"}));
}

TEST_F(SparseKernels, FixedPointHasItsWorkspaceWhetherAskedForOrForced) {
  constexpr std::size_t kEntries = std::size_t{50} * 128;
  const IndexerBackwardTensors tensors{indexer(4), {}, {}};
  EXPECT_EQ(kernels(tensors), (Names{"key_grad_fp32", "indexer_bwd_mma"}));
  EXPECT_EQ(choice.workspace_bytes, 4 * kEntries);
  for (const bool asked : {true, false}) {
    description.deterministic = asked;
    if (!asked) force({"key_grad_fixed_point"});
    EXPECT_EQ(kernels(tensors), (Names{"key_grad_fixed_point", "indexer_bwd_mma"}));
    EXPECT_EQ(choice.workspace_bytes, 8 * (kEntries + 50));
  }
}

TEST_F(SparseKernels, SlotsAreSortedWhereDkvPassesHalfOfL2AndTwoWavesOfRowsFit) {
  // 18 MiB of float32 accumulators, and room for the sorted slots of 575 rows.
  const auto tensors = attention(64, 576, 4096, 8192, 2048);
  const auto sorted_rows = [&](int sm_count, int l2_bytes) {
    site.facts = {0, 90, sm_count, l2_bytes};
    const bool sorts = backward(tensors).at(1) == "sparse_sort_slots";
    const std::size_t others = std::size_t{8192} * 576 * 4 + std::size_t{4096} * 64 * 8;
    const auto rows = static_cast<int>((choice.workspace_bytes - others) / 4 / 2049);
    EXPECT_EQ(sorts, rows > 0);
    return rows;
  };
  EXPECT_EQ(sorted_rows(132, 36 * kMiB), 0);
  EXPECT_EQ(reason_of("sparse_sort_slots"), "the accumulators of dkv fit in half of L2");
  EXPECT_EQ(sorted_rows(132, 35 * kMiB), 4 * 132);
  EXPECT_EQ(sorted_rows(78, 35 * kMiB), 7 * 78);
  EXPECT_EQ(sorted_rows(288, 35 * kMiB), 0);
  force({"sparse_sort_slots"});
  EXPECT_EQ(sorted_rows(132, 50 * kMiB), 4 * 132);
  EXPECT_EQ(backward(attention(64, 576, 7, 50, 0)).size(), 2U);
}

TEST_F(SparseKernels, TheIndexerGoesByHeadsAndFormat) {
  for (const auto& [heads, suffix] :
       {std::pair{32, "h32"}, {33, "h64"}, {64, "h64"}, {65, "h128"}, {129, "mma"}}) {
    const std::string name = text("indexer_fwd_", suffix);
    EXPECT_EQ(kernels(IndexerScoresTensors{indexer(heads), {}}), Names{name});
    EXPECT_EQ(kernels(IndexerTopkTensors{indexer(heads, DType::uint8), {}}),
              (Names{name + "_e4m3", "topk_radix_select"}));
    EXPECT_EQ(reason_of(name), "q is in E4M3");
  }
}

TEST_F(SparseKernels, OnlyTheLossBackwardAccumulatesKeyGradients) {
  const auto t = attention(16, 576);
  const IndexerLossInputs inputs{indexer(4), t.q, t.kv, {}};
  description.deterministic = true;
  EXPECT_EQ(kernels(IndexerLossTensors{inputs, {}}), Names{"indexer_loss_fwd_mma"});
  EXPECT_EQ(kernels(IndexerLossBackwardTensors{inputs, {}, {}}),
            (Names{"key_grad_fixed_point", "indexer_loss_bwd_mma"}));
}

}  // namespace
}  // namespace instride::test
