// The support table, on made-up GPUs and builds.
#include "attention/host/support.hpp"

#include "attention/common/engines.hpp"
#include "attention/host/lower.hpp"
#include "call.hpp"

namespace instride::test {
namespace {

constexpr std::array kAmpere{80};
constexpr std::array kAda{89};
constexpr std::array kHopper{90};
constexpr std::array kBoth{80, 90};
constexpr auto kUnsupported = Status::Code::unsupported;

/// A bfloat16 call with no memory, on an H100 with the default build.
class Support : public testing::Test {
 protected:
  Support() { reshape(2, 100, 128); }

  void reshape(std::int64_t batch, std::int64_t rows, std::int64_t head_size) {
    description = {.device = site.device, .heads = 8, .kv_heads = 8, .head_size = head_size};
    const Tensor all =
        Tensor::compact(nullptr, DType::bfloat16, site.device, {batch, rows, 8, head_size});
    tensors = {all, all, all, all};
  }

  Result<const attention::Support*> choose() {
    declined.clear();
    const attention::Problem problem = attention::lower(description, tensors);
    return attention::choose(site, description, &problem, &declined);
  }

  std::string chosen() {
    const auto support = choose();
    return support.ok() ? name((*support)->engine) : support.status().message();
  }

  /// That sm80 serves the call, and what sm90 says.
  void expect_fallback(const char* operand, const char* reason) {
    ASSERT_EQ(chosen(), "sm80");
    ASSERT_EQ(declined.size(), 1U);
    EXPECT_EQ(declined[0].engine, Engine::sm90);
    EXPECT_EQ(declined[0].operand, operand);
    EXPECT_NE(declined[0].reason.find(reason), std::string::npos) << declined[0].reason;
  }

  Site site{Device::cuda(), {.compute_capability = 90, .sm_count = 132}, {kBoth, kHopper}};
  AttentionDescription description;
  AttentionTensors tensors;
  std::vector<Choice::Declined> declined;
};

TEST_F(Support, HopperTakesSm90) {
  EXPECT_EQ(chosen(), "sm90");
  EXPECT_TRUE(declined.empty());
}

TEST_F(Support, OnlyAnEngineThatCouldRunCountsAsFaster) {
  EXPECT_FALSE(has_faster_engine(Engine::sm90, site, {}));
  EXPECT_TRUE(has_faster_engine(Engine::sm80, site, {}));
  EXPECT_FALSE(has_faster_engine(Engine::sm80, site, Engine::sm80));
  site.facts.compute_capability = 86;
  EXPECT_FALSE(has_faster_engine(Engine::sm80, site, {}));
}

TEST_F(Support, OtherGpusTakeSm80) {
  for (const int capability : {80, 86, 89, 100, 120}) {
    site.facts.compute_capability = capability;
    expect_fallback("", "the engine needs 9.0");
  }
  site.facts.compute_capability = 75;
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"capability 7.5", "8.0 or later"}));
}

TEST_F(Support, ABuildNeedsCodeForTheGpu) {
  site.targets = {kAmpere, kAmpere};
  expect_fallback("", "[80+PTX]; build with INSTRIDE_CUDA_ARCHS=90");
  site.targets = {kAmpere, {}};
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"sm80: this build's", "ARCHS=90"}));
  site.facts.compute_capability = 86;
  EXPECT_EQ(chosen(), "sm80");
  site.targets = {kAda, kAda};
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"ARCHS=86"}));
  site.facts.compute_capability = 120;
  site.targets = {kBoth, {}};
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"[80, 90]", "ARCHS=120"}));
}

TEST_F(Support, HeadSizes) {
  reshape(2, 100, 256);
  EXPECT_EQ(chosen(), "sm90");
  reshape(2, 100, 512);
  expect_fallback("", "q has head size 512; the limit is 256");
  description.head_size = 64;
  description.value_head_size = 264;
  expect_fallback("", "v has head size 264");
  reshape(2, 100, 577);
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"limit is 256", "limit is 576"}));
}

