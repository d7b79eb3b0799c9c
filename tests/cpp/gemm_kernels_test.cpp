// Which kernel, tiles and split-K each GEMM gets, on made-up GPUs.
#include <random>

#include "gemm/decode/layout.hpp"
#include "gemm_site.hpp"

namespace instride::test {
namespace {

using gemm::KernelConfig;

constexpr std::array kSmCounts{16, 78, 114, 132};
constexpr auto kRow = BlockAxis::row, kColumn = BlockAxis::column;

class GemmKernels : public GemmSupport {
 protected:
  MatmulTensors dense(std::int64_t m, std::int64_t n, std::int64_t k) const {
    return {compact({m, k}), compact({k, n}), compact({m, n})};
  }

  gemm::Lowered lowered(const MatmulTensors& tensors) const {
    return gemm::lower(MatmulDescription{.device = site.device, .precision = precision}, nullptr,
                       tensors);
  }

  /// A (512, 512) operand.
  Quantized quantized(Format format, BlockAxis axis) const {
    return *quantized_like(compact({512, 512}), format, axis);
  }

  /// The names that `explain` gives.
  std::string chosen(const gemm::Lowered& call) {
    choice = {};
    site.forced_kernels = forced;
    kernels = gemm::choose_kernels(engine, call.program, site, &choice);
    return listed(choice.kernels);
  }

  std::string chosen(const MatmulTensors& tensors) { return chosen(lowered(tensors)); }
  std::string first_chosen(const MatmulTensors& tensors) {
    chosen(tensors);
    return choice.kernels.at(0);
  }

  /// Of the last choice.
  std::string reason_of(std::string_view kernel) const {
    const auto found =
        std::ranges::find(choice.declined_kernels, kernel, &Choice::Declined::kernel);
    return found == choice.declined_kernels.end() ? "" : found->reason;
  }

  const KernelConfig& config() const { return kernels.of_gemm[0].config; }

