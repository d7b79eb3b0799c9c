// What the GEMM plans compute and promise, observed on the cpu engine.
#include <cmath>
#include <numbers>
#include <numeric>
#include <thread>

#include "gemm_call.hpp"

namespace instride::test {
namespace {

using Doubles = std::vector<double>;

Doubles doubles(const Tensor& tensor) {
  const std::vector<float> values = Memory::values(tensor);
  return {values.begin(), values.end()};
}

/// To within float32's rounding of sums as large as the largest expected value.
testing::AssertionResult is_near(const Tensor& tensor, const Doubles& expected) {
  const Doubles found = doubles(tensor);
  if (found.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!(std::abs(found[i] - expected[i]) <= 1e-5 * largest)) {
      return testing::AssertionFailure()
             << "at " << i << ": " << found[i] << " for " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

bool is_all(const Tensor& tensor, float value) {
  const std::vector<float> values = Memory::values(tensor);
  return !values.empty() && std::count(values.begin(), values.end(), value) == std::ssize(values);
}

/// `kGroups` for a row of none.
std::int64_t group_of(const Tensor& offsets, std::int64_t row) {
  const auto* ends = static_cast<const std::int32_t*>(offsets.data);
  return std::upper_bound(ends, ends + GemmCall::kGroups, row) - ends;
}

TEST(MatmulPlan, ComputesDenseGemmsAndThoseGroupedAlongM) {
  constexpr std::int64_t kM = 21, kK = 9, kN = 5;
  for (const Form form : {Form::dense, Form::m_grouped}) {
    Matmul call(form, kM, kK, kN);
    MatmulTensors& t = call.tensors;
    t.alpha = 0.5F;
    t.beta = -0.25F;
    const Doubles a = doubles(plain(t.a)), b = doubles(plain(t.b)), bias = doubles(*t.bias),
                  probs = doubles(*t.probs);
    Doubles expected(kM * kN);
    for (std::int64_t m = 0; m < kM; ++m) {
      const std::int64_t g = t.offsets ? group_of(*t.offsets, m) : 0;
      for (std::int64_t n = 0; n < kN && g < call.kGroups; ++n) {
        double& sum = expected[m * kN + n] = -0.25 * call.kUntouched + probs[m] * bias[g * kN + n];
        for (std::int64_t k = 0; k < kK; ++k) sum += 0.5 * a[m * kK + k] * b[(g * kK + k) * kN + n];
      }
    }
    ASSERT_TRUE(succeeded(call.run()));
    EXPECT_TRUE(is_near(t.out, expected));
  }
}

TEST(MatmulPlan, ComputesTheGradientsOfAWeightAndItsBias) {
  constexpr std::int64_t kM = 7, kK = 21, kN = 5;
  Matmul call(Form::k_grouped, kM, kK, kN);
  MatmulTensors& t = call.tensors;
  t.a = transposed(call.random({kK, kM}));
  t.alpha = 2;
  t.beta = 0.125F;
  const Doubles a = doubles(plain(t.a)), b = doubles(plain(t.b)), probs = doubles(*t.probs);
  Doubles out(call.kGroups * kM * kN, call.kUntouched / 8),
      dbias(call.kGroups * kN, call.kUntouched / 8);
  for (std::int64_t k = 0; k < kK; ++k) {
    const std::int64_t g = group_of(*t.offsets, k);
    for (std::int64_t n = 0; n < kN && g < call.kGroups; ++n) {
      dbias[g * kN + n] += probs[k] * b[k * kN + n];
      for (std::int64_t m = 0; m < kM; ++m)
        out[(g * kM + m) * kN + n] += 2 * a[k * kM + m] * b[k * kN + n];
    }
  }
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_TRUE(is_near(t.out, out));
  EXPECT_TRUE(is_near(*t.dbias, dbias));
}

TEST(MatmulPlan, RunsExactlyWhenAnOutputHasAnElement) {
  Matmul no_k(Form::k_grouped, 10, 0, 4);
  ASSERT_TRUE(succeeded(no_k.run()));
  EXPECT_TRUE(is_all(no_k.tensors.out, 0) && is_all(*no_k.tensors.dbias, 0));

  Matmul only_dbias(Form::k_grouped, 0, 0, 4);
  ASSERT_TRUE(succeeded(only_dbias.run()));
  EXPECT_TRUE(is_all(*only_dbias.tensors.dbias, 0));

  Matmul no_groups(Form::m_grouped);
  MatmulTensors& t = no_groups.tensors;
  plain(t.b).shape[0] = t.offsets->shape[0] = t.bias->shape[0] = 0;
  plain(t.b).data = t.offsets->data = t.bias->data = nullptr;
  ASSERT_TRUE(succeeded(no_groups.run()));
  EXPECT_TRUE(is_all(t.out, 0));

  const Matmul nothing(Form::m_grouped, 0, 6, 4);
  const MatmulPlan plan = *MatmulPlan::create(nothing.description);
  EXPECT_EQ(plan.workspace_bytes(nothing.tensors), 0U);
  EXPECT_TRUE(succeeded(plan.run(nothing.tensors, {})));
}

/// The MLP as a plain loop in double, with derivatives by central differences.
class PlainMlp {
 public:
  explicit PlainMlp(const Mlp& call)
      : x(doubles(plain(call.tensors.x))),
        w1(doubles(plain(call.tensors.w1))),
        w2(doubles(plain(call.tensors.w2))),
        b1(doubles(*call.tensors.b1)),
        b2(doubles(*call.tensors.b2)),
        probs(doubles(*call.tensors.probs)),
        description_(call.description),
        dout_(doubles(call.gradients.dout)),
        hidden_(plain(call.tensors.w2).shape[2]),
        width_(plain(call.tensors.w2).shape[1]),
        columns_(plain(call.tensors.w1).shape[2]),
        choices_(call.tensors.offsets ? 1 : call.tensors.expert_ids->shape[1]) {
    const MlpTensors& t = call.tensors;
    for (std::int64_t entry = 0; entry < std::ssize(probs); ++entry) {
      experts_.push_back(t.offsets ? group_of(*t.offsets, entry)
                                   : static_cast<const std::int32_t*>(t.expert_ids->data)[entry]);
    }
    c.assign(probs.size() * columns_, t.offsets ? 0 : Mlp::kUntouched);
    a.assign(probs.size() * width_, 0);
    forward();
  }

  /// Of the sum of out * dout, with respect to one of the inputs.
  Doubles gradient(Doubles PlainMlp::*input, double start = 0) const {
    constexpr double kStep = 1e-6;
    PlainMlp moved = *this;
    Doubles slopes;
    for (double& value : moved.*input) {
      const double middle = value;
      value = middle + kStep;
      const double above = moved.forward();
      value = middle - kStep;
      slopes.push_back(start + (above - moved.forward()) / (2 * kStep));
      value = middle;
    }
    return slopes;
  }

  Doubles x, w1, w2, b1, b2, probs;
  Doubles out, c, a;

 private:
  double forward() {
    out.assign(x.size(), 0);
    std::int64_t row = 0;
    for (std::int64_t g = 0; g < Mlp::kGroups; ++g) {
      for (std::int64_t entry = 0; entry < std::ssize(probs); ++entry) {
        if (experts_[entry] == g) add_row(row++, g, entry / choices_, probs[entry]);
      }
    }
    return std::inner_product(out.begin(), out.end(), dout_.begin(), 0.0);
  }

  void add_row(std::int64_t row, std::int64_t g, std::int64_t token, double prob) {
    for (std::int64_t n = 0; n < columns_; ++n) {
      double& sum = c[row * columns_ + n] = b1[g * columns_ + n];
      for (std::int64_t h = 0; h < hidden_; ++h)
        sum += x[token * hidden_ + h] * w1[(g * hidden_ + h) * columns_ + n];
    }
    for (std::int64_t i = 0; i < width_; ++i)
      a[row * width_ + i] = prob * activation(&c[row * columns_], i);
    for (std::int64_t h = 0; h < hidden_; ++h) {
      double& sum = out[token * hidden_ + h] += prob * b2[g * hidden_ + h];
      for (std::int64_t i = 0; i < width_; ++i)
        sum += a[row * width_ + i] * w2[(g * width_ + i) * hidden_ + h];
    }
  }

  double activation(const double* line, std::int64_t i) const {
    const Activation kind = description_.activation;
    if (kind == Activation::srelu) return std::pow(std::max(line[i], 0.0), 2);
    const std::int64_t run = description_.interleave.value_or(width_);
    const double* pair = line + i / run * 2 * run + i % run;
    const double limit = description_.limit.value_or(kind == Activation::swiglu_oai ? 7 : INFINITY);
    const double gate = std::min(pair[0], limit), up = std::clamp(pair[run], -limit, limit);
    if (kind == Activation::swiglu) return gate / (1 + std::exp(-gate)) * up;
    if (kind == Activation::swiglu_oai) return gate / (1 + std::exp(-1.702 * gate)) * (up + 1);
    return gate / 2 *
           (1 +
            std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3)))) *
           up;
  }

