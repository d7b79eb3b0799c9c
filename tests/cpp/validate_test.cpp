// Bad input is refused by name, and leaves the outputs untouched.
#include "attention/host/validate.hpp"

#include <limits>

#include "attention/common/mask.hpp"
#include "call.hpp"

namespace instride::test {
namespace {

constexpr auto kValue = Status::Code::invalid_value;
constexpr auto kType = Status::Code::invalid_type;
constexpr auto kUnsupported = Status::Code::unsupported;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Fault {
  Status::Code code;
  const char* message;  ///< A part of it.
  void (*apply)(Call& c, AttentionDescription& d, AttentionTensors& t);
};

#define FAULT(code, message, ...)                                              \
  Fault {                                                                      \
    code, message,                                                             \
        []([[maybe_unused]] Call& c, [[maybe_unused]] AttentionDescription& d, \
           [[maybe_unused]] AttentionTensors& t) { __VA_ARGS__; }              \
  }

void expect_refusals(Call (*make_call)(), std::initializer_list<Fault> faults) {
  for (const Fault& fault : faults) {
    SCOPED_TRACE(fault.message);
    Call call = make_call();
    const AttentionDescription description = call.description;
    const AttentionTensors tensors = call.tensors;
    fault.apply(call, call.description, call.tensors);
    EXPECT_TRUE(refused(call.run(), fault.code, {fault.message}));
    EXPECT_TRUE(Call::is_untouched(tensors.out) && Call::is_untouched(*tensors.lse));

    call.description = description;
    call.tensors = tensors;
    EXPECT_TRUE(succeeded(call.run()));
  }
}

Call dense() { return Call(); }
Call packed() { return Call::packed({0, 2, 6}); }

Call paged() {
  Call call = packed();
  call.tensors.k = call.tensors.v = call.zeros({5, 4, 2, 8}, DType::uint8);
  call.tensors.page_table = call.zeros({2, 3}, DType::int32);
  return call;
}

void* shifted(void* data, int bytes) { return static_cast<char*>(data) + bytes; }

TEST(Validate, Description) {
  expect_refusals(
      dense,
      {
          FAULT(kType, "q has dtype int32", d.dtype = DType::int32),
          FAULT(kValue, "q has 0 heads", d.heads = 0),
          FAULT(kValue, "k has -1 heads", d.kv_heads = -1),
          FAULT(kValue, "q has 4 heads and k has 3", d.kv_heads = 3),
          FAULT(kUnsupported, "q has 4294967296 heads", d.heads = std::int64_t{1} << 32),
          FAULT(kValue, "q has head size 0", d.head_size = 0),
          FAULT(kValue, "v has head size -8", d.value_head_size = -8),
          FAULT(kUnsupported, "q has head size 577; the limit is 576", d.head_size = 577),
          FAULT(kUnsupported, "v has head size 4294967304", d.value_head_size = (1LL << 32) + 8),
          FAULT(kValue, "scale is inf", d.scale = kInfinity),
          FAULT(kValue, "scale is nan", d.scale = kNan),
          FAULT(kValue, "softcap is 0", d.softcap = 0),
          FAULT(kValue, "softcap is -1.5", d.softcap = -1.5F),
          FAULT(kValue, "softcap is inf", d.softcap = kInfinity),
          FAULT(kValue, "softcap is nan", d.softcap = kNan),
          FAULT(kValue, "dropout is 1; it must", d.dropout = 1),
          FAULT(kValue, "dropout is -0.5", d.dropout = -0.5F),
          FAULT(kValue, "dropout is nan", d.dropout = kNan),
          FAULT(kValue, "window has left side -1", d.window_left = -1),
          FAULT(kValue, "use None", d.window_right = -1, d.causal = true),
          FAULT(kValue, "align is 2", d.align = Align{2}),
          FAULT(kValue, "engine is 3", d.engine = Engine{3}),
          FAULT(kUnsupported, "sm90: the tensors are on cpu", d.engine = Engine::sm90),
          FAULT(kValue, "device has kind 1 and index -1", d.device = Device::cuda(-1)),
      });
}

TEST(Validate, Views) {
  expect_refusals(
      dense,
      {
          FAULT(kValue, "q has rank 7",
                t.q = Tensor::compact(t.q.data, d.dtype, {}, {1, 1, 1, 2, 5, 4, 8})),
          FAULT(kValue, "k has rank -1", t.k.rank = -1),
          FAULT(kType, "v has dtype 9", t.v.dtype = DType{9}),
          FAULT(kValue, "k is on cuda:1", t.k.device = Device::cuda(1)),
          FAULT(kValue, "sinks is on cuda:0", t.sinks = c.zeros({4}),
                t.sinks->device = Device::cuda()),
          FAULT(kValue, "k has shape (2, -7, 2, 8); no size", t.k.shape[1] = t.v.shape[1] = -7),
          FAULT(kValue, "v has shape (2, 7, 2, 8) and null data", t.v.data = nullptr),
          FAULT(kValue, "lse has shape (2, 4, 5) and null data", t.lse->data = nullptr),
          FAULT(kValue, "q is misaligned: its address is 2", t.q.data = shifted(t.q.data, 2)),
          FAULT(kValue, "may span at most",
                t.q.strides[0] = std::numeric_limits<std::int64_t>::min()),
          FAULT(kValue, "may span at most", t.k.strides[1] = std::int64_t{1} << 62),
          FAULT(kUnsupported, "k has 536870913 rows; the limit is 536870912",
                t.k.shape[1] = attention::kMaxRows + 1),
          FAULT(kUnsupported, "q has 536870913 rows", t.q.shape[1] = attention::kMaxRows + 1),
          FAULT(kUnsupported, "q has 536870913 sequences", t.q.shape[0] = attention::kMaxRows + 1),
      });
}

TEST(Validate, Types) {
  expect_refusals(
      dense,
      {
          FAULT(kType, "q has dtype float16; it must be float32", t.q.dtype = DType::float16),
          FAULT(kType, "k has dtype bfloat16", t.k.dtype = DType::bfloat16),
          FAULT(kType, "v has dtype int32", t.v.dtype = DType::int32),
          FAULT(kType, "out has dtype float16", t.out.dtype = DType::float16),
          FAULT(kType, "lse has dtype float16", t.lse->dtype = DType::float16),
          FAULT(kType, "seqlens_q has dtype float32; it must be int32 or int64",
                t.seqlens_q = c.zeros({2})),
          FAULT(kType, "seqlens_k has dtype bool", t.seqlens_k = c.zeros({2}, DType::boolean)),
          FAULT(kType, "seed_offset has dtype int32", t.seed_offset = c.integers({1})),
          FAULT(kType, "sinks has dtype float16", t.sinks = c.zeros({4}, DType::float16)),
          FAULT(kType, "alibi_slopes has dtype int64", t.alibi_slopes = c.zeros({4}, DType::int64)),
          FAULT(kType, "bias has dtype int32; it must be float32 or bool",
                t.bias = c.zeros({7}, DType::int32)),
      });
}

TEST(Validate, DenseShapes) {
  expect_refusals(
      dense,
      {
          FAULT(kValue, "q has shape (5, 4, 8); without cu_seqlens_q", t.q = c.zeros({5, 4, 8})),
          FAULT(kValue, "v has shape ()", t.v = c.zeros({})),
          FAULT(kValue, "with cu_seqlens_q it must have rank 3",
                t.cu_seqlens_q = c.integers({0, 5})),
          FAULT(kValue, "cu_seqlens_k is given without", t.cu_seqlens_k = c.integers({0, 7})),
          FAULT(kValue, "q has shape (2, 5, 2, 8)", t.q.shape[2] = 2),
          FAULT(kValue, "k has shape (1, 7, 2, 8)", t.k.shape[0] = 1),
          FAULT(kValue, "k has shape (2, 7, 2, 4)", t.k.shape[3] = 4),
          FAULT(kValue, "v has shape (2, 6, 2, 8)", t.v.shape[1] = 6),
          FAULT(kValue, "out has shape (2, 4, 4, 8)", t.out.shape[1] = 4),
          FAULT(kValue, "(batch, heads, rows) = (2, 4, 5)", t.lse = c.zeros({2, 5, 4})),
          FAULT(kValue, "seqlens_q has shape (3,)", t.seqlens_q = c.integers({1, 2, 3})),
          FAULT(kValue, "seqlens_k has shape (1,)", t.seqlens_k = c.integers({1})),
          FAULT(kValue, "seed_offset has shape (0,)", t.seed_offset = c.zeros({0}, DType::int64)),
          FAULT(kValue, "sinks has shape (2,)", t.sinks = c.zeros({2})),
          FAULT(kValue, "alibi_slopes has shape (2,)", t.alibi_slopes = c.zeros({2})),
          FAULT(kValue, "alibi_slopes has shape (4, 2)", t.alibi_slopes = c.zeros({4, 2})),
          FAULT(kValue, "bias has shape (7, 5); it must broadcast", t.bias = c.zeros({7, 5})),
          FAULT(kValue, "bias has shape (1, 2, 4, 5, 7)", t.bias = c.zeros({1, 2, 4, 5, 7})),
      });
}

TEST(Validate, PackedShapes) {
  expect_refusals(
      packed, {
                  FAULT(kValue, "cu_seqlens_q has shape (0,)", t.cu_seqlens_q = c.integers({})),
                  FAULT(kValue, "cu_seqlens_q has shape (1, 3)",
                        t.cu_seqlens_q = c.zeros({1, 3}, DType::int32)),
                  FAULT(kType, "cu_seqlens_q has dtype float32", t.cu_seqlens_q = c.zeros({3})),
                  FAULT(kValue, "cu_seqlens_k has shape (2,)", t.cu_seqlens_k = c.integers({0, 6})),
                  FAULT(kValue, "seqlens_q has shape (3,)", t.seqlens_q = c.integers({1, 2, 3})),
                  FAULT(kValue, "(heads, tokens) = (4, 6)", t.lse = c.zeros({6, 4})),
                  FAULT(kValue, "bias has shape (3, 1, 9, 9)", t.bias = c.zeros({3, 1, 9, 9})),
                  FAULT(kValue, "bias has shape (4, 0); it needs", t.bias = c.zeros({4, 0})),
              });
}

TEST(Validate, Overlap) {
  expect_refusals(
      dense,
      {
          FAULT(kValue, "strides (160, 0, 8, 1)) overlaps itself", t.out.strides[1] = 0),
          FAULT(kValue, "overlaps itself", t.lse->strides[1] = 4),
          FAULT(kValue, "overlaps q", t.out = t.q),
          FAULT(kValue, "overlaps v", t.lse->data = t.v.data),
          FAULT(kValue, "overlaps out", t.lse->data = shifted(t.out.data, 64)),
          FAULT(kValue, "overlaps sinks", t.sinks = Tensor::compact(t.out.data, d.dtype, {}, {4})),
          FAULT(kValue, "overlaps bias",
                t.bias = Tensor::compact(shifted(t.out.data, 1279), DType::boolean, {}, {1})),
      });
}

TEST(Validate, Gradients) {
  for (const Fault& fault : {
           FAULT(kValue, "lse is absent", t.lse.reset()),
           FAULT(kValue, "dropout is 2", d.dropout = 2),
           FAULT(kValue, "k has rank 9", t.k.rank = 9),
           FAULT(kValue, "dq has rank 9", c.gradients.dq.rank = 9),
           FAULT(kValue, "dout is on cuda:0", c.gradients.dout.device = Device::cuda()),
           FAULT(kValue, "dv has shape (2, 7, 2, 8) and null", c.gradients.dv.data = nullptr),
           FAULT(kValue, "dlse has shape (2, 4, 5) and null", c.gradients.dlse->data = nullptr),
           FAULT(kValue, "dk is misaligned", c.gradients.dk.data = shifted(c.gradients.dk.data, 1)),
           FAULT(kType, "dout has dtype float16", c.gradients.dout.dtype = DType::float16),
           FAULT(kType, "dlse has dtype int32", c.gradients.dlse->dtype = DType::int32),
           FAULT(kType, "a mask has no gradient", t.bias->dtype = DType::boolean),
           FAULT(kValue, "dq has shape (2, 4, 4, 8); it must be q's", c.gradients.dq.shape[1] = 4),
           FAULT(kValue, "dsinks has shape (2,)", c.gradients.dsinks->shape[0] = 2),
           FAULT(kValue, "dbias has shape (1, 7)", c.gradients.dbias->shape[0] = 1),
           FAULT(kValue, "dsinks is given without sinks", t.sinks.reset()),
           FAULT(kValue, "dbias is given without bias", t.bias.reset()),
           FAULT(kValue, "overlaps dout", c.gradients.dq = c.gradients.dout),
           FAULT(kValue, "overlaps dk", c.gradients.dv = c.gradients.dk),
           FAULT(kValue, "overlaps lse", c.gradients.dsinks->data = t.lse->data),
           FAULT(kValue, "overlaps itself", c.gradients.dbias->strides[0] = 0),
       }) {
    SCOPED_TRACE(fault.message);
    Call call;
    call.tensors.sinks = call.random({4});
    call.tensors.bias = call.random({5, 7});
    call.prepare_backward();
    const AttentionGradients good = call.gradients;
    fault.apply(call, call.description, call.tensors);
    EXPECT_TRUE(refused(call.run_backward(), fault.code, {fault.message}));
    for (const Tensor& output : {good.dq, good.dk, good.dv, *good.dsinks, *good.dbias}) {
      EXPECT_TRUE(Call::is_untouched(output));
    }
  }
}

TEST(Validate, BackwardWorkspace) {
  Call call;
  call.prepare_backward();
  const AttentionBackwardPlan plan = *AttentionBackwardPlan::create(call.description);
  const Workspace good = call.workspace(plan);
  EXPECT_TRUE(refused(plan.run(call.tensors, call.gradients, {good.data, good.bytes - 1}), kValue,
                      {"workspace has"}));
  call.gradients.dq.data = good.data;
  EXPECT_TRUE(
      refused(plan.run(call.tensors, call.gradients, good), kValue, {"workspace", "overlaps dq"}));
}

TEST(Validate, Workspace) {
  Call call;
  const AttentionPlan plan = *AttentionPlan::create(call.description);
  const Workspace good = call.workspace(plan);
  const auto run = [&](Workspace workspace) { return plan.run(call.tensors, workspace); };
  const std::string needed = std::to_string(good.bytes);

  EXPECT_TRUE(refused(run({good.data, good.bytes - 1}), kValue, {"workspace", needed.c_str()}));
  EXPECT_TRUE(refused(run({}), kValue, {"workspace has 0 bytes"}));
  EXPECT_TRUE(refused(run({nullptr, good.bytes}), kValue, {"workspace", "null"}));
  EXPECT_TRUE(refused(run({shifted(good.data, 8), good.bytes}), kValue, {"workspace is misal"}));
  EXPECT_TRUE(refused(run({good.data, SIZE_MAX}), kValue, {"workspace", "the limit"}));
  AttentionTensors inside = call.tensors;
  inside.k.data = good.data;
  EXPECT_TRUE(refused(plan.run(inside, good), kValue, {"workspace", "overlaps k"}));
  inside = call.tensors;
  inside.out.data = good.data;
  EXPECT_TRUE(refused(plan.run(inside, good), kValue, {"workspace", "overlaps out"}));
  EXPECT_TRUE(Call::is_untouched(call.tensors.out));

  EXPECT_TRUE(succeeded(run(good)));
  EXPECT_FALSE(Call::is_untouched(call.tensors.out));
}

TEST(Validate, AnAbsentCardIsAnError) {
  Call call;
  call.description.dtype = DType::bfloat16;
  call.description.device = Device::cuda(static_cast<int>(devices().size()) - 1);
  const Result<AttentionPlan> plan = AttentionPlan::create(call.description);
  EXPECT_FALSE(plan.ok());
  EXPECT_NE(plan.status().message().find("CUDA"), std::string::npos) << plan.status().message();
}

TEST(Validate, PagesAndScales) {
  expect_refusals(
      paged,
      {
          FAULT(kType, "page_table has dtype float32", t.page_table = c.zeros({2, 3})),
          FAULT(kValue, "page_table has shape (2,)", t.page_table = c.integers({0, 1})),
          FAULT(kValue, "= (2, any)", t.page_table->shape[0] = 1),
          FAULT(kValue, "page_table is on cuda", t.page_table->device = Device::cuda()),
          FAULT(kValue, "page_table", t.page_table->data = nullptr),
          FAULT(kValue, "overlap", t.page_table->data = t.out.data),
          FAULT(kValue, "cu_seqlens_k is given with page_table", t.cu_seqlens_k = t.cu_seqlens_q),
          FAULT(kValue, "with page_table it must have rank 4", t.k.rank = 3),
          FAULT(kValue, "v has shape (5, 4, 2)", t.v.rank = 3),
          FAULT(kValue, "head size) = (5, 4, 2, 8)", t.v.shape[1] = 2),
          FAULT(kUnsupported, "k has 536870913 pages", t.k.shape[0] = attention::kMaxRows + 1),
          FAULT(kUnsupported, "rows in a page; the limit", t.k.shape[1] = attention::kMaxRows + 1),
          FAULT(kType, "v has dtype float32; it must be uint8", t.v = c.zeros({5, 4, 2, 8})),
          FAULT(kType, "k_scale has dtype int32", t.k_scale = c.integers({1})),
          FAULT(kValue, "v_scale has shape (4,)", t.v_scale = c.zeros({4})),
          FAULT(kValue, "k_scale is given, but k has dtype float32",
                t.k = t.v = c.zeros({5, 4, 2, 8}), t.k_scale = c.zeros({})),
      });
}

}  // namespace
}  // namespace instride::test