  Engine engine = Engine::sm90;
  std::vector<std::string> forced;
  Choice choice;
  gemm::ProgramKernels kernels;
};

TEST_F(GemmKernels, SmallGemmsTakeTheSmallKernelAndOnlyALongKIsSplit) {
  for (const int sms : kSmCounts) {
    SCOPED_TRACE(sms);
    site.facts.sm_count = sms;
    EXPECT_EQ(chosen(dense(256, 256, 64)), "gemm_small, tile_64x64");
    EXPECT_TRUE(choice.declined_kernels.empty());
    EXPECT_EQ(first_chosen(dense(16, 128, 8192)), "gemm_small");
    EXPECT_GE(config().cluster_splits, 4);
    EXPECT_EQ(chosen(dense(16, 16, std::int64_t{2048} * sms * 4)),
              "gemm_small, tile_64x64, split_k_reduce");
    EXPECT_EQ(config().splits, sms);

    EXPECT_EQ(chosen(dense(4096, 4096, 64)), "gemm_16bit");
    EXPECT_EQ(reason_of("gemm_small"),
              text("the GEMM is too large for one short wave on ", sms, " SMs"));
    EXPECT_EQ(chosen(dense(64, 64, 1 << 30)), "gemm_16bit, split_k_reduce");
    EXPECT_EQ(config().splits, sms / 2);
  }
}

TEST_F(GemmKernels, TheSmallKernelDeclinesWhatItCannotDoEvenIfForced) {
  forced = {"gemm_small"};
  const MatmulTensors bare = dense(64, 64, 128);
  MatmulTensors scaled = bare, added = bare, wide = bare, biased = bare, grouped = bare;
  scaled.alpha = 2;
  EXPECT_EQ(first_chosen(scaled), "gemm_small");

  added.beta = 1;
  wide.out.dtype = DType::float32;
  biased.bias = compact({64});
  grouped.offsets = offsets;
  grouped.b = compact({4, 128, 64});
  const std::pair<MatmulTensors, const char*> cases[] = {
      {added, "no beta"},   {wide, "out is float32"},     {biased, "or bias"},
      {grouped, "grouped"}, {dense(64, 64, 0), "K is 0"}, {dense(1 << 22, 8, 64), "above 4194240"}};
  for (const auto& [tensors, words] : cases) {
    EXPECT_EQ(chosen(tensors), "gemm_16bit");
    EXPECT_NE(reason_of("gemm_small").find(words), std::string::npos) << words;
  }
  precision = Format::mxfp8;
  EXPECT_EQ(chosen(bare), "gemm_dequant");
  EXPECT_EQ(reason_of("gemm_small"), "a and b are not both in fp8_block with float32 scales");
}

TEST_F(GemmKernels, FormatsAndLayoutsPickAmongThePersistentKernels) {
  const Tensor plain = compact({512, 512});
  const Quantized fp8 = quantized(Format::fp8_block, kRow);
  const Quantized squares = quantized(Format::fp8_block, BlockAxis::both);
  const Quantized gguf{Format::q4_k, kRow, 512, compact({512, 288}, DType::uint8)};

  EXPECT_EQ(first_chosen({fp8, transposed(squares), plain}), "gemm_fp8");
  EXPECT_EQ(reason_of("gemm_16bit"), "b is quantised");
  EXPECT_EQ(first_chosen({fp8, squares, plain}), "gemm_dequant");
  EXPECT_EQ(reason_of("gemm_fp8"), "b is not contiguous along K, as FP8 wgmma needs");
  EXPECT_EQ(first_chosen({squares, transposed(fp8), plain}), "gemm_dequant");
  EXPECT_NE(reason_of("gemm_fp8").find("a has a scale for each 128 rows"), std::string::npos);
  EXPECT_EQ(first_chosen({plain, quantized(Format::nvfp4, kColumn), plain}), "gemm_dequant");
  EXPECT_EQ(reason_of("gemm_fp8"), "a and b are not both in fp8_block with float32 scales");
  EXPECT_EQ(first_chosen({plain, transposed(gguf), plain}), "gemm_dequant_gguf");

  engine = Engine::sm80;
  EXPECT_EQ(first_chosen({plain, plain, plain}), "gemm_16bit");
  EXPECT_EQ(first_chosen({fp8, plain, plain}), "gemm_dequant");
  EXPECT_EQ(first_chosen({plain, transposed(gguf), plain}), "gemm_decode");
  engine = Engine::cpu;
  EXPECT_EQ(chosen(MatmulTensors{fp8, plain, plain}), "gemm_cpu");
}

TEST_F(GemmKernels, FewRowsByQuantizedWeightsTakeADecodeKernel) {
  MatmulTensors tensors;
  const auto of = [&](std::int64_t m, std::int64_t n, std::int64_t k) {
    tensors = dense(m, n, k);
    tensors.b = transposed(*quantized_like(compact({n, k}), Format::mxfp4, kRow));
    return chosen(tensors);
  };
  const auto workspace = [&] {
    const gemm::Lowered call = lowered(tensors);
    return gemm::workspace_bytes(kernels, call.program, site.facts);
  };
  engine = Engine::sm80;
  EXPECT_EQ(of(1, 14336, 4096), "gemm_decode, tile_16x128");
  EXPECT_EQ(of(20, 4096, 4096), "gemm_decode, tile_32x32");
  EXPECT_EQ(of(1, 512, 16384), "gemm_decode, tile_16x32, split_k_reduce");
  EXPECT_EQ(of(2048, 14336, 4096), "gemm_decode, tile_64x128");

  engine = Engine::sm90;
  EXPECT_EQ(of(1, 14336, 4096), "gemm_stream_k, tile_16x128");
  EXPECT_EQ(workspace(), 0U);
  EXPECT_EQ(of(64, 14336, 4096), "gemm_stream_k, tile_64x256, split_k_cluster_2");
  EXPECT_EQ(of(16, 256 * 140, 4096), "gemm_stream_k, tile_16x256");
  EXPECT_GT(workspace(), 0U);
  EXPECT_EQ(of(1, 256, 512), "gemm_decode, tile_16x32");
  EXPECT_EQ(reason_of("gemm_stream_k"), "the weights are too few to share among 132 SMs");
  EXPECT_EQ(of(2048, 14336, 4096), "gemm_dequant");
  EXPECT_NE(reason_of("gemm_decode").find("a weight meets 2048 rows"), std::string::npos);
}

TEST_F(GemmKernels, FewRowsByAWideWeightTakeNoSecondWave) {
  for (const int sms : kSmCounts) {
    SCOPED_TRACE(sms);
    site.facts.sm_count = sms;
    const std::int64_t wave = sms;
    EXPECT_EQ(chosen(dense(16, 128 * wave + 1, 4096)), "gemm_small, tile_64x192");
    EXPECT_EQ(chosen(dense(64, 256 * wave, 4096)), "gemm_small, tile_64x256");
    EXPECT_EQ(first_chosen(dense(16, 256 * wave + 1, 4096)), "gemm_stream_k");
  }
}

TEST_F(GemmKernels, TheDecodeKernelFitsTheGpuAndHasAStepForEverySplit) {
  namespace decode = gemm::decode;
  constexpr std::array kFormats{Format::mxfp4, Format::nvfp4, Format::fp8_block, Format::q8_0,
                                Format::q6_k,  Format::q2_k,  Format::iq1_s};
  engine = Engine::sm80;
  forced = {"gemm_decode"};
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto size = [&](unsigned most_bits) {
      const unsigned most = 2U << random() % most_bits;
      return static_cast<std::int64_t>(random() % most) + 1;
    };
    site.facts.sm_count = kSmCounts[seed % 4];
    site.facts.shared_bytes = std::array{100, 164, 228}[seed % 3] * 1024;
    const Format format = kFormats[seed % kFormats.size()];
    const quant::FormatInfo& info = quant::info_of(format);
    const std::int64_t m = size(8) + 1, n = size(17) + 1, k = 256 * size(7);
    MatmulTensors tensors = dense(m, n, k);
    const std::int64_t line_bytes = k / info.block.elements * info.block.bytes;
    tensors.b =
        transposed(info.is_gguf ? Quantized{format, kRow, k, compact({n, line_bytes}, DType::uint8)}
                                : *quantized_like(compact({n, k}), format, kRow));
    const gemm::Lowered call = lowered(tensors);
    ASSERT_TRUE(chosen(call).starts_with("gemm_decode"));

    const auto shape = decode::TileShape::of(config().tiling);
    const int blocks = config().tiling.slots / site.facts.sm_count;
    const decode::Memory memory(shape,
                                decode::layout_of(call.program.gemms()[0], shape).stage_bytes, 2,
                                decode::Memory::share(site.facts, blocks));
    ASSERT_EQ(memory.stages, 2);
    ASSERT_TRUE(shape.rows == 16 || shape.rows == 32 || shape.rows == 64);
    ASSERT_GE(shape.consumer_threads(), max(shape.rows, shape.columns()));
    ASSERT_LE(blocks * (decode::kProducerThreads + shape.consumer_threads()),
              decode::most_threads(shape.rows));
    ASSERT_EQ(shape.step_k() % info.block.elements, 0);
    ASSERT_LE(config().splits, ceil_div<std::int64_t>(k, shape.step_k()));
  }
}

TEST_F(GemmKernels, EachGemmOfAProgramHasItsOwn) {
  MlpTensors t = moe(4, 128);
  const MlpGradients g{.dout = t.out, .dx = t.out, .dw1 = plain(t.w1), .dw2 = plain(t.w2)};
  precision = Format::fp8_block;
  EXPECT_EQ(chosen(backward(t, g)), "gemm_fp8, gemm_fp8, gemm_fp8, gemm_fp8");
  forced = {"gemm_dequant"};
  EXPECT_EQ(chosen(backward(t, g)), "gemm_dequant, gemm_dequant, gemm_fp8, gemm_fp8");

  precision.reset();
  t.w2 = *quantized_like(plain(t.w2), Format::mxfp4, kColumn);
  EXPECT_EQ(chosen(forward(t)), "gemm_16bit, gemm_dequant");
  EXPECT_EQ(chosen(forward(moe(4, 36))), "gemm_16bit, unfused_glu, gemm_16bit");
}

TEST_F(GemmKernels, KernelsTilesAndSplitKCanBeForcedOnAnyGpu) {
  for (const int sms : kSmCounts) {
    site.facts.sm_count = sms;
    forced = {"gemm_16bit"};
    EXPECT_EQ(chosen(dense(8, 8, 64)), "gemm_16bit");
    forced = {"gemm_small"};
    EXPECT_EQ(chosen(dense(4096, 4096, 4096)), "gemm_small, tile_128x128");
    forced = {"gemm_small", "tile_128x64", "split_k_cluster_4"};
    EXPECT_EQ(chosen(dense(4096, 4096, 200)), listed(forced));
    EXPECT_EQ(chosen(dense(8, 8, 192)), "gemm_small, tile_128x64");  // Three steps.
    forced = {"gemm_16bit", "split_k_reduce"};
    EXPECT_EQ(chosen(dense(8, 8, 64)), "gemm_16bit");
    const gemm::Lowered call = lowered(dense(33, 131, 300));
    EXPECT_EQ(chosen(call), listed(forced));
    const std::size_t bytes = sizeof(float) * 5 * 40 * 136;
    EXPECT_EQ(gemm::workspace_bytes(kernels, call.program, site.facts), bytes);
    EXPECT_GE(gemm::largest_workspace(site, request, call), bytes);
  }
}

TEST_F(GemmKernels, SplitKIgnoresTheLayoutOfOutAndTheSmallKernelTakesOneWave) {
  int small = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto size = [&](unsigned most_bits) {
      const unsigned most = 2U << random() % most_bits;
      return static_cast<int>(random() % most) + 1;
    };
    const int m = size(13), n = size(13), k = size(18);
    site.facts.sm_count = std::array{1, 16, 114, 132}[seed % 4];
    MatmulTensors tensors = dense(m, n, k);
    const std::string kernel = first_chosen(tensors);
    const KernelConfig by_rows = config();
    tensors.out = transposed(compact({n, m}));
    ASSERT_EQ(first_chosen(tensors), kernel);
    const KernelConfig by_columns = config();
    ASSERT_EQ(by_columns.splits, by_rows.splits);
    ASSERT_EQ(by_columns.cluster_splits, by_rows.cluster_splits);
    const int splits = by_rows.splits * by_rows.cluster_splits;
    ASSERT_LE(splits, ceil_div(k, gemm::kStepK));
    if (kernel != "gemm_small") continue;

    ++small;
    ASSERT_TRUE(by_rows.splits == 1 || (by_rows.splits > 8 && by_rows.cluster_splits == 1));
    ASSERT_EQ(8 % by_rows.cluster_splits, 0);
    const auto expect_fits = [&](const gemm::Tiling& t, int rows, int columns) {
      EXPECT_TRUE(t.max_rows == 64 || (t.max_rows == 128 && t.columns <= 128));
      EXPECT_TRUE(t.columns % 64 == 0 && t.columns <= 256);
      EXPECT_LE(ceil_div(rows, t.max_rows) * ceil_div(columns, t.columns) * splits,
                site.facts.sm_count);
    };
    if (m == 1 || n == 1) continue;  // A vector is stored either way.
    expect_fits(by_rows.tiling, m, n);
    const bool swaps = m > 64 || n <= 64;
    expect_fits(by_columns.tiling, swaps ? n : m, swaps ? m : n);
  }
  EXPECT_GT(small, 500);
}

}  // namespace
}  // namespace instride::test
