// A bad quantised operand, copy or precision is refused by name, and leaves the outputs untouched.
#include "gemm_faults.hpp"

namespace instride::test {
namespace {

constexpr auto kRow = BlockAxis::row, kColumn = BlockAxis::column;
constexpr auto kPlain = ScaleLayout::plain, kPacked = ScaleLayout::packed;

Quantized& quantized(Factor& operand) { return std::get<Quantized>(operand); }

TEST(ValidateQuantized, Operands) {
  Matmul call(Form::m_grouped, 10, 70, 4);
  MatmulTensors& t = call.tensors;
  t.a = call.quantize(plain(t.a), Format::nvfp4, kRow);
  t.b = call.quantize(plain(t.b), Format::mxfp8, kColumn, kPacked);
  expect_refusals<MatmulRun>(
      std::move(call),
      {
          FAULT(kValue,
                "a.scales has shape (10, 4); it must be the values' shape in blocks = (10, 5)",
                quantized(c.tensors.a).scales->shape[1] = 4),
          FAULT(kValue, "b.scales has 512 bytes; packed, it must have 1536",
                quantized(c.tensors.b).scales->shape[0] = 512),
          FAULT(kValue, "b.scales is missing", quantized(c.tensors.b).scales.reset()),
          FAULT(kValue, "a.tensor_scale is missing", quantized(c.tensors.a).tensor_scale.reset()),
          FAULT(kValue, "b.format is 99", quantized(c.tensors.b).format = static_cast<Format>(99)),
          FAULT(kType, "b.data has dtype bool", quantized(c.tensors.b).data.dtype = DType::boolean),
          FAULT(kValue, "a.scales is on cuda:0",
                quantized(c.tensors.a).scales->device = Device::cuda()),
          FAULT(kValue, "a.data has shape (10, 35) and null data",
                quantized(c.tensors.a).data.data = nullptr),
          FAULT(kValue, "b has shape (3, 70, 4); it must be (G, K, N) = (3, 69, 4)",
                quantized(c.tensors.a).length = 69),
          FAULT(kValue, "overlaps a.data", quantized(c.tensors.a).data.data = c.tensors.out.data),
          FAULT(kValue, "overlaps b.scales",
                quantized(c.tensors.b).scales->data = c.tensors.out.data),
          FAULT(kValue, "overlaps a.tensor_scale",
                quantized(c.tensors.a).tensor_scale->data = c.tensors.out.data),
          FAULT(kValue, "a.offsets is given; an operand has them only if",
                c.tensors.a = c.room_for(c.zeros({10, 70}), Format::mxfp8, kColumn, kPlain,
                                         c.tensors.offsets)),
      });
}

TEST(ValidateQuantized, OperandsWhoseGroupsDivideK) {
  Matmul call(Form::k_grouped);
  MatmulTensors& t = call.tensors;
  t.a = call.quantize(plain(t.a), Format::mxfp8, kRow, kPacked, t.offsets);
  expect_refusals<MatmulRun>(
      std::move(call),
      {
          FAULT(kValue, "a.offsets is not the call's", c.tensors.offsets = c.integers({1, 2, 3})),
          FAULT(kValue, "a.offsets is not the call's",
                quantized(c.tensors.a).offsets->shape[0] = 2),
          FAULT(kValue, "a.offsets is given; an operand", quantized(c.tensors.a).axis = kColumn,
                quantized(c.tensors.a).length = 10),
          FAULT(kValue, "dbias is given, but b is quantised",
                c.tensors.b = c.room_for(plain(c.tensors.b), Format::mxfp8, kColumn)),
          FAULT(kUnsupported, "precision is nvfp4; a GEMM whose offsets divide K needs",
                c.description.precision = Format::nvfp4),
      });
}

TEST(ValidateQuantized, Precision) {
  expect_refusals<MatmulRun>(
      Matmul(Form::dense),
      {
          FAULT(kValue, "precision is q4_k; GGUF", c.description.precision = Format::q4_k),
          FAULT(kValue, "precision is 99, which is no Format",
                c.description.precision = static_cast<Format>(99)),
          FAULT(kUnsupported, "a has 1099511627776 tiles", c.description.precision = Format::mxfp8,
                c.tensors = {c.zeros({1, 1}), c.zeros({1, 0}), c.zeros({1, 0})},
                plain(c.tensors.a).shape = {1 << 27, 1 << 27},
                plain(c.tensors.b).shape[0] = 1 << 27, c.tensors.out.shape[0] = 1 << 27),
      });
  expect_refusals<MlpBackwardRun>(
      Mlp(Rows::routed),
      {
          FAULT(kUnsupported, "precision is mxfp4; a backward needs",
                c.description.precision = Format::mxfp4),
          FAULT(kValue, "x.offsets is given; an operand",
                c.tensors.x = c.room_for(plain(c.tensors.x), Format::mxfp8, kColumn, kPlain,
                                         c.integers({1, 2, 3}))),
      });
}

TEST(ValidateQuantized, Copies) {
  Mlp call(Rows::grouped);
  GluTensors& t = call.glu;
  t.a_copies = {call.room_for(*t.a, Format::mxfp8, kRow),
                call.room_for(*t.a, Format::fp8_block, kColumn, kPlain, t.offsets)};
  expect_refusals<GluRun>(
      std::move(call),
      {
          FAULT(kValue, "a is absent, and a_copies has no copy", c.glu.a.reset(),
                c.glu.a_copies = {}),
          FAULT(kValue, "a_copies.rows.axis is wrong",
                c.glu.a_copies.rows = c.glu.a_copies.columns),
          FAULT(kValue, "a_copies.rows has shape (10, 8); it must be (M, I) = (10, 4)",
                c.glu.a_copies.rows = c.room_for(*c.glu.c, Format::mxfp8, kRow)),
          FAULT(kUnsupported, "a_copies.rows is in mxfp4",
                c.glu.a_copies.rows = c.room_for(*c.glu.a, Format::mxfp4, kRow)),
          FAULT(kValue, "a_copies.rows.offsets is given",
                c.glu.a_copies.rows =
                    c.room_for(*c.glu.a, Format::mxfp8, kRow, kPlain, c.glu.offsets)),
          FAULT(kValue, "a_copies.columns.offsets is missing",
                c.glu.a_copies.columns = c.room_for(*c.glu.a, Format::mxfp8, kColumn)),
          FAULT(kValue, "a_copies.columns.offsets is not the call's",
                c.glu.offsets = c.integers({1, 2, 3})),
          FAULT(kValue, "a_copies.columns.scales has shape (2, 4); it must be",
                c.glu.a_copies.columns->scales->shape[0] = 2),
          FAULT(kValue, "overlaps a_copies.rows.data",
                c.glu.a_copies.columns->data = c.glu.a_copies.rows->data),
          FAULT(kValue, "overlaps x", c.glu.a_copies.rows->scales->data = plain(c.glu.x).data),
      });
  expect_refusals<GluBackwardRun>(
      Mlp(Rows::grouped),
      {
          FAULT(kValue, "dc is absent, and dc_copies has no copy", c.glu_backward.dc.reset()),
          FAULT(kValue, "dc_copies.rows has shape (10, 4); it must be (M, 2I)",
                c.glu_backward.dc_copies.rows = c.room_for(*c.glu.a, Format::mxfp8, kRow)),
          FAULT(kValue, "b2 is given, but dout is quantised",
                c.glu_backward.dout = c.room_for(c.gradients.dout, Format::mxfp8, kRow)),
          FAULT(kUnsupported, "precision is nvfp4; a backward",
                c.description.precision = Format::nvfp4),
      });
}

}  // namespace
}  // namespace instride::test