TEST_F(Support, Float32IsForTheCpu) {
  description.dtype = DType::float32;
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"q has dtype float32"}));
  site = {Device::cpu(), {}, {}};
  EXPECT_EQ(chosen(), "cpu");
  ASSERT_EQ(declined.size(), 2U);
  EXPECT_EQ(declined[1].reason, "the tensors are on cpu");
  EXPECT_EQ(declined[1].operand, "");
}

TEST_F(Support, ALayoutThatSm90CannotAddressNamesItsOperand) {
  const AttentionTensors compact = tensors;
  alignas(16) std::array<std::uint16_t, 2> memory{};
  tensors.q.data = &memory[1];
  expect_fallback("q", "starts 2 bytes past");
  tensors = compact;
  tensors.k.strides[3] = 0;
  expect_fallback("k", "stride 0 along its last axis");
  tensors = compact;
  tensors.v.strides[1] = 1028;
  expect_fallback("v", "row stride 1028");
  tensors.v.strides[1] = -1024;
  expect_fallback("v", "row stride -1024");
  tensors = compact;
  tensors.k.strides[0] = attention::sm90::kMaxStride + 1;
  expect_fallback("k", "batch stride 549755813888");
}

TEST_F(Support, Sm90ServesExactlyTheRowsThatItsKernelCallsAligned) {
  for (const int axis : {0, 1, 2, 3}) {
    for (int stride = 0; stride <= 17; ++stride) {
      reshape(2, 100, 128);
      tensors.k.strides[axis] = stride;
      const bool aligned = attention::lower(description, tensors).k.has_aligned_rows(2);
      EXPECT_EQ(chosen(), aligned ? "sm90" : "sm80") << "axis " << axis << ", stride " << stride;
    }
  }
}

TEST_F(Support, Sm90NeedsSixteenBytesOfE4m3AndNamesThePageAxis) {
  tensors.k = tensors.v = Tensor::compact(nullptr, DType::uint8, site.device, {9, 16, 8, 128});
  tensors.page_table = Tensor::compact(nullptr, DType::int32, site.device, {2, 4});
  EXPECT_EQ(chosen(), "sm90");
  tensors.v.strides[0] += 8;
  expect_fallback("v", "page stride 16392; the engine needs a multiple of 16 elements");
  tensors.k.dtype = tensors.v.dtype = DType::bfloat16;
  EXPECT_EQ(chosen(), "sm90");
}

TEST_F(Support, StridesThatAreNeverUsedDoNotCount) {
  reshape(1, 1, 1);
  tensors.q.strides = tensors.k.strides = tensors.v.strides = {3, -5, 8, 7};
  tensors.out.strides = {1, 1, -3, 1};
  EXPECT_EQ(chosen(), "sm90");

  reshape(2, 100, 128);
  tensors.k.shape[1] = 0;
  tensors.k.strides = {1, 1, 1, 0};
  tensors.v = tensors.k;
  EXPECT_EQ(chosen(), "sm90");
}

TEST_F(Support, AForcedEngineIsTheOnlyCandidate) {
  description.engine = Engine::sm80;
  expect_fallback("", "engine is set to sm80");
  description.engine = Engine::cpu;
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"cpu: the tensors are on cuda:0"}));
  description.engine = Engine::sm90;
  tensors.q.strides[3] = 2;
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"set to sm90", "q has stride 2"}));
}

TEST_F(Support, GpuEnginesHaveALimitOnRowsTimesHeads) {
  const std::int64_t rows = attention::kMaxGpuRowHeads / 8 / 16 - 256;
  reshape(16, rows, 8);
  EXPECT_EQ(chosen(), "sm90");
  reshape(16, rows + 1, 8);
  EXPECT_TRUE(refused(choose().status(), kUnsupported, {"at most 34359738368"}));

  // A varlen batch counts its rows once, also before its offsets have a buffer.
  const Tensor packed = Tensor::compact(nullptr, DType::bfloat16, site.device, {rows + 1, 8, 8});
  tensors = {packed, packed, packed, packed};
  tensors.cu_seqlens_q = Tensor::compact(nullptr, DType::int32, site.device, {17});
  EXPECT_EQ(chosen(), "sm90");
}

