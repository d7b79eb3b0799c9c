// Bad input to a GEMM is refused by name, and leaves the outputs untouched.
#include <cmath>

#include "gemm_faults.hpp"

namespace instride::test {
namespace {

/// Spoils each tensor in each way that any tensor can be. `names` are the tensors, outputs last.
template <class Run>
void expect_every_tensor_checked(typename Run::Call valid, const char* names) {
  const auto list = Run::arguments(valid);
  std::vector<std::string> found;
  for (std::size_t index = 0; index < list.all.size(); ++index) {
    if (list.all[index].tensor == nullptr) continue;
    const bool is_output = index + list.outputs >= list.all.size();
    const std::string name = list.all[index].name;
    found.push_back(is_output ? "[" + name + "]" : name);
    const auto expect = [&](Status::Code code, const std::string& message, auto apply) {
      auto spoiled = valid;
      apply(const_cast<Tensor&>(*Run::arguments(spoiled).all[index].tensor));
      expect_refusal<Run>(valid, spoiled, code, message);
    };
    expect(kValue, name + " is on cuda:0", [](Tensor& t) { t.device = Device::cuda(); });
    expect(kType, name + " has dtype bool", [](Tensor& t) { t.dtype = DType::boolean; });
    expect(kValue, name + " has shape", [](Tensor& t) { t.rank = 0; });
    // A dense GEMM's a may have any leading axes, and b then disagrees with its last.
    const bool has_any_rank = name == "a" && std::string_view(names).starts_with("a, b, bias");
    expect(kValue, (has_any_rank ? "b" : name) + " has shape", [](Tensor& t) { t.rank += 2; });
    expect(kValue, name + " has shape", [](Tensor& t) { t.data = nullptr; });
    // Which of two tensors that disagree is named depends on the order of the checks.
    for (int axis = 0; axis < list.all[index].tensor->rank; ++axis) {
      expect(kValue, " has shape", [&](Tensor& t) { t.shape[axis] += 2; });
    }
    if (!is_output) continue;
    expect(kValue, name + " (shape", [&](Tensor& t) { t.data = list.all[0].tensor->data; });
    expect(kValue, "overlaps itself", [](Tensor& t) { t.strides[0] = 0; });
  }
  EXPECT_EQ(listed(found), names);
  EXPECT_TRUE(succeeded((valid.*Run::kRun)()));
}

TEST(ValidateGemm, EveryTensorOfEveryPlan) {
  expect_every_tensor_checked<MatmulRun>(Matmul(Form::dense), "a, b, bias, probs, [out]");
  expect_every_tensor_checked<MatmulRun>(Matmul(Form::m_grouped),
                                         "a, b, offsets, bias, probs, [out]");
  expect_every_tensor_checked<MlpRun>(Mlp(Rows::grouped),
                                      "x, w1, w2, offsets, probs, b1, b2, [out], [c]");
  expect_every_tensor_checked<MatmulRun>(Matmul(Form::k_grouped),
                                         "a, b, offsets, probs, [out], [dbias]");
  expect_every_tensor_checked<MlpRun>(Mlp(Rows::routed),
                                      "x, w1, w2, expert_ids, probs, b1, b2, [out], [c]");
  expect_every_tensor_checked<MlpBackwardRun>(
      Mlp(Rows::routed),
      "x, w1, w2, expert_ids, probs, b1, b2, c, dout, [dx], [dprobs], [dw1], [dw2], [db1], [db2]");
  expect_every_tensor_checked<GluRun>(Mlp(Rows::grouped), "x, w1, offsets, probs, b1, [a], [c]");
  expect_every_tensor_checked<GluBackwardRun>(
      Mlp(Rows::grouped), "dout, w2, offsets, c, probs, b2, [dc], [a], [dprobs]");
}

TEST(ValidateGemm, Matmul) {
  expect_refusals<MatmulRun>(
      Matmul(Form::dense),
      {
          FAULT(kType, "a has dtype int32", c.description.dtype = DType::int32),
          FAULT(kValue, "engine is 7", c.description.engine = static_cast<Engine>(7)),
          FAULT(kUnsupported, "engine is set to sm80", c.description.engine = Engine::sm80),
          FAULT(kValue, "alpha is nan", c.tensors.alpha = NAN),
          FAULT(kValue, "beta is inf", c.tensors.beta = INFINITY),
          FAULT(kType, "out has dtype float16; it must be float32",
                c.tensors.out.dtype = DType::float16),
          FAULT(kValue, "b has shape (5, 4); it must be (K, N) = (6, 4)",
                plain(c.tensors.b).shape[0] = 5),
          FAULT(kValue, "b has shape (3, 6, 4); it must have rank 2",
                c.tensors.b = c.zeros({3, 6, 4})),
          FAULT(kValue, "probs is given without bias", c.tensors.bias.reset()),
          FAULT(kValue, "dbias is given, but", c.tensors.dbias = c.zeros({4})),
          FAULT(kValue, "out has shape (10, 4); it must be (..., N) = (2, 5, 4)",
                c.tensors.a = c.zeros({2, 5, 6})),
          FAULT(kUnsupported, "a has shape (2, 5, 6) and strides (6, 12, 1); its leading axes",
                c.tensors.a = c.zeros({2, 5, 6}), plain(c.tensors.a).strides = {6, 12, 1},
                c.tensors.out = c.zeros({2, 5, 4})),
          FAULT(kUnsupported, "a has 9223372036854775807 rows", c.tensors.a = c.zeros({1, 1, 6}),
                plain(c.tensors.a).strides = {0, 0, 1},
                plain(c.tensors.a).shape = {1LL << 40, 1LL << 40, 6}),
          FAULT(kUnsupported, "a has 1073741825 rows",
                plain(c.tensors.a).shape[0] = gemm::kMaxSize + 1),
          FAULT(kUnsupported, "b has 1073741825 columns",
                plain(c.tensors.b).shape[1] = gemm::kMaxSize + 1),
      });
  expect_refusals<MatmulRun>(Matmul(Form::m_grouped),
                             {
                                 FAULT(kValue, "offsets has shape (4,); it must be (G,) = (3,)",
                                       c.tensors.offsets = c.integers({0, 1, 2, 3})),
                                 FAULT(kUnsupported, "b has 1048577 groups",
                                       plain(c.tensors.b).shape[0] = gemm::kMaxGroups + 1),
                             });
  expect_refusals<MatmulRun>(
      Matmul(Form::k_grouped),
      {
          FAULT(kValue, "bias is given, but b has rank 2", c.tensors.bias = c.zeros({3, 4})),
          FAULT(kValue, "probs has shape (10,); it must be (K,)", c.tensors.probs = c.zeros({10})),
          FAULT(kUnsupported, "offsets has 1048577 groups",
                c.tensors.offsets->shape[0] = gemm::kMaxGroups + 1),
      });
}

TEST(ValidateGemm, MlpOptions) {
  expect_refusals<MlpRun>(
      Mlp(Rows::grouped),
      {
          FAULT(kType, "x has dtype int64", c.description.dtype = DType::int64),
          FAULT(kValue, "activation is 4", c.description.activation = static_cast<Activation>(4)),
          FAULT(kValue, "interleave is 0", c.description.interleave = 0),
          FAULT(kValue, "interleave is 3; it must divide I, which is 4",
                c.description.interleave = 3),
          FAULT(kValue, "interleave is 4294967300", c.description.interleave = (1LL << 32) + 4),
          FAULT(kValue, "limit is 0", c.description.limit = 0),
          FAULT(kValue, "limit is nan", c.description.limit = NAN),
          FAULT(kValue, "geglu takes none", c.description.limit = 7,
                c.description.activation = Activation::geglu),
      });
  expect_refusals<MlpRun>(
      Mlp(Rows::grouped, {}, Activation::srelu),
      {
          FAULT(kValue, "srelu is not gated", c.description.interleave = 1),
          FAULT(kValue, "srelu takes none", c.description.limit = 7),
          FAULT(kValue, "b1 has shape (3, 8); it must be (G, I)", c.tensors.b1 = c.zeros({3, 8})),
      });
}

TEST(ValidateGemm, MlpTensors) {
  expect_refusals<MlpRun>(
      Mlp(Rows::routed),
      {
          FAULT(kValue, "are both given", c.tensors.offsets = c.integers({1, 2, 3})),
          FAULT(kValue, "are both absent", c.tensors.expert_ids.reset()),
          FAULT(kValue, "an even number of columns", plain(c.tensors.w1).shape[2] = 7),
          FAULT(kValue, "it must be (G, I, H) = (3, 4, 6)",
                c.tensors.w2 = transposed(plain(c.tensors.w2))),
          FAULT(kValue, "it must be (M * k, 2I) = (20, 8)", c.tensors.c->shape[0] = 10),
          FAULT(kUnsupported, "expert_ids has 10737418240 entries",
                c.tensors.expert_ids->shape[1] = gemm::kMaxSize),
      });
}

TEST(ValidateGemm, Backward) {
  expect_refusals<MlpBackwardRun>(
      Mlp(Rows::grouped),
      {
          FAULT(kValue, "c is absent", c.tensors.c.reset()),
          FAULT(kValue, "dprobs is given without probs", c.tensors.probs.reset()),
          FAULT(kValue, "db1 is given without b1", c.tensors.b1.reset()),
          FAULT(kValue, "db2 is given without b2", c.tensors.b2.reset()),
          FAULT(kValue, "overlaps dw1", c.gradients.dw2->data = c.gradients.dw1->data),
      });
  expect_refusals<GluBackwardRun>(
      Mlp(Rows::grouped),
      {
          FAULT(kType, "dout has dtype bool", c.description.dtype = DType::boolean),
          FAULT(kValue, "which is 4 in w2", c.description.interleave = 8),
          FAULT(kValue, "dprobs is given without probs", c.glu_backward.probs.reset()),
          FAULT(kValue, "overlaps c", c.glu_backward.dc = c.glu_backward.c),
      });
}

TEST(ValidateGemm, OnlyTheGradientsOfParametersMayBeWider) {
  Mlp call(Rows::grouped);
  MlpTensors& t = call.tensors;
  MlpGradients& g = call.gradients;
  for (Tensor* tensor : {&plain(t.x), &plain(t.w1), &plain(t.w2), &*t.b1, &*t.c, &g.dout, &*g.dx})
    tensor->dtype = DType::bfloat16;
  call.description.dtype = DType::bfloat16;
  const MlpBackwardPlan plan = *MlpBackwardPlan::create(call.description);
  EXPECT_TRUE(succeeded(plan.explain(t, g).status()));
  t.probs->dtype = DType::bfloat16;
  EXPECT_TRUE(refused(plan.explain(t, g).status(), kType, {"dprobs has dtype float32"}));
  g.dx->dtype = DType::float32;
  EXPECT_TRUE(refused(plan.explain(t, g).status(), kType, {"dx has dtype float32"}));
  EXPECT_EQ(plan.workspace_bytes(t, g), 0U);
}

TEST(ValidateGemm, Workspace) {
  Mlp call(Rows::routed);
  const MlpPlan plan = *MlpPlan::create(call.description);
  const std::size_t bytes = plan.workspace_bytes(call.tensors);
  auto* memory = static_cast<char*>(call.garbage(bytes + 16).data);
  EXPECT_TRUE(refused(plan.run(call.tensors, {memory, bytes - 1}), kValue, {"this call needs"}));
  EXPECT_TRUE(refused(plan.run(call.tensors, {memory + 8, bytes}), kValue, {"misaligned"}));
  EXPECT_TRUE(refused(plan.run(call.tensors, {nullptr, bytes}), kValue, {"null data"}));
  plain(call.tensors.x).data = memory;
  EXPECT_TRUE(
      refused(plan.run(call.tensors, {memory, bytes}), kValue, {"workspace", "overlaps x"}));
  EXPECT_TRUE(Memory::is_untouched(call.tensors.out));
}

TEST(ValidateGemm, PreferredRowStride) {
  const auto ask = [](DType dtype, std::int64_t columns) {
    return preferred_row_stride(Device::cpu(), dtype, columns);
  };
  EXPECT_EQ(*ask(DType::bfloat16, 77), 77);
  EXPECT_TRUE(refused(ask(DType::int32, 8).status(), kType, {"dtype int32"}));
  EXPECT_TRUE(refused(ask(DType::float16, -1).status(), kValue, {"columns is -1"}));
  EXPECT_TRUE(
      refused(ask(DType::float16, INT64_MAX).status(), kUnsupported, {"columns; the limit"}));
}

}  // namespace
}  // namespace instride::test
