// Every operation gives the same bits through the C API as through the C++ API.
#include <instride/attention.hpp>
#include <instride/cache.hpp>
#include <instride/gemm.hpp>
#include <instride/sparse.hpp>

#include "c_call.hpp"

namespace instride::test {
namespace {

constexpr Device kCpu = Device::cpu();
constexpr DType kFloat = DType::float32;

class COperations : public testing::Test, public Memory {
 protected:
  template <class Plan, class Description, class... Tensors>
  void run(const Description& description, const Tensors&... tensors) {
    const Result<Plan> plan = Plan::create(description);
    ASSERT_TRUE(succeeded(plan.status()));
    ASSERT_TRUE(succeeded(plan->run(tensors..., garbage(plan->workspace_bytes(tensors...)))));
  }

  Tensor blank(Tensor like) {
    like.data = garbage(bytes_in(like)).data;
    return like;
  }

  Quantized blank(Quantized like) {
    like.data = blank(like.data);
    if (like.scales) like.scales = blank(*like.scales);
    if (like.tensor_scale) like.tensor_scale = blank(*like.tensor_scale);
    return like;
  }

  Quantized quantized(const Tensor& x, Format format, BlockAxis axis = BlockAxis::row,
                      ScaleLayout layout = ScaleLayout::plain) {
    const Quantized q = blank(*quantized_like(x, format, axis, layout));
    run<QuantizePlan>(QuantDescription{kCpu, kFloat}, QuantizeTensors{x, q});
    return q;
  }

  Tensor matrix(std::int64_t rows, std::initializer_list<std::int32_t> entries) {
    return Tensor::compact(integers(entries).data, DType::int32, kCpu,
                           {rows, std::ssize(entries) / rows});
  }

  /// `explain` must describe just these outputs, in this order, and `run` must give their bits.
  void expect_same(CCall call, const Named& expected) {
    const std::size_t given = call.arguments.size();
    for (const auto& [name, tensor] : expected) call.want(name);
    instride_explanation explanation;
    std::size_t bound = 0;
    ASSERT_TRUE(gave(call.explain(explanation), INSTRIDE_OK));
    ASSERT_TRUE(gave(call.bound(bound), INSTRIDE_OK));
    EXPECT_STREQ(explanation.engine, "cpu");
    EXPECT_LE(explanation.workspace_bytes, bound);
    ASSERT_EQ(explanation.output_count, expected.size());

    call.arguments.resize(given);
    std::vector<Tensor> found;
    for (const auto& [name, tensor] : expected) {
      const instride_output& output = explanation.outputs[found.size()];
      ASSERT_STREQ(output.name, name);
      EXPECT_STREQ(output.dtype, instride::name(tensor.dtype)) << name;
      EXPECT_TRUE(std::ranges::equal(std::span(output.shape, output.ndim), shape_of(tensor)))
          << name;
      dlpack::Tensor& shared = call.give(name, found.emplace_back(blank(tensor)));
      shared.dtype = {static_cast<dlpack::TypeCode>(output.type_code), output.type_bits, 1};
      shared.strides = nullptr;
    }
    ASSERT_TRUE(gave(call.run(garbage(explanation.workspace_bytes)), INSTRIDE_OK));
    for (std::size_t i = 0; i < found.size(); ++i) {
      EXPECT_EQ(bytes(found[i]), bytes(expected[i].second)) << expected[i].first;
    }
  }