TEST_F(Support, BackwardAlsoAsksSm90ForAnAlignedDoutAndCountsTheKeys) {
  const auto choose_backward = [&](const AttentionGradients& gradients) {
    declined.clear();
    const attention::BackwardProblem problem = attention::lower(description, tensors, gradients);
    return attention::choose(site, description, &problem, &declined);
  };
  Tensor strided = tensors.q;
  strided.strides[3] = 2;
  tensors.out = strided;
  EXPECT_EQ((*choose_backward({tensors.q, strided, strided, strided}))->engine, Engine::sm90);
  EXPECT_EQ((*choose_backward({strided, tensors.q, tensors.k, tensors.v}))->engine, Engine::sm80);
  ASSERT_EQ(declined.size(), 1U);
  EXPECT_EQ(declined[0].operand, "dout");

  reshape(16, 100, 8);
  tensors.k.shape[1] = tensors.v.shape[1] = attention::kMaxGpuRowHeads / 8 / 16;
  EXPECT_EQ(chosen(), "sm90");
  EXPECT_TRUE(refused(choose_backward({tensors.q, tensors.q, tensors.k, tensors.v}).status(),
                      kUnsupported, {"k has 4294967296 rows"}));
}

TEST_F(Support, GpuEnginesHaveALimitOnTheRegionsOfDbias) {
  const auto choose_with = [&](std::int64_t keys) {
    reshape(2, 64 * 1023 + 1, 8);
    tensors.k = tensors.v = Tensor::compact(nullptr, DType::bfloat16, site.device, {2, keys, 8, 8});
    tensors.bias =
        Tensor::compact(nullptr, DType::bfloat16, site.device, {2, 8, tensors.q.shape[1], keys});
    const attention::BackwardProblem problem = attention::lower(description, tensors,
                                                                {.dout = tensors.q,
                                                                 .dq = tensors.q,
                                                                 .dk = tensors.k,
                                                                 .dv = tensors.v,
                                                                 .dbias = tensors.bias});
    return attention::choose(site, description, &problem, nullptr).status();
  };
  const std::int64_t keys = 64 * ((1 << 17) - 2) + 1;
  EXPECT_TRUE(succeeded(choose_with(keys)));
  EXPECT_TRUE(refused(choose_with(keys + 1), kUnsupported,
                      {"sm80: dbias has 2147483648 regions", "the limit is 2147483647"}));
  site = {Device::cpu(), {}, {}};
  EXPECT_TRUE(succeeded(choose_with(keys + 1)));
}

TEST_F(Support, WorkspaceCoversEveryEngineThatMayServe) {
  const auto largest = [&](std::int64_t batch, std::optional<Engine> engine) {
    reshape(batch, 100, 8);
    description.engine = engine;
    return attention::largest_workspace(site, description, attention::lower(description, tensors));
  };
  EXPECT_EQ(largest(1000, std::nullopt), 16U);
  EXPECT_EQ(largest(1, std::nullopt), 0U);
  EXPECT_EQ(largest(1000, Engine::sm80), 0U);
}

TEST_F(Support, BothGpuEnginesAskForDecodesWorkspace) {
  reshape(2, 1, 128);
  tensors.k = tensors.v = Tensor::compact(nullptr, DType::bfloat16, site.device, {9, 16, 8, 128});
  tensors.page_table = Tensor::compact(nullptr, DType::int32, site.device, {2, 512});
  const attention::Problem problem = attention::lower(description, tensors);
  for (const Engine engine : {Engine::sm90, Engine::sm80}) {
    description.engine = engine;
    // Two splits of each sequence's result, at the least.
    EXPECT_GE(attention::largest_workspace(site, description, problem), 2U * 2 * 8 * 128 * 4);
  }
}

TEST(BuildInfo, ListsTheEnginesThatCanBeCalled) {
  const BuildInfo info = build_info();
  for (const attention::Support& support : attention::support_table()) {
    const auto listed =
        std::count_if(info.engines.begin(), info.engines.end(),
                      [&](const auto& built) { return built.engine == support.engine; });
    EXPECT_EQ(listed, is_built(support.engine, built_targets()) ? 1 : 0) << name(support.engine);
  }
  EXPECT_EQ(info.cuda_targets.empty(), info.engines.size() == 1);
  EXPECT_EQ(devices().front().device, Device::cpu());
}

}  // namespace
}  // namespace instride::test
