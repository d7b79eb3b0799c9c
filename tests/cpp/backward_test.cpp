// What a backward plan promises, observed on the cpu engine.
#include <numeric>
#include <thread>

#include "call.hpp"

namespace instride::test {
namespace {

double dot(const Tensor& a, const Tensor& b) {
  const std::vector<float> left = Call::values(a);
  return std::inner_product(left.begin(), left.end(), Call::values(b).begin(), 0.0);
}

bool is_zero(const Tensor& tensor) {
  const std::vector<float> values = Call::values(tensor);
  return values == std::vector<float>(values.size(), 0);
}

TEST(Backward, AgreesWithFiniteDifferencesOfForward) {
  Call call;
  call.description.causal = true;
  call.description.softcap = 3;
  call.description.dropout = 0.25F;
  call.tensors.seed = 11;
  call.tensors.sinks = call.random({4});
  call.tensors.bias = call.random({4, 1, 7});
  call.prepare_backward();
  ASSERT_TRUE(succeeded(call.run_backward()));

  const AttentionTensors& t = call.tensors;
  const AttentionGradients& g = call.gradients;
  const auto loss = [&] {
    EXPECT_TRUE(succeeded(call.run()));
    return dot(t.out, g.dout) + dot(*t.lse, *g.dlse);
  };
  constexpr float kStep = 1.0F / 128;
  for (const auto& [input, gradient] : {std::pair{t.q, g.dq},
                                        {t.k, g.dk},
                                        {t.v, g.dv},
                                        {*t.sinks, *g.dsinks},
                                        {*t.bias, *g.dbias}}) {
    const std::vector<float> derivatives = Call::values(gradient);
    for (std::size_t i = 0; i < derivatives.size(); ++i) {
      float& value = static_cast<float*>(input.data)[i];
      const float original = value;
      value = original + kStep;
      const double above = loss();
      value = original - kStep;
      ASSERT_NEAR(derivatives[i], (above - loss()) / (2 * kStep), 1e-3)
          << i << " of " << derivatives.size();
      value = original;
    }
  }
}

TEST(Backward, WritesOneFusedBuffer) {
  Call call(2, 5, 5);
  call.prepare_backward();
  ASSERT_TRUE(succeeded(call.run_backward()));

  const Tensor fused = call.filled({2, 5, 8, 8}, Call::kUntouched);
  std::vector<float> expected = Call::values(fused);
  std::int64_t first = 0;
  for (Tensor* gradient : {&call.gradients.dq, &call.gradients.dk, &call.gradients.dv}) {
    const std::int64_t width = gradient->shape[2] * 8;
    for (std::int64_t row = 0; row < 10; ++row) {
      std::copy_n(static_cast<float*>(gradient->data) + row * width, width,
                  &expected[row * 64 + first]);
    }
    gradient->data = static_cast<float*>(fused.data) + first;
    gradient->strides = fused.strides;
    first += width;
  }
  ASSERT_TRUE(succeeded(call.run_backward()));
  EXPECT_EQ(Call::values(fused), expected);
}

TEST(Backward, ZeroesTheGradientsOfAnEmptyProblem) {
  for (const auto& [batch, queries, keys] : {std::array{2, 0, 7}, {2, 5, 0}, {0, 5, 7}}) {
    Call call(batch, queries, keys);
    call.tensors.sinks = call.random({4});
    call.tensors.bias = call.random({4, 1, 1});
    call.prepare_backward();
    call.gradients.dlse.reset();
    ASSERT_TRUE(succeeded(call.run_backward()));
    const AttentionGradients& g = call.gradients;
    for (const Tensor& output : {g.dq, g.dk, g.dv, *g.dsinks, *g.dbias}) {
      EXPECT_TRUE(is_zero(output)) << batch << ", " << queries << ", " << keys;
    }
  }
}

TEST(Backward, EmptyOutputsNeedNoMemoryAtAll) {
  Call call(0, 5, 7);
  call.prepare_backward();
  const AttentionBackwardPlan plan = *AttentionBackwardPlan::create(call.description);
  EXPECT_EQ(plan.workspace_bytes(call.tensors, call.gradients), 0U);
  EXPECT_TRUE(succeeded(plan.run(call.tensors, call.gradients, {})));
}

TEST(Backward, ExplainsBeforeAnyBufferExistsWhatRunThenDoes) {
  Call call = Call::packed({0, 20, 60});
  call.tensors.sinks = call.random({4});
  call.tensors.bias = call.random({40, 40});
  call.prepare_backward();
  AttentionTensors t = call.tensors;
  AttentionGradients g = call.gradients;
  for (Tensor* tensor : {&t.q, &t.k, &t.v, &t.out, &*t.lse, &*t.cu_seqlens_q, &*t.sinks, &*t.bias,
                         &g.dout, &g.dq, &g.dk, &g.dv, &*g.dlse, &*g.dsinks, &*g.dbias}) {
    tensor->data = nullptr;
  }
  const AttentionBackwardPlan plan = *AttentionBackwardPlan::create(call.description);
  const Result<Choice> explained = plan.explain(t, g);
  ASSERT_TRUE(succeeded(explained.status()));

  Choice ran;
  const Workspace workspace = call.workspace(plan);
  ASSERT_TRUE(succeeded(plan.run(call.tensors, call.gradients, workspace, nullptr, &ran)));
  EXPECT_EQ(ran.engine, explained->engine);
  EXPECT_EQ(ran.workspace_bytes, explained->workspace_bytes);
  EXPECT_EQ(plan.workspace_bytes(t, g), workspace.bytes);
}

TEST(Backward, IsSharedByThreadsAndServesAnyTotal) {
  const AttentionBackwardPlan plan = *AttentionBackwardPlan::create(Call().description);
  std::vector<std::jthread> threads;
  for (const std::int32_t rows : {2, 33, 150, 300}) {
    threads.emplace_back([&plan, rows] {
      Call call = Call::packed({0, 1, rows});
      call.prepare_backward();
      ASSERT_TRUE(succeeded(call.run_backward()));
      const std::vector<float> expected = Call::values(call.gradients.dk);
      const Workspace workspace = call.workspace(plan);
      for (int round = 0; round < 20; ++round) {
        ASSERT_TRUE(succeeded(plan.run(call.tensors, call.gradients, workspace)));
        ASSERT_EQ(Call::values(call.gradients.dk), expected);
      }
    });
  }
}

TEST(Dropout, TheSeedIsTheSumOfItsTwoParts) {
  Call call;
  call.description.dropout = 0.5F;
  call.tensors.seed_offset = call.zeros({}, DType::int64);
  const auto out_for = [&](std::uint64_t seed, std::int64_t offset) {
    call.tensors.seed = seed;
    *static_cast<std::int64_t*>(call.tensors.seed_offset->data) = offset;
    EXPECT_TRUE(succeeded(call.run()));
    return Call::values(call.tensors.out);
  };
  EXPECT_EQ(out_for(7, 0), out_for(9, -2));
  EXPECT_NE(out_for(7, 0), out_for(7, 1));
}

}  // namespace
}  // namespace instride::test