  MlpDescription description_;
  Doubles dout_;
  std::int64_t hidden_, width_, columns_, choices_;
  std::vector<std::int64_t> experts_;
};

void expect_both_directions_right(Mlp& call) {
  const PlainMlp exact(call);
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_TRUE(is_near(call.tensors.out, exact.out));
  EXPECT_TRUE(is_near(*call.tensors.c, exact.c));

  call.tensors.out = {};
  ASSERT_TRUE(succeeded(call.run_backward()));
  const MlpGradients& g = call.gradients;
  const double start = g.accumulate ? call.kUntouched : 0;
  EXPECT_TRUE(is_near(*g.dx, exact.gradient(&PlainMlp::x)));
  EXPECT_TRUE(is_near(*g.dprobs, exact.gradient(&PlainMlp::probs)));
  EXPECT_TRUE(is_near(*g.dw1, exact.gradient(&PlainMlp::w1, start)));
  EXPECT_TRUE(is_near(*g.dw2, exact.gradient(&PlainMlp::w2, start)));
  EXPECT_TRUE(is_near(*g.db1, exact.gradient(&PlainMlp::b1, start)));
  EXPECT_TRUE(is_near(*g.db2, exact.gradient(&PlainMlp::b2, start)));
}

TEST(MlpPlan, ComputesEachActivationAndItsGradients) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    for (const Activation activation :
         {Activation::swiglu, Activation::swiglu_oai, Activation::geglu, Activation::srelu}) {
      SCOPED_TRACE(
          text("rows ", static_cast<int>(rows), ", activation ", static_cast<int>(activation)));
      // Wide enough for c to pass 7, the default limit.
      Mlp call(rows, {.hidden = 24}, activation);
      expect_both_directions_right(call);
    }
  }
}

