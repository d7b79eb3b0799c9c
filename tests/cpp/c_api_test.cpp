// The C API's own rules: names, options, tensors, errors and threads.
#include <instride/attention.hpp>
#include <thread>

#include "bindings/calls/operation.hpp"
#include "c_call.hpp"

namespace instride::test {
namespace {

constexpr instride_status kValue = INSTRIDE_INVALID_VALUE, kType = INSTRIDE_INVALID_TYPE;

instride_status create(const char* operation, const COptions& options) {
  instride_plan* plan = nullptr;
  const instride_status status =
      instride_plan_create(operation, options.data(), options.size(), &plan);
  EXPECT_EQ(plan != nullptr, status == INSTRIDE_OK);
  instride_plan_destroy(plan);
  return status;
}

TEST(CPlan, RefusesBadNames) {
  EXPECT_TRUE(gave(create(nullptr, {}), kValue, "operation is null"));
  EXPECT_TRUE(
      gave(create("softmax", {}), kValue, "operation is 'softmax'; it must be attention, "));
  EXPECT_TRUE(gave(create("attention", {integer("window", 1)}), kValue,
                   "no option 'window'; it has causal, scale, window_left, window_right"));
  EXPECT_TRUE(gave(create("matmul", {real("beta", 1), integer(nullptr, 1)}), kValue,
                   "option 1 has a null name"));
  EXPECT_TRUE(
      gave(create("matmul", {real("beta", 1), real("beta", 1)}), kValue, "beta is given twice"));
  EXPECT_TRUE(gave(create("topk", {}), kValue, "topk needs the option k"));
  EXPECT_TRUE(gave(create("quantize", {}), kValue, "quantize needs the option format"));
}

TEST(CPlan, RefusesBadValues) {
  EXPECT_TRUE(gave(create("matmul", {{"alpha", 0, 0, 1, nullptr}}), kValue, "alpha has kind 0"));
  EXPECT_TRUE(gave(create("matmul", {word("engine", nullptr)}), kValue, "engine has a null text"));
  EXPECT_TRUE(gave(create("matmul", {word("alpha", "2")}), kType,
                   "alpha must be a real number, not a string"));
  EXPECT_TRUE(gave(create("matmul", {word("engine", "sm70")}), kValue, "engine is 'sm70'"));
  EXPECT_TRUE(gave(create("matmul", {word("out_dtype", "int8")}), kType, "out_dtype is int8"));
  EXPECT_TRUE(gave(create("matmul", {integer("out_dtype", 2)}), kType,
                   "out_dtype must be the name of a type"));
  EXPECT_TRUE(gave(create("matmul", {word("precision", "fp3")}), INSTRIDE_UNSUPPORTED,
                   "precision is 'fp3'"));
  EXPECT_TRUE(gave(create("attention", {real("causal", 1)}), kType, "causal must be a bool"));
  EXPECT_TRUE(gave(create("attention", {real("window_left", 1)}), kType, "window's left side"));
  EXPECT_TRUE(gave(create("attention", {real("seed", 1)}), kType, "seed must be an integer"));
  EXPECT_TRUE(gave(create("attention", {real("dropout", 1)}), kValue, "dropout is 1"));
  EXPECT_TRUE(gave(create("moe", {word("activation", "relu")}), kValue, "activation is 'relu'"));
  EXPECT_TRUE(gave(create("moe", {integer("interleave", 0)}), kValue, "interleave is 0"));
  EXPECT_TRUE(gave(create("topk", {integer("k", -1)}), kValue, "k is -1"));
}

TEST(CPlan, EveryOperationTakesAnyEngineAndFitsTheSlots) {
  for (const calls::Operation& operation : calls::operations()) {
    COptions options{word("engine", "sm90")};
    for (const calls::Option& option : operation.options) {
      if (option.kind == calls::Option::Kind::count)
        options.push_back(integer(option.name.text, 1));
      if (option.kind == calls::Option::Kind::format)
        options.push_back(word(option.name.text, "MXFP8"));
    }
    EXPECT_TRUE(gave(create(operation.name, options), INSTRIDE_OK)) << operation.name;
    EXPECT_LE(operation.output_count(), calls::kMaxOutputs);
    EXPECT_LE(operation.slot_count(), calls::kMaxSlots);
    instride_explanation explanation;
    EXPECT_TRUE(
        gave(CCall(operation.name, options).explain(explanation), kValue, "needs the argument"))
        << operation.name;
  }
}

class CRun : public testing::Test, public Memory {
 protected:
  CCall matmul(const COptions& options = {}) const {
    return CCall("matmul", options, {{"a", a_}, {"out", out_}});
  }

