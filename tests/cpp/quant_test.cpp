// The block-scaled formats: their rules, the GPU kernels' index arithmetic, and bad input.
#include <instride/quant.hpp>

#include <random>

#include "memory.hpp"
#include "quant/host/lower.hpp"
#include "quant/host/support.hpp"
#include "quant/host/validate.hpp"
#include "quant_thread_tiles.hpp"

namespace instride::quant {
namespace {

using test::refused;
using test::succeeded;
using Code = Status::Code;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// Each finite number, what lies halfway to the next, and the floats on either side of that.
template <class Element, class Encode>
void check_every_number(std::uint32_t largest, Encode encode) {
  EXPECT_EQ(Element::decode(largest), Element::kLargest);
  for (const std::uint32_t sign : {0U, Element::kSign}) {
    for (std::uint32_t stored = sign; stored < sign + largest; ++stored) {
      const float value = Element::decode(stored), next = Element::decode(stored + 1);
      const float half = (value + next) / 2;
      EXPECT_EQ(encode(value), stored);
      EXPECT_EQ(encode(std::nextafter(half, value)), stored);
      EXPECT_EQ(encode(half), stored + stored % 2);
      EXPECT_EQ(encode(std::nextafter(half, next)), stored + 1);
    }
    EXPECT_EQ(encode(sign != 0 ? -kInfinity : kInfinity), sign + largest);
    if (Element::kBits == 4) continue;  // It leaves NaN to the scale.
    EXPECT_EQ(encode(sign != 0 ? -kNan : kNan), Element::kSign - 1);
  }
}

/// Stored files and compiled callers hold these numbers.
TEST(Formats, KeepTheirValuesAndBlocks) {
  const std::tuple<std::string, int, int> known[] = {
      {"mxfp8", 32, 32},        {"mxfp8_e5m2", 32, 32},  {"mxfp4", 32, 16},
      {"nvfp4", 16, 8},         {"fp8_block", 128, 128}, {"q8_0", 32, 34},
      {"q4_0", 32, 18},         {"q4_k", 256, 144},      {"q5_k", 256, 176},
      {"q6_k", 256, 210},       {"iq4_nl", 32, 18},      {"q4_1", 32, 20},
      {"q5_0", 32, 22},         {"q5_1", 32, 24},        {"q2_k", 256, 84},
      {"q3_k", 256, 110},       {"iq4_xs", 256, 136},    {"tq2_0", 256, 66},
      {"tq1_0", 256, 54},       {"gguf_mxfp4", 32, 17},  {"gguf_nvfp4", 64, 36},
      {"iq2_xxs", 256, 66},     {"iq2_xs", 256, 74},     {"iq2_s", 256, 82},
      {"iq3_xxs", 256, 98},     {"iq3_s", 256, 110},     {"iq1_s", 256, 50},
      {"iq1_m", 256, 56},       {"int4", 32, 16},        {"int4_gptq", 32, 16},
      {"int4_awq", 32, 16},     {"int8", 128, 128},      {"fp8", 128, 128},
      {"nvfp4_modelopt", 16, 8}};
  for (std::size_t value = 0; value < std::size(known); ++value) {
    const auto format = static_cast<Format>(value);
    const BlockShape block = info_of(format).block;
    EXPECT_EQ(std::tuple(std::string(name(format)), block.elements, block.bytes), known[value]);
  }
  EXPECT_STREQ(name(static_cast<Format>(kFormats.size())), "unknown");
}

TEST(Formats, EachReachesItsOwnTraits) {
  for (const FormatInfo& info : kFormats) {
    with_format(info.read_as, [&]<class Traits>() {
      EXPECT_EQ(Traits::kFormat, info.read_as);
      EXPECT_EQ(is_gguf(info.format), Traits::kIsGguf);
      EXPECT_EQ(has_tensor_scale(info.format), Traits::kHasTensorScale);
      EXPECT_EQ(has_float_scales(info.format), Traits::kScaleBytes == 4);
    });
  }
  EXPECT_EQ(names_with(&FormatInfo::allows_groups), "mxfp8, mxfp8_e5m2 or fp8_block");
  EXPECT_EQ(names_with(&FormatInfo::allows_squares), "fp8_block, int8 or fp8");
}

/// A GGUF block as a thread on a GPU reads it: two neighbours, and two more that are `apart` later.
struct BlockInFours : StridedBlock {
  unsigned own, apart;

  unsigned later(int n) const { return own + n % 2 + n / 2 * apart; }

