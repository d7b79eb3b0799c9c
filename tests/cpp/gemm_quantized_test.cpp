// What GEMMs of quantised operands compute, on the cpu engine. In float32 they have the bits of
// plain GEMMs of the dequantised values.
#include <cmath>

#include "gemm/host/operands.hpp"
#include "gemm_call.hpp"
#include "quant/host/validate.hpp"

namespace instride::test {
namespace {

constexpr auto kRow = BlockAxis::row, kColumn = BlockAxis::column;
constexpr std::array kEightBits{Format::mxfp8, Format::mxfp8_e5m2, Format::fp8_block};
constexpr std::array kMakeable{Format::mxfp8, Format::mxfp8_e5m2, Format::fp8_block, Format::mxfp4,
                               Format::nvfp4};

/// With partial blocks on every axis, and several of 128 in a group.
constexpr MlpSizes kSizes{.tokens = 330, .hidden = 141, .width = 70};

Tensor dequantized(GemmCall& call, const Quantized& q) {
  const Tensor out = call.untouched_like(quant::values_like(q, DType::float32));
  const QuantDescription description{Device::cpu(), DType::float32};
  EXPECT_TRUE(succeeded(call.plan_and_run(description, DequantizeTensors{q, out})));
  return out;
}

Tensor values_of(GemmCall& call, const Factor& operand) {
  const Quantized* q = gemm::quantized(operand);
  return q != nullptr ? dequantized(call, *q) : plain(operand);
}

/// As `precision` quantises a weight.
Quantized weight(GemmCall& call, const Factor& w, Format format, BlockAxis axis) {
  return call.quantize(plain(w), format, format == Format::fp8_block ? BlockAxis::both : axis);
}

Quantized by_groups(GemmCall& call, const Tensor& x, Format format, const Tensor& offsets) {
  return call.quantize(x, format, kColumn, ScaleLayout::plain, offsets);
}

/// Sets the rows that belong to no group, in a compact matrix.
void fill_rest(const Tensor& x, const Tensor& offsets, float value) {
  const std::int64_t end = static_cast<const std::int32_t*>(offsets.data)[GemmCall::kGroups - 1];
  std::fill_n(static_cast<float*>(x.data) + end * x.shape[1], (x.shape[0] - end) * x.shape[1],
              value);
}

std::vector<float> multiplied(Matmul& call, const Factor& a, const Factor& b) {
  MatmulTensors t = call.tensors;
  t.a = a;
  t.b = b;
  t.out = call.untouched_like(t.out);
  if (t.dbias) t.dbias = t.probs = std::nullopt;
  EXPECT_TRUE(succeeded(call.plan_and_run(call.description, t)));
  return Memory::values(t.out);
}

testing::AssertionResult multiplies_values(Matmul& call, const Factor& a, const Factor& b) {
  if (multiplied(call, a, b) == multiplied(call, values_of(call, a), values_of(call, b))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the result is not that of the values";
}

/// `x` with each block axis, scale layout and order of storage that the format has.
std::vector<Quantized> every_way(Matmul& call, const Tensor& x, Format format) {
  std::vector<Quantized> ways;
  for (const BlockAxis axis : {kRow, kColumn}) {
    const auto layout = format == Format::fp8_block ? ScaleLayout::plain : ScaleLayout::packed;
    ways.push_back(call.quantize(x, format, axis, layout));
    ways.push_back(transposed(call.quantize(transposed(x), format, axis)));
  }
  if (format == Format::fp8_block) ways.push_back(call.quantize(x, format, BlockAxis::both));
  return ways;
}

TEST(QuantizedOperands, StandForTheirValuesInEveryFormAndLayout) {
  for (const Form form : {Form::dense, Form::m_grouped, Form::k_grouped}) {
    for (const Format format : kMakeable) {
      SCOPED_TRACE(text("form ", static_cast<int>(form), ", ", name(format)));
      Matmul call(form, 133, 301, 135);
      const Tensor a = plain(call.tensors.a), b = plain(call.tensors.b);
      const auto as = every_way(call, a, format), bs = every_way(call, b, format);
      for (std::size_t i = 0; i < as.size(); ++i) {
        EXPECT_TRUE(multiplies_values(call, as[i], bs[(i + 1) % bs.size()])) << i;
      }
      EXPECT_TRUE(multiplies_values(call, a, bs[0]) && multiplies_values(call, as[0], b));
    }
  }
}

TEST(QuantizedOperands, BlocksRestartAtEachGroup) {
  for (const Format format : kEightBits) {
    Matmul call(Form::k_grouped, 133, 500, 7);
    const MatmulTensors& t = call.tensors;
    const auto layout = format == Format::mxfp8 ? ScaleLayout::packed : ScaleLayout::plain;
    EXPECT_TRUE(multiplies_values(call, call.quantize(plain(t.a), format, kRow, layout, t.offsets),
                                  call.quantize(plain(t.b), format, kColumn, layout, t.offsets)))
        << name(format);
  }
}

TEST(QuantizedOperands, ReadEveryGgufType) {
  for (const quant::FormatInfo& info : quant::kFormats) {
    const Format format = info.format;
    if (!quant::is_gguf(format)) continue;
    Matmul call(Form::m_grouped, 9, 512, 37);
    const std::int64_t bytes = quant::line_bytes(format, 512);
    const Tensor data = call.zeros({call.kGroups, 37, bytes}, DType::uint8);
    // With this bit clear in every byte, each float16 is finite.
    std::generate_n(static_cast<std::uint8_t*>(data.data), call.kGroups * 37 * bytes,
                    [pick = std::minstd_rand(1)]() mutable { return pick() >> 8 & 0xbf; });
    const Quantized b{.format = format, .length = 512, .data = data};
    EXPECT_TRUE(multiplies_values(call, call.tensors.a, transposed(b))) << name(format);
  }
}

TEST(QuantizedOperands, KeepTheLeastScaleAndANanScale) {
  Matmul call(Form::dense, 1, 1, 2);
  call.tensors.bias = call.tensors.probs = std::nullopt;
  const Quantized b = call.quantize(call.filled({1, 2}, 1), Format::mxfp8, kColumn);
  std::fill_n(static_cast<std::uint8_t*>(b.data.data), 2, 0x38);  // 1 in E4M3.
  std::copy_n(std::array<std::uint8_t, 2>{0, 255}.begin(), 2,
              static_cast<std::uint8_t*>(b.scales->data));
  const std::vector<float> out = multiplied(call, call.filled({1, 1}, 1), b);
  EXPECT_EQ(out[0], 0x1p-127F);
  EXPECT_TRUE(std::isnan(out[1]));
}

using Results = std::vector<std::vector<float>>;

Results both_directions(Mlp& call) {
  EXPECT_TRUE(succeeded(call.run()) && succeeded(call.run_backward()));
  const MlpGradients& g = call.gradients;
  Results results;
  for (const Tensor& t : {call.tensors.out, *g.dx, *g.dprobs, *g.dw1, *g.dw2, *g.db1, *g.db2}) {
    results.push_back(Memory::values(t));
  }
  return results;
}

TEST(QuantizedOperands, ServeTheWholeMlpWhetherGatheredOrNot) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    for (const BlockAxis axis : {kRow, kColumn}) {
      Mlp call(rows, kSizes);
      MlpTensors& t = call.tensors;
      t.x = call.quantize(plain(t.x), Format::mxfp4, axis);
      t.w1 = call.quantize(plain(t.w1), Format::fp8_block, BlockAxis::both);
      t.w2 = call.quantize(plain(t.w2), Format::nvfp4, axis, ScaleLayout::packed);
      const Results found = both_directions(call);
      for (Factor* operand : {&t.x, &t.w1, &t.w2}) *operand = values_of(call, *operand);
      EXPECT_TRUE(found == both_directions(call));
    }
  }
}

TEST(Precision, QuantisesEachPlainOperandOfAGemm) {
  for (const Format format : kMakeable) {
    for (const Form form : {Form::dense, Form::m_grouped, Form::k_grouped}) {
      if (form == Form::k_grouped && !quant::has_8_bits(format)) continue;
      SCOPED_TRACE(text("form ", static_cast<int>(form), ", ", name(format)));
      Matmul call(form, 133, 301, 135);
      const MatmulTensors& t = call.tensors;
      if (form == Form::m_grouped) fill_rest(plain(t.a), *t.offsets, 0);
      const bool is_k_grouped = form == Form::k_grouped;
      const Quantized a = call.quantize(plain(t.a), format, kRow, ScaleLayout::plain,
                                        is_k_grouped ? t.offsets : std::nullopt);
      const Quantized b = is_k_grouped ? by_groups(call, plain(t.b), format, *t.offsets)
                                       : weight(call, t.b, format, kColumn);
      const std::vector<float> expected = multiplied(call, a, b);
      EXPECT_TRUE(multiplied(call, t.a, t.b) != expected);

      call.description.precision = format;
      if (form == Form::m_grouped) fill_rest(plain(t.a), *t.offsets, 1e30F);
      EXPECT_TRUE(multiplied(call, t.a, t.b) == expected);
      EXPECT_TRUE(multiplied(call, t.a, b) == expected);
      EXPECT_TRUE(multiplied(call, a, t.b) == expected);
    }
  }
}

std::vector<float> grouped_multiplied(Mlp& call, const Factor& a, const Factor& b,
                                      const Tensor& like) {
  const MatmulTensors t{a, b, call.untouched_like(like), call.tensors.offsets};
  EXPECT_TRUE(succeeded(call.plan_and_run(MatmulDescription{Device::cpu(), DType::float32}, t)));
  return Memory::values(t.out);
}

TEST(Precision, ForwardIsTheCompositionOfItsSteps) {
  for (const Format format : kMakeable) {
    Mlp call(Rows::grouped, kSizes);
    MlpTensors& t = call.tensors;
    t.b2.reset();
    fill_rest(plain(t.x), *t.offsets, 0);
    call.glu.x = call.quantize(plain(t.x), format, kRow);
    call.glu.w1 = weight(call, t.w1, format, kColumn);
    ASSERT_TRUE(succeeded(call.run_glu()));
    const auto out = grouped_multiplied(call, call.quantize(*call.glu.a, format, kRow),
                                        weight(call, t.w2, format, kColumn), t.out);

    fill_rest(plain(t.x), *t.offsets, 1e30F);
    call.description.precision = format;
    ASSERT_TRUE(succeeded(call.run()));
    EXPECT_TRUE(Memory::values(t.out) == out) << name(format);
  }
}

TEST(Precision, BackwardIsTheCompositionOfItsSteps) {
  for (const Format format : kEightBits) {
    SCOPED_TRACE(name(format));
    Mlp call(Rows::grouped, kSizes);
    MlpTensors& t = call.tensors;
    MlpGradients& g = call.gradients;
    GluBackwardTensors& first = call.glu_backward;
    t.b2 = g.db2 = first.b2 = std::nullopt;
    ASSERT_TRUE(succeeded(call.run()));
    first.dout = call.quantize(g.dout, format, kRow);
    first.w2 = weight(call, t.w2, format, kRow);
    ASSERT_TRUE(succeeded(call.run_glu_backward()));
    const auto columns = [&](const Tensor& x) { return by_groups(call, x, format, *t.offsets); };
    const Results expected{
        Memory::values(*first.dprobs),
        grouped_multiplied(call, call.quantize(*first.dc, format, kRow),
                           transposed(weight(call, t.w1, format, kRow)), *g.dx),
        grouped_multiplied(call, transposed(columns(plain(t.x))), columns(*first.dc), *g.dw1),
        grouped_multiplied(call, transposed(columns(*first.a)), columns(g.dout), *g.dw2)};
    const auto backward = [&] {
      for (auto* gradient : {&g.dprobs, &g.dx, &g.dw1, &g.dw2})
        *gradient = call.untouched_like(**gradient);
      EXPECT_TRUE(succeeded(call.run_backward()));
      return Results{Memory::values(*g.dprobs), Memory::values(*g.dx), Memory::values(*g.dw1),
                     Memory::values(*g.dw2)};
    };

    call.description.precision = format;
    for (const Tensor& rows : {plain(t.x), g.dout, *t.c}) fill_rest(rows, *t.offsets, NAN);
    EXPECT_TRUE(backward() == expected);
    t.x = columns(plain(t.x));
    t.w2 = first.w2;
    EXPECT_TRUE(backward() == expected);
  }
}

TEST(Precision, ARoutingGathersAsItQuantises) {
  for (const Format format : kEightBits) {
    Mlp routed(Rows::routed, kSizes);
    routed.description.precision = format;
    const Results found = both_directions(routed);

    // The same rows, sorted by hand.
    Mlp sorted(Rows::grouped, {kSizes.tokens * kSizes.choices, kSizes.hidden, kSizes.width});
    const MlpTensors& from = routed.tensors;
    MlpTensors& to = sorted.tensors;
    sorted.description.precision = format;
    std::tie(to.w1, to.w2, to.b1, to.b2) = std::tie(from.w1, from.w2, from.b1, from.b2);
    std::int32_t row = 0;
    const auto move = [&](const Tensor& source, std::int64_t index, const Tensor& target,
                          std::int64_t size) {
      std::copy_n(static_cast<const float*>(source.data) + index * size, size,
                  static_cast<float*>(target.data) + row * size);
    };
    for (int expert = 0; expert < Mlp::kGroups; ++expert) {
      for (std::int64_t entry = 0; entry < kSizes.tokens * kSizes.choices; ++entry) {
        if (static_cast<const std::int32_t*>(from.expert_ids->data)[entry] != expert) continue;
        move(plain(from.x), entry / kSizes.choices, plain(to.x), kSizes.hidden);
        move(routed.gradients.dout, entry / kSizes.choices, sorted.gradients.dout, kSizes.hidden);
        move(*from.probs, entry, *to.probs, 1);
        ++row;
      }
      static_cast<std::int32_t*>(to.offsets->data)[expert] = row;
    }
    const Results expected = both_directions(sorted);
    // The gradients of the weights and the biases, which do not depend on the order of the tokens.
    EXPECT_TRUE(std::equal(found.begin() + 3, found.end(), expected.begin() + 3)) << name(format);
  }
}

TEST(Precision, TakesAnySizeOfZero) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    for (const MlpSizes sizes :
         {MlpSizes{.tokens = 0}, {.hidden = 0}, {.width = 0}, {.choices = 0}}) {
      if (rows == Rows::grouped && sizes.choices == 0) continue;
      for (const Format format : kEightBits) {
        // No GEMM then has both a K above 0 and a result that counts, so rounding changes nothing.
        Mlp exact(rows, sizes), call(rows, sizes);
        call.description.precision = format;
        EXPECT_TRUE(both_directions(call) == both_directions(exact)) << name(format);
      }
    }
  }
}