  /// Also that the output is as it was.
  testing::AssertionResult refuses(const CCall& call, instride_status status,
                                   const char* words) const {
    const instride_status found = call.run();
    if (!is_untouched(out_)) return testing::AssertionFailure() << "out was written";
    return gave(found, status, words);
  }

  /// A GEMM whose b has been through `change`.
  template <class Change>
  CCall changed(const Change& change) const {
    CCall call = matmul();
    change(call.give("b", b_));
    return call;
  }

  const Tensor a_ = filled({2, 32}, 1), b_ = filled({32, 4}, 2),
               out_ = untouched_like(zeros({2, 4}));
};

TEST_F(CRun, RefusesNullPointers) {
  const CCall call = matmul();
  EXPECT_TRUE(gave(instride_plan_create("matmul", nullptr, 0, nullptr), kValue, "plan is null"));
  instride_plan* plan = nullptr;
  EXPECT_TRUE(gave(instride_plan_create("matmul", nullptr, 1, &plan), kValue, "options is null"));
  EXPECT_TRUE(gave(instride_run(nullptr, nullptr, 0, nullptr, 0, nullptr), kValue, "plan is null"));
  EXPECT_TRUE(gave(instride_run(call.plan(), nullptr, 2, nullptr, 0, nullptr), kValue,
                   "arguments is null"));
  EXPECT_TRUE(
      gave(instride_explain(call.plan(), nullptr, 0, nullptr), kValue, "explanation is null"));
  EXPECT_TRUE(
      gave(instride_workspace_bound(call.plan(), nullptr, 0, nullptr), kValue, "bytes is null"));
}

TEST_F(CRun, RefusesBadNames) {
  const auto with = [&](const char* name) {
    CCall call = matmul();
    call.give(name, b_);
    return call;
  };
  EXPECT_TRUE(refuses(matmul(), kValue, "matmul needs the argument b"));
  EXPECT_TRUE(refuses(with("w"), kValue, "matmul has no argument 'w'; it has out, a, b"));
  EXPECT_TRUE(refuses(with("out.rows"), kValue, "no argument 'out.rows'"));
  EXPECT_TRUE(refuses(with("a"), kValue, "a is given twice"));
  EXPECT_TRUE(refuses(with(nullptr), kValue, "argument 2 has a null name"));
}

TEST_F(CRun, NeverMakesAnOutput) {
  CCall call("matmul", {}, {{"a", a_}, {"b", b_}});
  EXPECT_TRUE(refuses(call, kValue, "matmul needs the output out"));
  call.want("out");
  EXPECT_TRUE(refuses(call, kValue, "out is null"));
}

TEST_F(CRun, RefusesBadTensors) {
  using T = dlpack::Tensor&;
  EXPECT_TRUE(refuses(changed([](T b) { b.dtype.bits = 64; }), kType, "b has dtype float64"));
  EXPECT_TRUE(refuses(changed([](T b) { b.dtype.lanes = 4; }), kType, "float32 in 4 lanes"));
  EXPECT_TRUE(refuses(changed([](T b) { b.rank = 7; }), kValue, "b has rank 7"));
  EXPECT_TRUE(refuses(changed([](T b) { b.rank = -1; }), kValue, "b has rank -1"));
  EXPECT_TRUE(
      refuses(changed([](T b) { b.shape = nullptr; }), kValue, "b has rank 2 and no shape"));
  EXPECT_TRUE(refuses(changed([](T b) { b.shape[0] = 31; }), kValue, "31"));
  EXPECT_TRUE(refuses(changed([](T b) { b.data = nullptr; }), kValue, "null"));
  EXPECT_TRUE(refuses(changed([&](T b) { b.data = out_.data; }), kValue, "overlap"));
  EXPECT_TRUE(refuses(changed([](T b) { b.device_type = dlpack::DeviceType{10}; }),
                      INSTRIDE_UNSUPPORTED, "b is on device type 10"));
  std::size_t bytes = 0;
  EXPECT_TRUE(gave(changed([](T b) { b.shape[0] = 31; }).bound(bytes), kValue, "31"));
}

TEST_F(CRun, RefusesBadQuantisedArguments) {
  const Quantized q = *quantized_like(b_, Format::mxfp8, BlockAxis::column);
  const auto with = [&](auto member, auto value) {
    CCall call = matmul();
    call.give("b", q).*member = value;
    return call;
  };
  EXPECT_TRUE(refuses(with(&instride_quantized::format, nullptr), kType,
                      "format must be a string, not null"));
  EXPECT_TRUE(refuses(with(&instride_quantized::axis, "up"), kValue, "axis is 'up'"));
  EXPECT_TRUE(refuses(with(&instride_quantized::data, nullptr), kType, "b.data must be a tensor"));
  EXPECT_TRUE(refuses(with(&instride_quantized::scales, nullptr), kValue, "scales"));

  CCall both = with(&instride_quantized::length, q.length);
  both.arguments.back().tensor = both.arguments.front().tensor;
  EXPECT_TRUE(refuses(both, kValue, "b has both"));
  CCall attention("attention");
  attention.give("q", q);
  EXPECT_TRUE(refuses(attention, kType, "q must be a tensor, not a quantised matrix"));

  const auto glu = [&](const char* name) {
    return CCall("grouped_glu", {},
                 {{"x", a_},
                  {"w1", zeros({1, 32, 8})},
                  {"offsets", integers({2})},
                  {"out", out_},
                  {name, b_}});
  };
  EXPECT_TRUE(refuses(glu("a_copies"), kValue, "must come as a_copies.rows or a_copies.columns"));
  EXPECT_TRUE(refuses(glu("a_copies.rows"), kType, "a_copies.rows must be a quantised matrix"));
}

TEST_F(CRun, RefusesAnEngineThatDoesNotServeAndAShortWorkspace) {
  CCall forced = matmul({word("engine", "sm90")});
  forced.give("b", b_);
  EXPECT_TRUE(refuses(forced, INSTRIDE_UNSUPPORTED, "engine is set to sm90"));
  CCall quantising = matmul({word("precision", "mxfp8")});
  quantising.give("b", b_);
  EXPECT_TRUE(gave(quantising.run({}), kValue, "workspace"));
  EXPECT_TRUE(is_untouched(out_));
}

TEST_F(CRun, DropoutNeedsOneSeedToRunAndNoneToExplain) {
  const Tensor x = random({1, 2, 1, 4});
  Named tensors{{"q", x}, {"k", x}, {"v", x}, {"out", random_like(x)}};
  const CCall unseeded("attention", {real("dropout", 0.5)}, tensors);
  instride_explanation explanation;
  EXPECT_TRUE(gave(unseeded.explain(explanation), INSTRIDE_OK));
  EXPECT_TRUE(gave(unseeded.run(), kValue, "dropout needs seed"));
  tensors.emplace_back("seed", zeros({1}, DType::int64));
  EXPECT_TRUE(
      gave(CCall("attention", {integer("seed", 1)}, tensors).run(), kValue, "seed is given twice"));
}

TEST_F(CRun, ExplainsBeforeAnyBufferExists) {
  const Tensor x = Tensor::compact(nullptr, DType::bfloat16, Device::cpu(), {2, 9, 4, 8});
  CCall call("attention", {}, {{"q", x}, {"k", x}, {"v", x}});
  call.want("sinks");
  instride_explanation explanation;
  ASSERT_TRUE(gave(call.explain(explanation), INSTRIDE_OK));
  EXPECT_STREQ(explanation.declined,
               "sm90: the tensors are on cpu\nsm80: the tensors are on cpu\n");
  ASSERT_EQ(explanation.output_count, 1);
  EXPECT_STREQ(explanation.outputs[0].name, "out");
  EXPECT_EQ(explanation.outputs[0].type_code, 4);
  EXPECT_EQ(explanation.outputs[0].type_bits, 16);
}

TEST_F(CRun, NamesTheKernelsThatTheCppApiDoes) {
  const Tensor x = Tensor::compact(nullptr, DType::bfloat16, Device::cpu(), {2, 9, 4, 8});
  const auto plan = AttentionPlan::create(
      {.device = x.device, .dtype = x.dtype, .heads = 4, .kv_heads = 4, .head_size = 8});
  const Result<Choice> choice = plan->explain({x, x, x, x});
  ASSERT_EQ(choice->kernels.size(), 1);

  const CCall call("attention", {}, {{"q", x}, {"k", x}, {"v", x}});
  const auto ask = [&](std::size_t count, instride_kernels* kernels) {
    return instride_explain_kernels(call.plan(), call.arguments.data(), count, kernels);
  };
  instride_kernels kernels;
  ASSERT_TRUE(gave(ask(3, &kernels), INSTRIDE_OK));
  EXPECT_EQ(kernels.names, choice->kernels[0] + "\n");
  EXPECT_STREQ(kernels.declined, "");
  EXPECT_TRUE(gave(ask(2, &kernels), kValue, "needs the argument v"));
  EXPECT_TRUE(gave(ask(3, nullptr), kValue, "kernels is null"));
}

TEST_F(CRun, ReadsStridesAndByteOffsets) {
  const Tensor storage = filled({2}, 3);
  *static_cast<float*>(storage.data) = 0;
  const CCall call = changed([&](dlpack::Tensor& b) {
    b.data = storage.data;
    b.byte_offset = sizeof(float);
    b.strides[0] = b.strides[1] = 0;
  });
  ASSERT_TRUE(gave(call.run(), INSTRIDE_OK));
  EXPECT_EQ(values(out_), std::vector<float>(8, 96));
}

TEST_F(CRun, APlanKeepsNoPointerToItsOptions) {
  std::string engine = "cpu";
  CCall call = matmul({word("engine", engine.c_str())});
  engine = "bad";
  call.give("b", b_);
  EXPECT_TRUE(gave(call.run(), INSTRIDE_OK));
}

TEST_F(CRun, ThreadsShareAPlanAndKeepTheirOwnErrors) {
  const CCall shared("matmul", {real("alpha", 2)});
  std::vector<std::jthread> threads;
  for (const char* stranger : {"w", "x", "y", "z"}) {
    threads.emplace_back([&, stranger] {
      Memory own;
      const Tensor out = own.zeros({2, 4});
      const CCall good("matmul", {}, {{"a", a_}, {"b", b_}, {"out", out}});
      const instride_argument bad{stranger, nullptr, nullptr};
      std::size_t bytes = 0;
      ASSERT_TRUE(gave(good.bound(bytes), INSTRIDE_OK));
      void* workspace = own.garbage(bytes).data;
      for (int round = 0; round < 50; ++round) {
        const instride_status failed = instride_run(shared.plan(), &bad, 1, nullptr, 0, nullptr);
        ASSERT_EQ(instride_run(shared.plan(), good.arguments.data(), 3, workspace, bytes, nullptr),
                  INSTRIDE_OK);
        ASSERT_TRUE(gave(failed, kValue, std::string("'") + stranger + "'"));
        ASSERT_EQ(values(out), std::vector<float>(8, 128));
      }
    });
  }
}

}  // namespace
}  // namespace instride::test