  std::uint32_t bytes(unsigned index) const {
    std::uint32_t word = 0;
    for (int n = 0; n < 4; ++n) word |= (*this)[index + later(n)] << 8 * n;
    return word;
  }
};

template <class Traits>
void check_gguf_traits(StridedBlock block) {
  for (unsigned i = 0; i < Traits::kBlockElements; ++i) {
    const ScaleMin own = Traits::scale_min(block, i);
    const unsigned span = Traits::kHasSlowScales ? 32 : 16;
    const ScaleMin shared = Traits::kHasOneScale ? ScaleMin{block.float16(0)}
                                                 : Traits::scale_min(block, i / span * span);
    ASSERT_EQ(bits_of(own.scale), bits_of(shared.scale)) << i;
    ASSERT_EQ(bits_of(own.minimum), bits_of(shared.minimum)) << i;
    ASSERT_TRUE(Traits::kZero == 128 || (Traits::quants(block, i) & 0xff) < 128) << i;
  }
  const auto check_four = [&](BlockInFours fours, unsigned i) {
    const std::uint32_t quants = Traits::quants(fours, i);
    for (int n = 0; n < 4; ++n) {
      ASSERT_EQ(quants >> 8 * n & 0xff, Traits::quants(block, i + fours.later(n)) & 0xff) << i;
    }
  };
  for (unsigned i = 0; i < Traits::kBlockElements; i += 4) {
    check_four({block, 0, 2}, i);
    check_four({block, i % 16, 2}, i / 16 * 16);
    check_four({block, i % 16 / 2, 8}, i / 16 * 16);  // As wgmma wants them.
  }
}

TEST(Formats, GgufTraitsKeepWhatTheyPromiseToEveryReader) {
  std::mt19937 random(1);
  for (const FormatInfo& info : kFormats) {
    SCOPED_TRACE(info.name);
    std::vector<std::uint8_t> bytes(info.block.bytes);
    for (int round = 0; round < 16; ++round) {
      std::ranges::generate(bytes, [&] { return static_cast<std::uint8_t>(random()); });
      with_format(info.read_as, [&]<class Traits>() {
        if constexpr (Traits::kIsGguf) check_gguf_traits<Traits>({bytes.data(), 1});
      });
    }
  }
}

TEST(Formats, CastsRoundToEvenAndSaturate) {
  static_assert(E4M3::kLargest == 448 && E5M2::kLargest == 57344 && E2M1::kLargest == 6);
  static_assert(E4M3::kSmallest == 0x1p-9F && E5M2::kSmallest == 0x1p-16F);
  check_every_number<E4M3>(0x7e, E4M3::encode);
  check_every_number<E5M2>(0x7b, E5M2::encode);
  check_every_number<E2M1>(7, [](float x) { return encode_vector(Mxfp4(5, 1), {x}); });
  EXPECT_TRUE(std::isnan(E4M3::decode(0x7f)));
  EXPECT_EQ(E5M2::decode(0xfc), -kInfinity);
}

TEST(Formats, ScalesFollowTheirRules) {
  const std::pair<float, int> examples[] = {{1, 119},       {448, 127},       {450, 128}, {0, 0},
                                            {FLT_MAX, 247}, {kInfinity, 255}, {kNan, 255}};
  for (const auto& [amax, stored] : examples) EXPECT_EQ(Mxfp8(amax, 1).scale, stored);
  EXPECT_EQ(E8M0::decode(0), 0x1p-127F);
  EXPECT_TRUE(std::isnan(E8M0::decode(255)));
  EXPECT_EQ(Nvfp4::tensor_scale_for(0), 1);
  EXPECT_EQ(Nvfp4::tensor_scale_for(2), 1344);
  EXPECT_EQ(Nvfp4(2, 1344).scale, 0x7e);
  EXPECT_EQ(encode_vector(Nvfp4(kInfinity, 1), {-kInfinity, kNan, -448}), 0U);
  EXPECT_EQ(Nvfp4(kInfinity, 1).scale, 0x7f);
  EXPECT_EQ(encode_vector(Nvfp4(0, 1), {-0.0F}), 0U);
  EXPECT_EQ(Fp8Block(0, 1).scale, FLT_MIN);
  EXPECT_TRUE(std::isnan(Fp8Block(kInfinity, 1).scale));
}

TEST(Formats, DividerGivesTheBitsOfADivision) {
  std::mt19937 random(1);
  const auto draw = [&] { return float_of((random() & 0x87ffffffU) + 0x38000000U); };
  for (int i = 0; i < 1000000; ++i) {
    const float dividend = draw(), divisor = std::fabs(draw());
    ASSERT_EQ(Divider(divisor)(dividend), dividend / divisor);
  }
  EXPECT_EQ(bits_of(Divider(3)(-0.0F)), bits_of(-0.0F));
}

TEST(Formats, PackedScalesFillTheirBuffer) {
  EXPECT_EQ(ScaleMatrix::packed_at(0, 8).index(33, 5), 533);
  std::vector<int> uses(packed_bytes(130, 6));
  for (int line = 0; line < 256; ++line) {
    for (int block = 0; block < 8; ++block)
      ++uses.at(ScaleMatrix::packed_at(0, 6).index(line, block));
  }
  EXPECT_EQ(uses, std::vector<int>(2048, 1));
}

template <int Words>
void check_transposition() {
  using Element = std::conditional_t<Words == 4, std::uint16_t, std::uint32_t>;
  std::array<Element, 64> elements{};
  for (int i = 0; i < 64; ++i) elements[i] = 257 * i + 1;
  std::uint32_t vectors[kVector][Words];
  std::memcpy(vectors, elements.data(), sizeof vectors);
  gpu::transpose(vectors);
  std::memcpy(elements.data(), vectors, sizeof vectors);
  for (int i = 0; i < 64; ++i) EXPECT_EQ(elements[i], 257 * (i % 8 * 8 + i / 8) + 1);
}

TEST(ThreadTiles, Transpose) {
  check_transposition<4>();
  check_transposition<8>();
}

Tensor transposed(Tensor tensor) {
  std::swap(tensor.shape[tensor.rank - 1], tensor.shape[tensor.rank - 2]);
  std::swap(tensor.strides[tensor.rank - 1], tensor.strides[tensor.rank - 2]);
  return tensor;
}

class Quantize : public testing::Test {
 protected:
  static constexpr std::int64_t kGuardBytes = 64;

