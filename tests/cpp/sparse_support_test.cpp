// Which sparse calls are refused, and which engine serves the others on a made-up GPU.
#include <cmath>

#include "sparse/host/kernels.hpp"
#include "sparse/host/lower.hpp"
#include "sparse_call.hpp"

namespace instride::test {
namespace {

constexpr auto kValue = Status::Code::invalid_value, kType = Status::Code::invalid_type,
               kUnsupported = Status::Code::unsupported;
using enum SparseCall::Operation;

/// Of any size, since all its elements are one.
void reshape(Tensor& tensor, std::initializer_list<std::int64_t> shape) {
  tensor = Tensor::compact(tensor.data, tensor.dtype, tensor.device, shape);
  tensor.strides = {};
}

struct Fault {
  SparseCall::Operation operation;
  Status::Code code;
  const char* message;  ///< A part of it.
  void (*apply)(SparseCall& c);
};

#define FAULT(operation, code, message, ...)                     \
  {                                                              \
    operation, code, message, [](SparseCall& c) { __VA_ARGS__; } \
  }

constexpr Fault kFaults[] = {
    FAULT(kTopk, kType, "scores has dtype int32", c.description.dtype = DType::int32),
    FAULT(kAttention, kValue, "kv is on cuda:0", c.attention.kv.device = Device::cuda()),
    FAULT(kAttention, kValue, "q has shape (5, 576); it must have rank 3",
          reshape(c.attention.q, {5, 576})),
    FAULT(kAttention, kValue, "q has head size 128; it must be 512 or 576",
          reshape(c.attention.q, {5, 3, 128})),
    FAULT(kAttention, kValue, "kv has shape (9, 512)", reshape(c.attention.kv, {9, 512})),
    FAULT(kAttention, kType, "indices has dtype float32; it must be int32 or int64",
          c.attention.indices = c.dscores),
    FAULT(kAttention, kValue, "indices has shape (4, 4)", reshape(c.attention.indices, {4, 4})),
    FAULT(kAttention, kValue, "lengths has shape (4,)", reshape(*c.attention.lengths, {4})),
    FAULT(kAttention, kValue, "sinks has shape (2,)", reshape(*c.attention.sinks, {2})),
    FAULT(kAttention, kValue, "lse has shape (3, 5)", reshape(*c.attention.lse, {3, 5})),
    FAULT(kAttention, kValue, "out has shape (5, 3, 576)", reshape(c.attention.out, {5, 3, 576})),
    FAULT(kAttention, kValue, "overlaps q", c.attention.out.data = c.attention.q.data),
    FAULT(kAttention, kValue, "scale is inf", c.attention.scale = INFINITY),
    FAULT(kAttention, kUnsupported, "q has 536870913 rows; the limit is 536870912",
          reshape(c.attention.q, {(1 << 29) + 1, 1, 576})),
    FAULT(kAttention, kUnsupported, "q has 32769 heads; the limit is 32768",
          reshape(c.attention.q, {5, 32769, 576})),
    FAULT(kAttention, kUnsupported, "q has 2147483648 heads in all its rows",
          reshape(c.attention.q, {1 << 24, 128, 576})),
    FAULT(kAttention, kUnsupported, "kv has 1073741824 keys",
          reshape(c.attention.kv, {1 << 30, 576})),
    FAULT(kAttention, kUnsupported, "indices has 1073741824 columns",
          reshape(c.attention.indices, {5, 1 << 30})),
    FAULT(kAttentionBackward, kValue, "lse is absent", c.attention.lse.reset()),
    FAULT(kAttentionBackward, kValue, "dsinks is given without sinks", c.attention.sinks.reset()),
    FAULT(kAttentionBackward, kValue, "dkv has shape (9, 512)",
          reshape(c.attention_gradients.dkv, {9, 512})),
    FAULT(kAttentionBackward, kType, "dout has dtype float16",
          c.attention_gradients.dout.dtype = DType::float16),
    FAULT(kScores, kValue, "q has head size 64; it must be 128", reshape(c.indexer.q, {5, 2, 64})),
    FAULT(kScores, kType, "k has dtype uint8; it must be float32",
          c.indexer.k.dtype = DType::uint8),
    FAULT(kScores, kValue, "weights has shape (5,)", reshape(c.indexer.weights, {5})),
    FAULT(kScores, kValue, "k_scales is given, but q has dtype float32",
          c.indexer.k_scales = c.dloss),
    FAULT(kScores, kValue, "k_scales has shape (1,)", c.indexer.k_scales = c.dloss;
          c.indexer.q.dtype = c.indexer.k.dtype = DType::uint8),
    FAULT(kScores, kValue, "ends has shape ()", reshape(*c.indexer.ends, {})),
    FAULT(kScores, kValue, "scores has shape (5, 8)", reshape(c.scores, {5, 8})),
    FAULT(kScoresBackward, kUnsupported, "q is in E4M3",
          c.indexer.q.dtype = c.indexer.k.dtype = DType::uint8),
    FAULT(kScoresBackward, kValue, "dk has shape (8, 128)", reshape(c.gradients.dk, {8, 128})),
    FAULT(kTopk, kValue, "scores has shape (9,); it must have rank 2", reshape(c.dscores, {9})),
    FAULT(kTopk, kUnsupported, "scores has 17179869184 runs of 64 columns",
          reshape(c.dscores, {1 << 20, 1 << 20})),
    FAULT(kTopk, kValue, "indices has shape (5, 3)", reshape(c.top.indices, {5, 3})),
    FAULT(kIndexerTopk, kType, "values has dtype bfloat16", c.top.values.dtype = DType::bfloat16),
    FAULT(kLoss, kValue, "index_k has shape (9, 64)", reshape(c.indexer.k, {9, 64})),
    FAULT(kLoss, kValue, "kv has 8 keys; it must have index_k's 9",
          reshape(c.attention.kv, {8, 576})),
    FAULT(kLoss, kValue, "q has 4 rows; it must have index_q's 5",
          reshape(c.attention.q, {4, 3, 576});
          reshape(c.target_lse, {4, 3})),
    FAULT(kLoss, kValue, "lengths is given without indices", c.loss_lengths = c.attention.lengths),
    FAULT(kLoss, kValue, "starts is given with indices", c.loss_indices = c.attention.indices),
    FAULT(kLoss, kValue, "loss has shape (0,)", reshape(c.loss, {0})),
    // With no data, a read would crash.
    FAULT(kLossBackward, kValue, "dloss has shape (2,); it must have one element",
          c.dloss = Tensor::compact(nullptr, DType::float32, {}, {2})),
    FAULT(kLossBackward, kType, "dloss has dtype float16; it must be float32",
          c.dloss = Tensor::compact(nullptr, DType::float16, {}, {})),
};

TEST(SparseValidation, NamesTheFaultAndLeavesTheOutputsAlone) {
  for (const Fault& fault : kFaults) {
    SparseCall c;
    const std::array outputs{
        c.attention.out, c.attention_gradients.dq, c.scores, c.gradients.dq, c.top.values, c.loss};
    fault.apply(c);
    EXPECT_TRUE(refused(c.run(fault.operation), fault.code, {fault.message})) << fault.message;
    EXPECT_TRUE(std::ranges::all_of(outputs, Memory::is_untouched)) << fault.message;
  }
}

TEST(SparseValidation, TakesTheLossAndItsGradientInThreeShapes) {
  SparseCall c;
  std::vector<std::vector<float>> results;
  for (const int rank : {0, 1, 2}) {
    c.loss = c.filled({1, 1}, 0);
    c.dloss = c.filled({1, 1}, 3);
    c.loss.rank = c.dloss.rank = rank;
    ASSERT_TRUE(succeeded(c.run(kLoss)) && succeeded(c.run(kLossBackward)));
    results.push_back(Memory::values(c.gradients.dweights));
    results.back().push_back(Memory::values(c.loss)[0]);
    EXPECT_GT(results.back().back(), 0);
    EXPECT_EQ(results.back(), results.front());
  }
}

constexpr std::array kTargets{80, 90};

/// bfloat16 calls with no memory, on an H100.
class SparseSupport : public testing::Test {
 protected:
  Tensor compact(std::initializer_list<std::int64_t> shape, DType dtype = DType::bfloat16) const {
    return Tensor::compact(nullptr, dtype, site.device, shape);
  }