TEST(MlpPlan, InterleavesClampsAndAccumulates) {
  for (const std::int64_t interleave : {1, 2}) {
    Mlp call(interleave == 1 ? Rows::routed : Rows::grouped);
    call.description.interleave = interleave;
    call.description.limit = 1.5F;
    call.gradients.accumulate = true;
    expect_both_directions_right(call);
  }
}

constexpr std::array kEveryGradient{&MlpGradients::dx,  &MlpGradients::dprobs, &MlpGradients::dw1,
                                    &MlpGradients::dw2, &MlpGradients::db1,    &MlpGradients::db2};

TEST(MlpPlan, GivesAGradientAloneTheBitsThatItHasAmongAll) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    Mlp call(rows);
    ASSERT_TRUE(succeeded(call.run()) && succeeded(call.run_backward()));
    const MlpGradients all = call.gradients;
    for (const auto wanted : kEveryGradient) {
      call.gradients = {.dout = all.dout};
      call.gradients.*wanted = call.untouched_like(*(all.*wanted));
      ASSERT_TRUE(succeeded(call.run_backward()));
      EXPECT_EQ(Memory::values(*(call.gradients.*wanted)), Memory::values(*(all.*wanted)));
    }
  }
}

TEST(MlpPlan, NoRowsZeroTheWeightsGradientsOrLeaveThem) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    for (const bool accumulate : {false, true}) {
      Mlp call(rows, {.tokens = 0});
      MlpGradients& g = call.gradients;
      g.accumulate = accumulate;
      ASSERT_TRUE(succeeded(call.run()) && succeeded(call.run_backward()));
      for (const Tensor& gradient : {*g.dw1, *g.dw2, *g.db1, *g.db2}) {
        EXPECT_TRUE(is_all(gradient, accumulate ? call.kUntouched : 0));
      }
    }
  }
}