  static Named with(Named first, const Named& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  Indexer indexer() {
    return {.q = random({3, 2, 128}), .k = random({9, 128}), .weights = random({3, 2})};
  }

  IndexerGradients gradients_of(const Indexer& i) {
    return {blank(i.q), blank(i.k), blank(i.weights)};
  }

  static Named named(const IndexerGradients& g) {
    return {{"dq", g.dq}, {"dk", g.dk}, {"dweights", g.dweights}};
  }

  const Tensor offsets_ = integers({2, 2, 6});
  const SparseDescription sparse_{kCpu, kFloat};

 private:
  static std::size_t bytes_in(const Tensor& tensor) {
    std::size_t size = element_bytes(tensor.dtype);
    for (const std::int64_t extent : shape_of(tensor)) size *= extent;
    return size;
  }
};

TEST_F(COperations, AttentionAndItsBackward) {
  const AttentionDescription description{.device = kCpu,
                                         .dtype = kFloat,
                                         .heads = 4,
                                         .kv_heads = 2,
                                         .head_size = 8,
                                         .value_head_size = 6,
                                         .scale = 0.5F,
                                         .window_left = 2,
                                         .window_right = 1,
                                         .align = Align::top_left,
                                         .softcap = 3.0F,
                                         .dropout = 0.25F};
  AttentionTensors t{random({2, 5, 4, 8}), random({2, 7, 2, 8}), random({2, 7, 2, 6}),
                     zeros({2, 5, 4, 6}), zeros({2, 4, 5})};
  t.sinks = random({4});
  t.bias = random({1, 4, 5, 7});
  t.seqlens_k = integers({7, 4});
  t.seed = 11;
  AttentionGradients g{random_like(t.out),  blank(t.q),      blank(t.k),    blank(t.v),
                       random_like(*t.lse), blank(*t.sinks), blank(*t.bias)};
  run<AttentionPlan>(description, t);
  run<AttentionBackwardPlan>(description, t, g);

  COptions options{real("scale", 0.5),        integer("window_left", 2), integer("window_right", 1),
                   word("align", "top_left"), integer("softcap", 3),     real("dropout", 0.25),
                   integer("seed", 11)};
  const Named inputs{{"q", t.q},          {"k", t.k},        {"v", t.v},
                     {"sinks", *t.sinks}, {"bias", *t.bias}, {"seqlens_k", *t.seqlens_k}};
  const Named results{{"out", t.out}, {"lse", *t.lse}};
  expect_same(CCall("attention", options, inputs), results);
  expect_same(
      CCall("attention_backward", options,
            with(with(inputs, results), {{"dout", g.dout}, {"dlse", *g.dlse}})),
      {{"dq", g.dq}, {"dk", g.dk}, {"dv", g.dv}, {"dsinks", *g.dsinks}, {"dbias", *g.dbias}});

  const Tensor seed = zeros({1}, DType::int64);
  *static_cast<std::int64_t*>(seed.data) = 11;
  options.pop_back();
  expect_same(CCall("attention", options, with(inputs, {{"seed", seed}})), {{"out", t.out}});
}

TEST_F(COperations, AppendToAnE4m3CacheAndAttendToIt) {
  const auto cache = [&] { return zeros({3, 2, 1, 8}, DType::uint8); };
  const AppendTensors t{random({1, 3, 1, 8}), random({1, 3, 1, 8}), cache(), cache(),
                        integers({3}),        matrix(1, {2, 0})};
  run<AppendPlan>(CacheDescription{kCpu, kFloat}, t);
  const Named place{{"seqlens_k", t.seqlens_k}, {"page_table", *t.page_table}};
  const Tensor keys = cache(), values = cache();
  const CCall append("append_to_cache", {},
                     with(place, {{"k", t.k}, {"v", t.v}, {"k_cache", keys}, {"v_cache", values}}));
  ASSERT_TRUE(gave(append.run(), INSTRIDE_OK));
  EXPECT_NE(bytes(keys), bytes(cache()));
  EXPECT_EQ(bytes(keys), bytes(t.k_cache));
  EXPECT_EQ(bytes(values), bytes(t.v_cache));

  const AttentionTensors a{.q = random({1, 3, 2, 8}),
                           .k = keys,
                           .v = values,
                           .out = zeros({1, 3, 2, 8}),
                           .seqlens_k = t.seqlens_k,
                           .page_table = t.page_table};
  run<AttentionPlan>(AttentionDescription{.device = kCpu,
                                          .dtype = kFloat,
                                          .heads = 2,
                                          .kv_heads = 1,
                                          .head_size = 8,
                                          .causal = true},
                     a);
  CCall attend("attention", {integer("causal", 1)}, with(place, {{"q", a.q}, {"v", values}}));
  attend.give("k", keys).dtype.code = dlpack::TypeCode::float8_e4m3fn;
  expect_same(std::move(attend), {{"out", a.out}});
}

TEST_F(COperations, MergeAndItsBackward) {
  const auto part = [&] { return AttentionPart{random({3, 2, 4}), random({2, 3})}; };
  const MergeTensors t{part(), part(), part()};
  const MergeGradients g{random({3, 2, 4}), random({2, 3}), part(), part()};
  run<MergePlan>(CacheDescription{kCpu, kFloat}, t);
  run<MergeBackwardPlan>(CacheDescription{kCpu, kFloat}, t, g);
  const Named inputs{
      {"out_a", t.a.out}, {"lse_a", t.a.lse}, {"out_b", t.b.out}, {"lse_b", t.b.lse}};
  const Named results{{"out", t.merged.out}, {"lse", t.merged.lse}};
  expect_same(CCall("merge_attention", {}, inputs), results);
  expect_same(
      CCall("merge_attention_backward", {},
            with(with(inputs, results), {{"dout", g.dout}, {"dlse", *g.dlse}})),
      {{"dout_a", g.da.out}, {"dlse_a", g.da.lse}, {"dout_b", g.db.out}, {"dlse_b", g.db.lse}});
}

TEST_F(COperations, MatmulWithItsDefaultsAndAddingToOut) {
  const Tensor a = random({5, 7}), b = random({7, 3});
  MatmulTensors t{a, b, zeros({5, 3})};
  run<MatmulPlan>(MatmulDescription{kCpu, kFloat}, t);
  expect_same(CCall("matmul", {}, {{"a", a}, {"b", b}}), {{"out", t.out}});

  t = {.a = a, .b = b, .out = filled({5, 3}, 1), .alpha = 2, .beta = 3};
  run<MatmulPlan>(MatmulDescription{kCpu, kFloat}, t);
  const Tensor out = filled({5, 3}, 1);
  const CCall call("matmul", {real("alpha", 2), real("beta", 3)},
                   {{"a", a}, {"b", b}, {"out", out}});
  ASSERT_TRUE(gave(call.run(), INSTRIDE_OK));
  EXPECT_EQ(values(out), values(t.out));
}

TEST_F(COperations, MatmulFoldsLeadingAxesAndAddsABias) {
  const Tensor a = random({6, 7}), b = random({7, 3}), bias = random({3});
  const MatmulTensors t{.a = a, .b = b, .out = zeros({6, 3}), .bias = bias};
  run<MatmulPlan>(MatmulDescription{kCpu, kFloat}, t);
  const Tensor x = Tensor::compact(a.data, kFloat, kCpu, {2, 3, 7});
  expect_same(CCall("matmul", {}, {{"a", x}, {"b", b}, {"bias", bias}}),
              {{"out", Tensor::compact(t.out.data, kFloat, kCpu, {2, 3, 3})}});
}

TEST_F(COperations, MatmulOfQuantisedFactors) {
  const Quantized a = quantized(random({5, 64}), Format::nvfp4);
  const Quantized b =
      quantized(random({64, 3}), Format::nvfp4, BlockAxis::column, ScaleLayout::packed);
  for (const DType dtype : {kFloat, DType::float16}) {
    const MatmulTensors t{a, b, zeros({5, 3}, dtype)};
    run<MatmulPlan>(MatmulDescription{kCpu, dtype}, t);
    CCall call("matmul");
    call.give("a", a).axis = nullptr;
    call.give("b", b).dtype = dtype == kFloat ? nullptr : "float16";
    expect_same(std::move(call), {{"out", t.out}});
  }
}

TEST_F(COperations, GroupedMatmulOverRowsAndOverDepth) {
  const Tensor a = random({6, 32}), w = random({3, 32, 5}), bias = random({3, 5});
  const MatmulTensors rows{a, w, zeros({6, 5}), offsets_, bias};
  run<MatmulPlan>(MatmulDescription{kCpu, kFloat, {}, Format::mxfp8}, rows);
  expect_same(CCall("grouped_matmul", {word("precision", "mxfp8")},
                    {{"a", a}, {"w", w}, {"bias", bias}, {"offsets", offsets_}}),
              {{"out", rows.out}});

  const Tensor left = random({4, 6}), right = random({6, 5});
  const MatmulTensors wgrad{left, right, zeros({3, 4, 5}), offsets_, {}, zeros({3, 5})};
  run<MatmulPlan>(MatmulDescription{kCpu, kFloat}, wgrad);
  expect_same(CCall("grouped_matmul", {}, {{"a", left}, {"w", right}, {"offsets", offsets_}}),
              {{"out", wgrad.out}, {"dbias", *wgrad.dbias}});
}

TEST_F(COperations, GroupedMlpAndMoeAndTheirBackwards) {
  for (const bool routed : {false, true}) {
    const Tensor x = random({routed ? 3 : 6, 4}), w1 = random({3, 4, 16}), w2 = random({3, 8, 4});
    const Tensor probs = routed ? random({3, 2}) : random({6});
    const Tensor groups = routed ? matrix(3, {0, 2, 1, 0, 2, 1}) : offsets_;
    MlpTensors t{.x = x,
                 .w1 = w1,
                 .w2 = w2,
                 .out = blank(x),
                 .probs = probs,
                 .b1 = random({3, 16}),
                 .b2 = random({3, 4}),
                 .c = zeros({6, 16})};
    (routed ? t.expert_ids : t.offsets) = groups;
    const MlpGradients g{random_like(x), blank(x),     blank(probs), blank(w1),
                         blank(w2),      blank(*t.b1), blank(*t.b2)};
    const MlpDescription description{kCpu, kFloat, Activation::swiglu_oai, 2, 1.5F};
    run<MlpPlan>(description, t);
    run<MlpBackwardPlan>(description, t, g);

    const COptions options{word("activation", "swiglu_oai"), integer("interleave", 2),
                           real("limit", 1.5)};
    const Named inputs{{"x", x},
                       {"w1", w1},
                       {"w2", w2},
                       {"b1", *t.b1},
                       {"b2", *t.b2},
                       {routed ? "expert_weights" : "probs", probs},
                       {routed ? "expert_ids" : "offsets", groups}};
    expect_same(CCall(routed ? "moe" : "grouped_mlp", options, inputs),
                {{"out", t.out}, {"c", *t.c}});
    const auto backward = [&] {
      return CCall(routed ? "moe_backward" : "grouped_mlp_backward", options,
                   with(inputs, {{"c", *t.c}, {"dout", g.dout}}));
    };
    expect_same(backward(), {{"dx", *g.dx},
                             {"dw1", *g.dw1},
                             {"dw2", *g.dw2},
                             {routed ? "dexpert_weights" : "dprobs", *g.dprobs},
                             {"db1", *g.db1},
                             {"db2", *g.db2}});
    expect_same(backward(), {{"dx", *g.dx}});
  }
}

TEST_F(COperations, GluAndItsBackwardWithQuantisedCopies) {
  const Tensor x = random({6, 4}), w1 = random({3, 4, 64}), w2 = random({3, 32, 4});
  const Tensor probs = random({6}), dout = random({6, 4}), a = zeros({6, 32}), c = zeros({6, 64});
  const Quantized by_rows = blank(*quantized_like(a, Format::mxfp8));
  const Quantized by_columns =
      blank(*quantized_like(c, Format::mxfp8, BlockAxis::column, ScaleLayout::plain, offsets_));
  const GluBackwardTensors g{dout,     w2,           offsets_, c,  blank(c),
                             blank(a), blank(probs), probs,    {}, {{}, by_columns}};
  run<GluPlan>(MlpDescription{kCpu, kFloat},
               GluTensors{x, w1, offsets_, a, c, probs, {}, {by_rows}});
  run<GluBackwardPlan>(MlpDescription{kCpu, kFloat}, g);
  const auto expect_copy = [&](CCall call, const char* name, const Quantized& expected,
                               const Named& outputs) {
    const Quantized copy = blank(expected);
    call.give(name, copy);
    expect_same(std::move(call), outputs);
    EXPECT_EQ(bytes(copy.data), bytes(expected.data));
    EXPECT_EQ(bytes(*copy.scales), bytes(*expected.scales));
  };

  const Named inputs{{"x", x}, {"w1", w1}, {"offsets", offsets_}, {"probs", probs}};
  expect_copy(CCall("grouped_glu", {}, inputs), "a_copies.rows", by_rows, {{"out", a}, {"c", c}});
  expect_copy(CCall("grouped_glu", {}, inputs), "a_copies.rows", by_rows, {});
  expect_copy(
      CCall("grouped_glu_backward", {},
            {{"dout", dout}, {"w2", w2}, {"offsets", offsets_}, {"c", c}, {"probs", probs}}),
      "dc_copies.columns", by_columns, {{"dc", *g.dc}, {"a", *g.a}, {"dprobs", *g.dprobs}});
}

TEST_F(COperations, QuantizeAndDequantize) {
  const Tensor x = random({48, 5});
  const Quantized q = quantized(x, Format::nvfp4, BlockAxis::column, ScaleLayout::packed);
  const DequantizeTensors t{q, zeros({48, 5}, DType::bfloat16)};
  run<DequantizePlan>(QuantDescription{kCpu, DType::bfloat16}, t);
  COptions options{word("format", "nvfp4"), word("axis", "column"), word("scale_layout", "packed"),
                   integer("length", 48)};
  const Named buffers{{"data", q.data}, {"scales", *q.scales}, {"tensor_scale", *q.tensor_scale}};
  expect_same(CCall("quantize", options, {{"x", x}}), buffers);
  expect_same(CCall("quantize", {options.begin(), options.end() - 1}, {{"x", x}}), buffers);
  options.push_back(word("dtype", "bfloat16"));
  expect_same(CCall("dequantize", options, buffers), {{"out", t.out}});
}

TEST_F(COperations, SparseAttentionAndItsBackward) {
  const SparseAttentionTensors t{
      random({2, 2, 576}), random({5, 576}), matrix(2, {0, 4, 2, 1, -1, 3}),
      zeros({2, 2, 512}),  zeros({2, 2}),    integers({2, 3}),
      random({2})};
  const SparseAttentionGradients g{random_like(t.out), blank(t.q), blank(t.kv), blank(*t.sinks),
                                   random({2, 2})};
  run<SparseAttentionPlan>(sparse_, t);
  run<SparseAttentionBackwardPlan>(sparse_, t, g);
  const Named inputs{{"q", t.q},
                     {"kv", t.kv},
                     {"indices", t.indices},
                     {"lengths", *t.lengths},
                     {"sinks", *t.sinks}};
  const Named results{{"out", t.out}, {"lse", *t.lse}};
  expect_same(CCall("sparse_attention", {}, inputs), results);
  expect_same(CCall("sparse_attention_backward", {},
                    with(with(inputs, results), {{"dout", g.dout}, {"dlse", *g.dlse}})),
              {{"dq", g.dq}, {"dkv", g.dkv}, {"dsinks", *g.dsinks}});
}

TEST_F(COperations, IndexerScoresAndTheirBackwardAndBothSelections) {
  const Indexer i = indexer();
  const Tensor scores = zeros({3, 9});
  const IndexerBackwardTensors backward{i, random({3, 9}), gradients_of(i)};
  const Top top{zeros({3, 4}), zeros({3, 4}, DType::int32)};
  const Named inputs{{"q", i.q}, {"k", i.k}, {"weights", i.weights}};
  const Named chosen{{"values", top.values}, {"indices", top.indices}};

  run<IndexerScoresPlan>(sparse_, IndexerScoresTensors{i, scores});
  expect_same(CCall("indexer_scores", {}, inputs), {{"out", scores}});
  run<IndexerBackwardPlan>(sparse_, backward);
  expect_same(CCall("indexer_scores_backward", {}, with(inputs, {{"dscores", backward.dscores}})),
              named(backward.gradients));
  run<TopkPlan>(sparse_, TopkTensors{backward.dscores, top});
  expect_same(CCall("topk", {integer("k", 4)}, {{"scores", backward.dscores}}), chosen);
  run<IndexerTopkPlan>(sparse_, IndexerTopkTensors{i, top});
  expect_same(CCall("indexer_topk", {integer("count", 4)}, inputs), chosen);
}

TEST_F(COperations, IndexerLossAndItsBackward) {
  IndexerLossInputs in{indexer(), random({3, 2, 512}), random({9, 512}), random({3, 2})};
  in.indexer.scale = 0.125F;
  in.attention_scale = 0.0625F;
  const IndexerLossTensors t{in, zeros({})};
  const IndexerLossBackwardTensors backward{in, filled({}, 2), gradients_of(in.indexer)};
  run<IndexerLossPlan>(sparse_, t);
  run<IndexerLossBackwardPlan>(sparse_, backward);
  const COptions options{real("scale", 0.125), real("attention_scale", 0.0625)};
  const Named inputs{{"index_q", in.indexer.q},
                     {"index_k", in.indexer.k},
                     {"weights", in.indexer.weights},
                     {"q", in.q},
                     {"kv", in.kv},
                     {"lse", in.lse}};
  expect_same(CCall("indexer_loss", options, inputs), {{"out", t.loss}});
  expect_same(CCall("indexer_loss_backward", options, with(inputs, {{"dloss", backward.dloss}})),
              named(backward.gradients));
}

}  // namespace
}  // namespace instride::test