  static std::size_t bytes_in(const Tensor& compact) {
    return element_bytes(compact.dtype) *
           (compact.rank == 0 ? 1 : compact.shape[0] * compact.strides[0]);
  }

  /// With what follows it, which must stay as it was.
  static std::string contents(const Tensor& compact) {
    return {static_cast<const char*>(compact.data), bytes_in(compact) + kGuardBytes};
  }

  void allocate(Tensor& tensor) {
    tensor.data = memory.garbage(bytes_in(tensor) + kGuardBytes).data;
  }

  Quantized allocated(const Result<Quantized>& shapes) {
    Quantized q = *shapes;
    allocate(q.data);
    if (q.scales) allocate(*q.scales);
    if (q.tensor_scale) allocate(*q.tensor_scale);
    return q;
  }

  template <class Tensors>
  Status run(const Tensors& tensors) {
    const auto plan = *Plan<QuantDescription, Tensors>::create({Device::cpu(), DType::float32});
    workspace = memory.garbage(plan.workspace_bytes(tensors));
    return plan.run(tensors, workspace);
  }

  void compare_thread_tiles(const Tensor& x, const Result<Quantized>& shapes) {
    const Quantized expected = allocated(shapes);
    ASSERT_TRUE(succeeded(run(QuantizeTensors{x, expected})));
    Quantized q = allocated(shapes);
    q.tensor_scale = expected.tensor_scale;
    const Problem p = lower(q, x, workspace.data);
    for (int line = 0; p.grouped && line < p.scale_lines; ++line) {
      for (int i = 0; i < p.scale_count; ++i) p.clear_scale(line, i);
    }
    for (int number = 0; number <= p.tiles; ++number) {
      with_encoder(q.format,
                   [&]<class Encoder>() { quantize_by_thread_tiles<Encoder>(p, p.tile(number)); });
    }
    EXPECT_TRUE(contents(q.data) == contents(expected.data));
    EXPECT_TRUE(contents(q.scales.value_or(x)) == contents(expected.scales.value_or(x)));
  }

