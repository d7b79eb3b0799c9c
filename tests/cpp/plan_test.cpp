// What a plan promises, observed on the cpu engine.
#include <cmath>
#include <numeric>
#include <thread>

#include "call.hpp"

namespace instride::test {
namespace {

/// The plain formula for a compact dense `Call` with a causal mask.
std::vector<double> causal_reference(const AttentionTensors& tensors) {
  const std::vector<float> q = Call::values(tensors.q);
  const std::vector<float> k = Call::values(tensors.k);
  const std::vector<float> v = Call::values(tensors.v);
  const std::int64_t queries = tensors.q.shape[1];
  const std::int64_t keys = tensors.k.shape[1];
  std::vector<double> out(q.size());
  for (std::int64_t at = 0; at < std::ssize(q); at += 8) {
    const std::int64_t head = at / 8 % 4;
    const std::int64_t row = at / 32 % queries;
    const std::int64_t batch = at / 32 / queries;
    double sum = 0;
    for (std::int64_t key = 0; key <= row + keys - queries; ++key) {
      const std::int64_t from = ((batch * keys + key) * 2 + head / 2) * 8;
      const double weight =
          std::exp(std::inner_product(&q[at], &q[at] + 8, &k[from], 0.0) / std::sqrt(8.0));
      for (int column = 0; column < 8; ++column) out[at + column] += weight * v[from + column];
      sum += weight;
    }
    for (int column = 0; column < 8; ++column) out[at + column] /= sum;
  }
  return out;
}

TEST(Plan, ComputesAttention) {
  Call call;
  call.description.causal = true;
  call.description.window_right = 3;
  call.description.window_left = std::int64_t{1} << 40;
  ASSERT_TRUE(succeeded(call.run()));
  const std::vector<float> out = Call::values(call.tensors.out);
  const std::vector<double> expected = causal_reference(call.tensors);
  for (std::size_t i = 0; i < out.size(); ++i) ASSERT_NEAR(out[i], expected[i], 1e-5) << i;
}

TEST(Plan, ServesPackedBatchesOfAnyTotal) {
  const AttentionPlan plan = *AttentionPlan::create(Call().description);
  for (const std::int32_t rows : {3, 200}) {
    Call packed = Call::packed({0, 0, rows});
    ASSERT_TRUE(succeeded(plan.run(packed.tensors, packed.workspace(plan))));

    Call dense(1, rows, rows);
    dense.tensors.q.data = packed.tensors.q.data;
    dense.tensors.k.data = packed.tensors.k.data;
    dense.tensors.v.data = packed.tensors.v.data;
    ASSERT_TRUE(succeeded(plan.run(dense.tensors, dense.workspace(plan))));
    EXPECT_EQ(Call::values(packed.tensors.out), Call::values(dense.tensors.out));
    EXPECT_EQ(Call::values(*packed.tensors.lse), Call::values(*dense.tensors.lse));
  }
}

TEST(Plan, WritesBesideItsInputsInOneFusedBuffer) {
  Call call(2, 5, 5);
  const Tensor fused = call.random({2, 5, 12, 8});
  const auto heads = [&](std::int64_t first, std::int64_t count) {
    Tensor slice = fused;
    slice.data = static_cast<float*>(fused.data) + first * 8;
    slice.shape[2] = count;
    return slice;
  };
  const Tensor apart = call.tensors.out;
  call.tensors = {heads(0, 4), heads(4, 2), heads(6, 2), apart};
  ASSERT_TRUE(succeeded(call.run()));

  std::vector<float> expected = Call::values(fused);
  for (std::int64_t row = 0; row < 10; ++row) {
    std::copy_n(static_cast<float*>(apart.data) + row * 32, 32, &expected[row * 96 + 64]);
  }
  call.tensors.out = heads(8, 4);
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_EQ(Call::values(fused), expected);
}

TEST(Plan, AnEmptyOutputNeedsNoMemoryAtAll) {
  const AttentionPlan plan = *AttentionPlan::create(Call().description);
  EXPECT_TRUE(succeeded(plan.run(Call(0, 5, 7).tensors, {})));
  EXPECT_TRUE(succeeded(plan.run(Call(2, 0, 7).tensors, {})));
  EXPECT_TRUE(succeeded(plan.run(Call::packed({0}).tensors, {})));
}

TEST(Plan, NoKeysGiveZeros) {
  Call call(2, 5, 0);
  call.tensors.k.data = call.tensors.v.data = nullptr;
  call.tensors.bias = call.zeros({5, 0});
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_EQ(Call::values(call.tensors.out), std::vector<float>(320, 0));
  EXPECT_EQ(Call::values(*call.tensors.lse), std::vector<float>(40, -INFINITY));
}

TEST(Plan, ExplainsBeforeAnyBufferExistsWhatRunThenDoes) {
  Call call = Call::packed({0, 2, 6});
  const AttentionPlan plan = *AttentionPlan::create(call.description);
  AttentionTensors planned = call.tensors;
  for (Tensor* tensor :
       {&planned.q, &planned.k, &planned.v, &planned.out, &*planned.lse, &*planned.cu_seqlens_q}) {
    tensor->data = nullptr;
  }
  const Result<Choice> explained = plan.explain(planned);
  ASSERT_TRUE(succeeded(explained.status()));
  EXPECT_LE(explained->workspace_bytes, plan.workspace_bytes(planned));

  Choice ran = *explained;
  ran.engine = Engine::sm90;
  const Workspace exact{call.workspace(plan).data, explained->workspace_bytes};
  ASSERT_TRUE(succeeded(plan.run(call.tensors, exact, nullptr, &ran)));
  EXPECT_EQ(ran.engine, explained->engine);
  EXPECT_EQ(ran.declined.size(), explained->declined.size());

  planned.v.shape[0] = 5;
  EXPECT_TRUE(
      refused(plan.explain(planned).status(), Status::Code::invalid_value, {"v has shape"}));
}

TEST(Plan, IsSharedByThreads) {
  const AttentionPlan plan = *AttentionPlan::create(Call().description);
  std::vector<std::jthread> threads;
  for (const std::int64_t rows : {1, 33, 150, 300}) {
    Call alone(2, rows, 200);
    ASSERT_TRUE(succeeded(alone.run()));
    threads.emplace_back([&plan, rows, expected = Call::values(alone.tensors.out)] {
      Call call(2, rows, 200);
      const Workspace workspace = call.workspace(plan);
      for (int round = 0; round < 50; ++round) {
        ASSERT_TRUE(succeeded(plan.run(call.tensors, workspace)));
        ASSERT_EQ(Call::values(call.tensors.out), expected);
      }
    });
  }
}

}  // namespace
}  // namespace instride::test