TEST(MlpPlan, TakesAnyOtherSizeOfZero) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    for (const MlpSizes sizes : {MlpSizes{.hidden = 0}, {.width = 0}, {.choices = 0}}) {
      Mlp call(rows, sizes);
      expect_both_directions_right(call);
    }
  }
}

TEST(GluPlans, ComputeTheFirstGemmOfEachDirection) {
  Mlp call(Rows::grouped);
  const PlainMlp exact(call);
  ASSERT_TRUE(succeeded(call.run_glu()));
  EXPECT_TRUE(is_near(*call.glu.a, exact.a));
  EXPECT_TRUE(is_near(*call.glu.c, exact.c));

  ASSERT_TRUE(succeeded(call.run_glu_backward()));
  const GluBackwardTensors& t = call.glu_backward;
  EXPECT_TRUE(is_near(*t.a, exact.a));
  EXPECT_TRUE(is_near(*t.dprobs, exact.gradient(&PlainMlp::probs)));

  // dc is right if the GEMM that follows it is.
  Matmul dgrad(Form::m_grouped);
  dgrad.tensors = {.a = *t.dc,
                   .b = transposed(plain(call.tensors.w1)),
                   .out = *call.gradients.dx,
                   .offsets = t.offsets};
  ASSERT_TRUE(succeeded(dgrad.run()));
  EXPECT_TRUE(is_near(dgrad.tensors.out, exact.gradient(&PlainMlp::x)));
  EXPECT_EQ(Memory::values(*t.dc).back(), 0);
}

TEST(MlpPlan, ExplainsBeforeAnyBufferExistsAndStaysInsideAnyWorkspace) {
  Mlp call(Rows::routed);
  const MlpPlan plan = *MlpPlan::create(call.description);
  MlpTensors planned = call.tensors;
  for (Tensor* tensor :
       {&plain(planned.x), &plain(planned.w1), &plain(planned.w2), &planned.out,
        &*planned.expert_ids, &*planned.probs, &*planned.b1, &*planned.b2, &*planned.c}) {
    tensor->data = nullptr;
  }
  const Result<Choice> explained = plan.explain(planned);
  ASSERT_TRUE(succeeded(explained.status()));
  const std::size_t bytes = explained->workspace_bytes;
  EXPECT_EQ(bytes, plan.workspace_bytes(call.tensors));

  const Doubles expected = PlainMlp(call).out;
  for (std::size_t shift = 0; shift < 128; shift += kWorkspaceAlignment) {
    auto* memory = static_cast<unsigned char*>(call.garbage(bytes + 256).data);
    call.tensors.out = call.untouched_like(call.tensors.out);
    ASSERT_TRUE(succeeded(plan.run(call.tensors, {memory + shift, bytes})));
    EXPECT_TRUE(is_near(call.tensors.out, expected));
    EXPECT_EQ(std::count(memory, memory + shift, 0xff) +
                  std::count(memory + shift + bytes, memory + bytes + 256, 0xff),
              256);
  }
}

TEST(MlpPlan, IsSharedByThreadsAndServesAnyTotal) {
  const MlpPlan plan = *MlpPlan::create(Mlp(Rows::routed).description);
  std::vector<std::jthread> threads;
  for (const std::int64_t tokens : {1, 33, 150, 300}) {
    const MlpSizes sizes{.tokens = tokens, .hidden = 64, .width = 48};
    Mlp alone(Rows::routed, sizes);
    ASSERT_TRUE(succeeded(alone.run()));
    threads.emplace_back([&plan, sizes, expected = Memory::values(alone.tensors.out)] {
      Mlp call(Rows::routed, sizes);
      const Workspace workspace = call.garbage(plan.workspace_bytes(call.tensors));
      for (int round = 0; round < 20; ++round) {
        ASSERT_TRUE(succeeded(plan.run(call.tensors, workspace)));
        ASSERT_EQ(Memory::values(call.tensors.out), expected);
      }
    });
  }
}

}  // namespace
}  // namespace instride::test
