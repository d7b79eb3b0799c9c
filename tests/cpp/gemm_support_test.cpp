// The programs that GEMMs lower to, and the support table on made-up GPUs.
#include "gemm/host/engines.hpp"
#include "gemm_site.hpp"

namespace instride::test {
namespace {

using gemm::Gemm;
using gemm::Lowered;
using gemm::Matrix;

/// "x*w1 clears, ...": each GEMM's operands, marked with > if gathered, and its flags.
std::string outline(const Lowered& call) {
  std::vector<std::string> gemms;
  for (const Gemm& p : call.program.gemms()) {
    gemms.push_back(text(p.gather == gemm::Gather::a ? ">" : "", p.a_name, "*",
                         p.gather == gemm::Gather::b ? ">" : "", p.b_name,
                         p.clears_rest ? " clears" : "", p.independent ? " independent" : ""));
  }
  return listed(gemms);
}

std::string forward_outline(const Mlp& call) {
  return outline(gemm::lower(call.description, nullptr, call.tensors));
}

Lowered lower_backward(const Mlp& call, void* workspace = nullptr) {
  return gemm::lower(call.description, workspace, call.tensors, call.gradients);
}

TEST(Lowering, ClearsTheRestOfTheCallersTensorsAlone) {
  Mlp grouped(Rows::grouped);
  EXPECT_EQ(forward_outline(grouped), "x*w1 clears, activations*w2 clears");
  grouped.tensors.c.reset();
  EXPECT_EQ(forward_outline(grouped), "x*w1, activations*w2 clears");
  EXPECT_EQ(forward_outline(Mlp(Rows::routed)), ">x*w1, activations*w2");
}

TEST(Lowering, BackwardHasOnlyTheGemmsThatAreNeeded) {
  EXPECT_EQ(outline(lower_backward(Mlp(Rows::routed))),
            ">dout*w2, dc*w1, >x*dc independent, activations*>dout independent");
  Mlp call(Rows::grouped);
  MlpGradients& g = call.gradients;
  EXPECT_EQ(outline(lower_backward(call)),
            "dout*w2, dc*w1 clears, x*dc independent, activations*dout independent");
  g.dx.reset();
  EXPECT_EQ(outline(lower_backward(call)), "dout*w2, x*dc, activations*dout independent");
  g.dw1.reset();
  EXPECT_EQ(outline(lower_backward(call)), "dout*w2, activations*dout");
  g.dw2.reset();
  EXPECT_EQ(outline(lower_backward(call)), "dout*w2");
  EXPECT_FALSE(lower_backward(call).program.gemm_slots[0].activations.present());
  g = {.dout = g.dout, .db2 = g.db2};
  EXPECT_EQ(outline(lower_backward(call)), "");
  EXPECT_EQ(lower_backward(call).intermediate_bytes, 0U);
}

TEST(Lowering, IntermediatesAreAlignedApartAndInsideTheWorkspace) {
  Mlp call(Rows::routed, {.tokens = 21, .hidden = 37, .width = 5});
  const std::size_t bytes = lower_backward(call).intermediate_bytes;
  EXPECT_EQ(bytes % kWorkspaceAlignment, 0U);
  auto* memory = static_cast<char*>(call.garbage(bytes + 128).data);
  for (char* workspace = memory; workspace < memory + 128; workspace += kWorkspaceAlignment) {
    const Lowered lowered = lower_backward(call, workspace);
    ASSERT_EQ(lowered.intermediate_bytes, bytes);
    const gemm::Program& program = lowered.program;
    const gemm::Routing& routing = *program.routing;
    std::vector<std::pair<void*, std::int64_t>> subtiles{{routing.offsets, 4 * call.kGroups},
                                                         {routing.token_of_row, 4 * 42},
                                                         {routing.row_of_entry, 4 * 42},
                                                         {routing.probs, 4 * 42}};
    const Gemm& first = program.gemm_slots[0];
    for (const Matrix& matrix : {first.out, first.activations, program.combination.source}) {
      EXPECT_TRUE(matrix.rows == 42 && matrix.row_stride() >= matrix.columns &&
                  matrix.row_stride() * 4 % 128 == 0);
      subtiles.emplace_back(matrix.data, matrix.rows * matrix.row_stride() * 4);
    }
    std::sort(subtiles.begin(), subtiles.end());
    const char* end = workspace;
    for (const auto& [data, size] : subtiles) {
      EXPECT_TRUE(data >= end && reinterpret_cast<std::uintptr_t>(data) % 128 == 0);
      end = static_cast<const char*>(data) + size;
    }
    EXPECT_TRUE(end <= workspace + bytes);
  }
}

constexpr auto kUnsupported = Status::Code::unsupported;

TEST_F(GemmSupport, DependsOnTheGpuTheTypeAndTheForcedEngine) {
  const Lowered call = matmul(strided({1199, 6144}, {6208, 1}), compact({6144, 64}));
  EXPECT_EQ(answer(call), "sm90");
  request.engine = Engine::sm80;
  EXPECT_EQ(answer(call), "engine is set to sm80");
  request.engine.reset();
  site.facts.compute_capability = 86;
  EXPECT_EQ(answer(call), "cuda:0 has compute capability 8.6; the engine needs 9.0");
  request.dtype = DType::float32;
  EXPECT_TRUE(refused(gemm::choose(site, request, &call, nullptr).status(), kUnsupported,
                      {"sm80: a has dtype float32"}));
  site = {Device::cpu(), {}, {}};
  EXPECT_EQ(answer(call), "cpu");
}

TEST_F(GemmSupport, ADenseOperandMayBeStoredInEitherOrder) {
  const Tensor square = compact({64, 64});
  EXPECT_EQ(answer(matmul(transposed(square), transposed(square))), "sm90");
  EXPECT_EQ(answer(matmul(strided({64, 64}, {68, 1}), square)),
            "a has row stride 68; the engine needs a multiple of 8 elements (16 bytes)");
  EXPECT_EQ(declined.at(0).operand, "a");
  EXPECT_EQ(answer(matmul(square, strided({64, 64}, {1, -64}))),
            "b has column stride -64; the engine needs one from 0 to 549755813887");
  EXPECT_EQ(answer(matmul(square, strided({64, 64}, {128, 2}))),
            "b has strides 128 and 2 along its last two axes; the engine needs 1 along either");
  alignas(16) std::array<std::uint16_t, 2> memory{};
  Tensor shifted = transposed(square);
  shifted.data = &memory[1];
  EXPECT_EQ(answer(matmul(square, shifted)),
            "b starts 2 bytes past a 16-byte boundary; the engine needs aligned columns");
  EXPECT_EQ(declined.at(0).operand, "b");
}

TEST_F(GemmSupport, Sm90ServesExactlyTheLayoutsThatItsKernelsCallAligned) {
  const auto has_columns = [](const Matrix& matrix) {
    return matrix.transposed().has_aligned_rows();
  };
  const auto check = [&](const Lowered& call) {
    const Gemm& p = call.program.gemm_slots[0];
    const bool a = (p.grouping != gemm::Grouping::k && p.a.has_aligned_rows()) ||
                   (p.grouping != gemm::Grouping::m && has_columns(p.a));
    const bool b = p.b.has_aligned_rows() || (p.grouping != gemm::Grouping::k && has_columns(p.b));
    EXPECT_EQ(answer(call) == "sm90", a && b) << answer(call);
  };
  for (const auto& [rows, columns] : {std::pair{16, 16}, {1, 16}, {16, 1}, {1, 1}}) {
    for (const int row : {0, 1, 2, 16, 20}) {
      for (const int column : {0, 1, 2, 16, 20}) {
        SCOPED_TRACE(text(rows, " by ", columns, ", strides ", row, " and ", column));
        const Tensor tried = strided({rows, columns}, {row, column});
        check(matmul(tried, compact({columns, 8})));
        check(matmul(tried, compact({4, columns, 8}), offsets));
        check(matmul(tried, compact({columns, 8}), offsets));
        check(matmul(strided({8, rows}, {1, 8}), tried, offsets));
        for (const int group : {0, 320, 324}) {
          check(matmul(strided({8, rows}, {16, 1}),
                       strided({4, rows, columns}, {group, row, column}), offsets));
        }
      }
    }
  }
}

TEST_F(GemmSupport, ReasonsAreInTheCallersOrientation) {
  EXPECT_EQ(answer(matmul(compact({64, 32}), compact({32, 64}), offsets)),
            "a has stride 32 along its second-last axis; the engine needs 1");

  // Backward multiplies by the transposes of these three.
  const MlpTensors valid = moe(4, 32);
  const MlpGradients all{
      .dout = plain(valid.x), .dx = plain(valid.x), .dw1 = plain(valid.w1), .dw2 = plain(valid.w2)};
  MlpTensors t = valid;
  plain(t.x).strides = {1, 104};
  EXPECT_EQ(answer(backward(t, all)), "x has stride 104 along its last axis; the engine needs 1");
  plain(t.w1).strides[2] = 66;
  EXPECT_TRUE(answer(backward(t, all)).starts_with("w1 has column stride 66"));
  plain(t.w2).strides[1] = 65;
  EXPECT_TRUE(answer(backward(t, all)).starts_with("w2 has row stride 65"));
  t.w2 = valid.w2;
  EXPECT_EQ(answer(backward(t, {.dout = plain(valid.x), .dw2 = plain(valid.w2)})), "sm90");
}

TEST_F(GemmSupport, NeitherIntermediatesNorEmptyOperandsAreAReason) {
  const MlpTensors t = moe(4, 5);
  EXPECT_EQ(answer(forward(t)), "sm90");
  EXPECT_EQ(answer(backward(
                t, {.dout = plain(t.x), .dx = plain(t.x), .dw1 = plain(t.w1), .dw2 = plain(t.w2)})),
            "sm90");
  EXPECT_EQ(answer(matmul(strided({5, 0}, {3, 3}), strided({0, 5}, {3, 3}))), "sm90");
  EXPECT_EQ(
      answer(matmul(compact({8, 8}), strided({0, 8, 5}, {3, 3, 3}), compact({0}, DType::int32))),
      "sm90");
}

TEST_F(GemmSupport, GpuEnginesLimitExpertsAndTiles) {
  EXPECT_EQ(answer(forward(moe(gemm::kMaxGpuExperts, 32))), "sm90");
  const Lowered experts = forward(moe(gemm::kMaxGpuExperts + 1, 32));
  EXPECT_TRUE(refused(gemm::choose(site, request, &experts, nullptr).status(), kUnsupported,
                      {"sm80: w1 has 8193 experts"}));
  EXPECT_EQ(gemm::largest_workspace(site, request, experts), 0U);

  EXPECT_EQ(answer(matmul(compact({1 << 20, 8}), compact({8, 1 << 21}))), "sm90");
  const Lowered tiles = matmul(compact({1 << 21, 8}), compact({8, 1 << 21}));
  EXPECT_TRUE(refused(gemm::choose(site, request, &tiles, nullptr).status(), kUnsupported,
                      {"the GEMM of a and b", "the limit is 1073741824"}));
  site = {Device::cpu(), {}, {}};
  EXPECT_EQ(answer(experts), "cpu");
}

TEST_F(GemmSupport, GpuEnginesLimitTheTilesOfAllCopiesTogether) {
  precision = Format::mxfp8;
  const auto with_k = [&](std::int64_t k) {
    return answer(matmul(compact({1 << 20, k}), compact({k, 1 << 20})));
  };
  EXPECT_EQ(with_k((1 << 24) - 128), "sm90");
  EXPECT_NE(with_k((1 << 24) - 127).find("sm80: the quantised copies have 2147483648 tiles"),
            std::string::npos);
}

TEST_F(GemmSupport, GpuEnginesLimitTokensThatHaveNoChoices) {
  constexpr std::int64_t kHidden = 1 << 16;
  const auto with_tokens = [&](std::int64_t tokens) {
    return answer(forward({.x = compact({tokens, kHidden}),
                           .w1 = compact({1, kHidden, 16}),
                           .w2 = compact({1, 8, kHidden}),
                           .out = compact({tokens, kHidden}),
                           .expert_ids = compact({tokens, 0}, DType::int32)}));
  };
  EXPECT_EQ(with_tokens(1 << 20), "sm90");
  EXPECT_NE(with_tokens((1 << 20) + 1).find("sm80: x has 1048577 tokens of size 65536"),
            std::string::npos);
}

TEST_F(GemmSupport, PrefersRowsOfWhole128BytesOnAGpu) {
  EXPECT_EQ(*gemm::preferred_row_stride(site, DType::bfloat16, 6144), 6144);
  EXPECT_EQ(*gemm::preferred_row_stride(site, DType::float16, 6145), 6208);
  EXPECT_EQ(*gemm::preferred_row_stride(site, DType::float32, 1), 32);
  site.facts.compute_capability = 75;
  EXPECT_TRUE(refused(gemm::preferred_row_stride(site, DType::float16, 1).status(), kUnsupported,
                      {"capability 7.5"}));
}

TEST(BuildInfo, SaysWhatEachEngineServesOfGemms) {
  const BuildInfo info = build_info();
  for (const gemm::Support& support : gemm::support_table()) {
    const auto listed =
        std::count_if(info.engines.begin(), info.engines.end(), [&](const auto& built) {
          return built.engine == support.engine &&
                 built.serves.find(gemm::summary(support)) != std::string::npos;
        });
    EXPECT_EQ(listed, is_built(support.engine, built_targets()) ? 1 : 0) << name(support.engine);
  }
}

}  // namespace
}  // namespace instride::test