void expect_copies_of(Mlp& call, const Tensor& x, const QuantizedCopies& copies) {
  for (const Quantized& q : {*copies.rows, *copies.columns}) {
    const Quantized expected = call.quantize(x, q.format, q.axis, q.scale_layout, q.offsets);
    EXPECT_TRUE(Memory::bytes(q.data) == Memory::bytes(expected.data));
    EXPECT_TRUE(Memory::bytes(*q.scales) == Memory::bytes(*expected.scales));
  }
}

TEST(QuantizedCopies, HaveTheBitsOfQuantisingWithOrWithoutThePlainResult) {
  for (const Format format : kEightBits) {
    SCOPED_TRACE(name(format));
    Mlp call(Rows::grouped, kSizes);
    const auto layout = format == Format::mxfp8 ? ScaleLayout::packed : ScaleLayout::plain;
    const auto room = [&](const Tensor& x) {
      return QuantizedCopies{call.room_for(x, format, kRow, layout),
                             call.room_for(x, format, kColumn, layout, call.tensors.offsets)};
    };
    GluBackwardTensors& back = call.glu_backward;
    const Tensor a = *call.glu.a, again = *back.a, dc = *back.dc;
    for (int round = 0; round < 2; ++round) {
      call.glu.a_copies = room(a);
      back.a_copies = room(again);
      back.dc_copies = room(dc);
      ASSERT_TRUE(succeeded(call.run_glu()) && succeeded(call.run_glu_backward()));
      expect_copies_of(call, a, call.glu.a_copies);
      expect_copies_of(call, again, back.a_copies);
      expect_copies_of(call, dc, back.dc_copies);
      call.glu.a = back.a = back.dc = std::nullopt;
    }
  }
}

}  // namespace
}  // namespace instride::test