  test::Memory memory;
  Workspace workspace;
};

TEST_F(Quantize, ThreadTilesGiveTheBitsOfTheCpuEngine) {
  const Tensor offsets = memory.integers({0, 40, 40, 41, 132, 171});
  int compared = 0;
  for (const Tensor& stored :
       {memory.random({2, 136, 144}), memory.random({175, 133}), memory.random({176, 184})}) {
    for (int i = 0; i < 5 * 3 * 2 * 2 * 2; ++i) {
      SCOPED_TRACE(i);
      const Tensor x = i % 2 == 0 ? stored : transposed(stored);
      const auto shapes =
          quantized_like(x, static_cast<Format>(i / 24), static_cast<BlockAxis>(i / 8 % 3),
                         static_cast<ScaleLayout>(i / 4 % 2),
                         i / 2 % 2 == 0 ? std::nullopt : std::optional(offsets));
      if (!shapes.ok()) continue;
      compare_thread_tiles(x, *shapes);
      ++compared;
    }
  }
  EXPECT_EQ(compared, 3 * 38 + 2 * 20);
}

TEST_F(Quantize, GroupsReadBackAndTheRestIsZero) {
  const Tensor x = memory.filled({70, 1}, 3), out = memory.untouched_like(x);
  const Quantized q = allocated(quantized_like(x, Format::mxfp8, BlockAxis::column,
                                               ScaleLayout::plain, memory.integers({1, 34})));
  ASSERT_TRUE(succeeded(run(QuantizeTensors{x, q})));
  EXPECT_EQ(contents(q.scales.value_or(x)).substr(0, 5), std::string({120, 120, 120, 0, '\xff'}));
  ASSERT_TRUE(succeeded(run(DequantizeTensors{q, out})));
  std::vector<float> expected(34, 3);
  expected.resize(70);
  EXPECT_EQ(test::Memory::values(out), expected);
}

TEST(QuantKernels, EachEngineHasOneWithTheSameWorkspace) {
  const Site site{Device::cuda(), {.compute_capability = 90, .sm_count = 108}, {}};
  const Tensor x = Tensor::compact(nullptr, DType::bfloat16, site.device, {64, 64});
  const Tensor offsets = Tensor::compact(nullptr, DType::int32, site.device, {2});
  const Problem nvfp4 = lower(*quantized_like(x, Format::nvfp4), x, nullptr);
  const Problem grouped = lower(
      *quantized_like(x, Format::mxfp8, BlockAxis::row, ScaleLayout::plain, offsets), x, nullptr);
  for (const Engine engine : {Engine::sm90, Engine::sm80, Engine::cpu}) {
    const auto& making = choose_kernel(quantize_table(), engine, site, nullptr, nvfp4);
    const auto& reading = choose_kernel(dequantize_table(), engine, site, nullptr, nvfp4);
    EXPECT_STREQ(making.name, engine == Engine::cpu ? "quantize_cpu" : "quantize_tiled");
    EXPECT_STREQ(reading.name, engine == Engine::cpu ? "dequantize_cpu" : "dequantize_tiled");
    EXPECT_EQ(making.workspace_for(nvfp4, site.facts), sizeof(float));
    EXPECT_EQ(reading.workspace_for(nvfp4, site.facts), 0U);
    EXPECT_EQ(making.workspace_for(grouped, site.facts), 3 * sizeof(GroupEnd));
    EXPECT_EQ(reading.workspace_for(grouped, site.facts), 3 * sizeof(GroupEnd));
  }
}

TEST_F(Quantize, RefusesBadInput) {
  const Tensor x = memory.random({3, 64}), out = memory.untouched_like(x);
  EXPECT_TRUE(refused(quantized_like(x, Format::q4_k).status(), Code::unsupported, {"q4_k"}));
  EXPECT_TRUE(refused(quantized_like(x, Format::mxfp8, BlockAxis::both).status(),
                      Code::invalid_value, {"square", "mxfp8"}));
  EXPECT_TRUE(refused(quantized_like(memory.zeros({4}), Format::mxfp8).status(),
                      Code::invalid_value, {"x has shape (4"}));

  const Quantized good = allocated(quantized_like(x, Format::nvfp4));
  const auto refuses = [&](const auto& change, Code code, const char* words) {
    Quantized q = good;
    change(q);
    EXPECT_TRUE(refused(run(QuantizeTensors{x, q}), code, {words}));
    EXPECT_TRUE(refused(run(DequantizeTensors{q, out}), code, {words}));
  };
  refuses(
      [&](Quantized& q) {
        q.scales = memory.zeros({3, 2}, DType::uint8);
      },
      Code::invalid_value, "(3, 4)");
  refuses([&](Quantized& q) { q.scales = memory.zeros({3, 4}); }, Code::invalid_type, "uint8");
  refuses([](Quantized& q) { q.scale_layout = ScaleLayout::packed; }, Code::invalid_value, "512");
  refuses([](Quantized& q) { q.tensor_scale.reset(); }, Code::invalid_value, "tensor_scale");
  refuses([](Quantized& q) { q.length = 66; }, Code::invalid_value, "takes 33");
  refuses([&](Quantized& q) { q.offsets = memory.integers({3}); }, Code::invalid_value, "offsets");
  EXPECT_TRUE(test::Memory::is_untouched(out));
  EXPECT_EQ(contents(good.data).find_first_not_of('\xff'), std::string::npos);
}

}  // namespace
}  // namespace instride::quant
