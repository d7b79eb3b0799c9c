// The copies that a precision lowers to, and which quantised operands sm90 serves.
#include "gemm_site.hpp"
#include "quant/host/validate.hpp"

namespace instride::test {
namespace {

using gemm::Gemm;
using gemm::Lowered;
using quant::Problem;

constexpr auto kRow = BlockAxis::row, kColumn = BlockAxis::column;

class QuantizedSupport : public GemmSupport {
 protected:
  Quantized like(std::initializer_list<std::int64_t> shape, Format format, BlockAxis axis,
                 const std::optional<Tensor>& groups = {}) const {
    return *quantized_like(compact(shape), format, axis, ScaleLayout::plain, groups);
  }

  static MlpGradients all_of(const MlpTensors& t) {
    return {.dout = t.out, .dx = t.out, .dw1 = plain(t.w1), .dw2 = plain(t.w2)};
  }
};

/// "64x200 grouped, ...": the lines and length of each quantisation, and its flags.
std::string quantizations(const Lowered& call) {
  std::vector<std::string> found;
  for (const std::optional<Problem>& p : call.program.quantizations) {
    if (!p) continue;
    found.push_back(text(p->lines, "x", p->length, p->sources != nullptr ? " gathered" : "",
                         p->lines_in_groups ? " in groups" : "", p->grouped ? " grouped" : "",
                         p->padded ? " padded" : "", p->squares ? " squares" : "",
                         p->data.along == 1 ? "" : " across"));
  }
  return listed(found);
}

TEST_F(QuantizedSupport, APrecisionMakesOnlyTheCopiesThatAreRead) {
  const MlpTensors t = moe(4, 48);
  EXPECT_EQ(quantizations(backward(t, all_of(t))), "");
  EXPECT_EQ(backward(t, all_of(t)).program.group_ends, nullptr);

  precision = Format::mxfp8;
  EXPECT_EQ(quantizations(forward(t)), "200x64 gathered in groups, 96x64, 64x48 across");
  EXPECT_EQ(quantizations(backward(t, all_of(t))),
            "200x64 gathered in groups, 64x200 gathered grouped across, "
            "64x200 gathered grouped across, 64x96 across, 48x64");
  const Lowered dx = backward(t, {.dout = t.out, .dx = t.out});
  EXPECT_EQ(quantizations(dx), "200x64 gathered in groups, 64x96 across, 48x64");
  const Gemm& first = dx.program.gemm_slots[0];
  EXPECT_TRUE(first.out_copies.rows && first.out_copies.only && !first.out_copies.complete);
  EXPECT_FALSE(first.out_copies.columns || first.activations_copies.columns);
  const Lowered db1 = backward(t, {.dout = t.out, .dx = t.out, .db1 = compact({4, 96})});
  EXPECT_FALSE(db1.program.gemm_slots[0].out_copies.only);

  precision = Format::fp8_block;
  const Lowered all = backward(t, all_of(t));
  EXPECT_EQ(quantizations(all),
            "200x64 gathered in groups, 64x200 gathered grouped padded, "
            "64x200 gathered grouped padded, 64x96 squares, 48x64 squares");
  EXPECT_TRUE(all.program.quantizations[0]->crosses(*all.program.quantizations[1]));
  for (const Gemm& p : all.program.gemms()) {
    EXPECT_EQ(p.gather, gemm::Gather::none);
    for (const gemm::QuantizedOperand& quantized : {*p.a_quant, *p.b_quant}) {
      EXPECT_TRUE(quantized.along_k && quantized.problem.length == p.k);
      EXPECT_TRUE(quantized.problem.data.along == 1 && quantized.problem.data.line % 128 == 0);
      EXPECT_EQ(quantized.problem.scales.line, 1);
    }
  }
}

TEST_F(QuantizedSupport, WithAPrecisionNoStrideChangesTheEngineOrTheWorkspace) {
  const MlpTensors t = moe(4, 6);
  MlpTensors odd = t;
  plain(odd.x).strides = {3, 301};
  odd.w1 = compact({4, 64, 12});
  odd.w2 = transposed(compact({4, 64, 6}));
  for (const Format format : {Format::mxfp8, Format::fp8_block, Format::mxfp4, Format::nvfp4}) {
    precision = format;
    EXPECT_EQ(answer(forward(odd)), "sm90") << name(format);
    EXPECT_EQ(forward(odd).intermediate_bytes, forward(t).intermediate_bytes);
    if (!quant::has_8_bits(format)) continue;
    EXPECT_EQ(answer(backward(odd, all_of(t))), "sm90") << name(format);
    EXPECT_EQ(backward(odd, all_of(t)).intermediate_bytes,
              backward(t, all_of(t)).intermediate_bytes);
  }
}

TEST_F(QuantizedSupport, SquaresAreTurnedToRunAlongTheDepth) {
  const Lowered call =
      matmul(compact({8, 256}), like({256, 384}, Format::fp8_block, BlockAxis::both));
  const Gemm& gemm = call.program.gemm_slots[0];
  const Problem& p = gemm.b_quant->problem;
  EXPECT_TRUE(gemm.b_quant->along_k && p.lines == 384 && p.length == 256);
  EXPECT_TRUE(p.data.line == 1 && p.data.along == 384 && p.scales.line == 1 && p.scales.along == 3);
  EXPECT_TRUE(gemm.b.rows == 256 && gemm.b.columns == 384 && gemm.b.row_stride() == 0);
  EXPECT_EQ(answer(call), "sm90");
}

TEST_F(QuantizedSupport, Sm90NeedsBlocksAlongTheDepthAndAlignedData) {
  const Tensor a = compact({64, 64});
  const Quantized b = like({64, 64}, Format::mxfp8, kColumn);
  EXPECT_EQ(answer(matmul(a, b)), "sm90");
  EXPECT_EQ(answer(matmul(transposed(b), transposed(like({64, 64}, Format::nvfp4, kRow)))), "sm90");
  EXPECT_EQ(answer(matmul(a, transposed(b))),
            "b has blocks along its last axis; the engine needs them along K, the "
            "second-last");
  EXPECT_EQ(declined.at(0).operand, "b");
  EXPECT_TRUE(answer(matmul(transposed(b), a)).starts_with("a is quantised but b is not"));
  EXPECT_EQ(answer(matmul(a, like({64, 72}, Format::mxfp8, kColumn))),
            "b.data has row stride 72; the engine needs a multiple of 16 elements (16 bytes)");
  EXPECT_EQ(answer(matmul(transposed(like({64, 64}, Format::mxfp4, kColumn)), b)),
            "a.data has stride 64 along its last axis; the engine needs 1");
  EXPECT_EQ(answer(matmul(strided({8, 63}, {64, 1}), like({63, 64}, Format::mxfp4, kColumn))),
            "b has 63 elements along K; in mxfp4 the engine needs an even number");
}

TEST_F(QuantizedSupport, Sm90TakesGgufForAWeightThatIsContiguousAlongTheDepth) {
  Quantized w{.format = Format::q4_k, .length = 256, .data = compact({64, 144}, DType::uint8)};
  EXPECT_EQ(answer(matmul(compact({8, 256}), transposed(w))), "sm90");
  EXPECT_TRUE(answer(matmul(w, transposed(w))).starts_with("a is in q4_k"));
  w.data = transposed(compact({144, 64}, DType::uint8));
  EXPECT_EQ(answer(matmul(compact({8, 256}), transposed(w))),
            "b.data has stride 64 along its second-last axis; the engine needs 1");
}

TEST_F(QuantizedSupport, Sm90NeedsBothOperandsOfAWgradInGroups) {
  const Quantized rows = like({200, 64}, Format::fp8_block, kColumn, offsets);
  const Tensor unquantized = compact({200, 64});
  EXPECT_EQ(answer(matmul(transposed(rows), rows, offsets)), "sm90");
  EXPECT_TRUE(answer(matmul(transposed(unquantized), rows, offsets))
                  .starts_with("b is quantised but a is not"));
  EXPECT_TRUE(answer(matmul(transposed(rows), like({200, 64}, Format::mxfp8, kColumn), offsets))
                  .starts_with("b has blocks that do not restart"));
  EXPECT_EQ(answer(matmul(like({64, 208}, Format::mxfp8, kRow, offsets),
                          like({208, 64}, Format::mxfp8, kColumn, offsets), offsets)),
            "a.data has stride 208 along its second-last axis; the engine needs 1");
  precision = Format::mxfp8;
  EXPECT_EQ(answer(matmul(transposed(rows), unquantized, offsets)), "sm90");
  precision = Format::fp8_block;
  EXPECT_TRUE(
      answer(matmul(transposed(rows), unquantized, offsets)).starts_with("a is already quantised"));
}

TEST_F(QuantizedSupport, ReasonsAboutTheMlpAreInTheCallersOrientation) {
  MlpTensors t = moe(4, 32);
  const MlpGradients all = all_of(t);
  t.w1 = like({4, 64, 64}, Format::mxfp8, kColumn);
  EXPECT_EQ(answer(forward(t)), "sm90");
  EXPECT_EQ(answer(backward(t, all)),
            "w1 has blocks along its second-last axis; the engine needs them along K, "
            "the last");
  t.x = like({100, 64}, Format::mxfp8, kRow);
  EXPECT_TRUE(answer(forward(t)).starts_with("x is quantised; with expert_ids"));
}

}  // namespace
}  // namespace instride::test