  /// The engine, or "operand: sm90's reason" if it is sm80, or the error.
  template <class... Tensors>
  std::string answer(const Tensors&... tensors) {
    std::vector<Choice::Declined> declined;
    auto problem = sparse::lower(description, tensors...);
    const auto support = sparse::choose(site, description, &problem, &declined);
    if (!support.ok()) return support.status().message();
    if ((*support)->engine != Engine::sm80) return name((*support)->engine);
    return text(declined.at(0).operand, ": ", declined.at(0).reason);
  }

  std::string scores() {
    std::string both = answer(IndexerScoresTensors{indexer, {}});
    EXPECT_EQ(answer(IndexerTopkTensors{indexer, {}}), both);
    return both;
  }

  Site site{Device::cuda(), {.compute_capability = 90, .sm_count = 132}, {kTargets, {}}};
  SparseDescription description{site.device};
  SparseAttentionTensors attention{compact({7, 16, 576}), compact({50, 576}),
                                   compact({7, 5}, DType::int32), compact({7, 16, 512})};
  Indexer indexer{compact({7, 128, 128}), compact({50, 128}), compact({7, 128})};
};

TEST_F(SparseSupport, Sm90NeedsAlignedRowsOfWhatItMultiplies) {
  attention.out.strides = {1, 7, 112};
  SparseAttentionGradients gradients{compact({7, 16, 512}), attention.q, attention.kv};
  EXPECT_EQ(answer(attention, gradients), "sm90");
  gradients.dout = attention.out;
  EXPECT_EQ(answer(attention, gradients),
            "dout: dout has stride 112 along its last axis; the engine needs 1");
  attention.kv.strides[0] = 580;
  EXPECT_EQ(answer(attention),
            "kv: kv has row stride 580; the engine needs a multiple of 8 elements (16 bytes)");
  for (const int keys : {0, 1}) {
    attention.kv.shape[0] = keys;
    EXPECT_EQ(answer(attention), "sm90");
  }
  attention.q.data = reinterpret_cast<void*>(std::uintptr_t{0x1002});
  EXPECT_TRUE(answer(attention).starts_with("q: q starts 2 bytes past"));
}

TEST_F(SparseSupport, Sm90LimitsTheIndexerOnlyWhereItHasItsOwnKernel) {
  indexer.k.strides[0] = 136;
  EXPECT_EQ(scores(), "sm90");
  indexer.q.dtype = indexer.k.dtype = DType::uint8;
  EXPECT_EQ(scores(),
            "k: k has row stride 136; the engine needs a multiple of 16 elements (16 bytes)");
  indexer.q.dtype = indexer.k.dtype = DType::bfloat16;
  indexer.k.strides[0] = 0;
  EXPECT_EQ(scores(), "k: k has row stride 0; the engine needs a positive one");
  indexer.k.shape[0] = 1;
  EXPECT_EQ(scores(), "sm90");
  indexer.q.shape[1] = 129;
  EXPECT_EQ(scores(), ": q has 129 heads; the limit is 128");
  EXPECT_EQ(answer(IndexerBackwardTensors{indexer, {}, {}}), "sm90");
  EXPECT_EQ(answer(IndexerLossTensors{{indexer, attention.q, attention.kv, {}}, {}}), "sm90");
}

TEST_F(SparseSupport, OnlyTopkTakesFloat32OnAGpu) {
  description.dtype = DType::float32;
  EXPECT_EQ(answer(TopkTensors{compact({7, 50}, DType::float32), {}}), "sm90");
  EXPECT_NE(answer(attention).find("sm80: q has dtype float32"), std::string::npos);
}

TEST_F(SparseSupport, IndexerTopkHoldsABoundedChunkButAtLeastOneRow) {
  const auto bytes = [&](int rows, int keys) {
    indexer.q.shape[0] = rows;
    indexer.k.shape[0] = keys;
    const auto problem = sparse::lower(description, IndexerTopkTensors{indexer, {}});
    const auto& sm90 = sparse::support_table().front();
    return sparse::Kernels<sparse::IndexerTopk>::choose(sm90, problem, site, nullptr)
        .workspace_bytes(problem, site.facts);
  };
  EXPECT_EQ(bytes(7, 50), 7U * 64 * 4);
  EXPECT_EQ(bytes(1 << 17, 1 << 17), 256U << 20);
  EXPECT_EQ(bytes(1 << 17, 100000), 640U * 100000 * 4);
  EXPECT_EQ(bytes(9, 1 << 28), 1U << 30);
}

TEST(SparseBuildInfo, SummarisesEachEngine) {
  for (const auto& [engine, serves] : build_info().engines) {
    EXPECT_TRUE(serves.ends_with(summary(sparse::support_table()[static_cast<int>(engine)])));
  }
}

}  // namespace
}  // namespace instride::test
