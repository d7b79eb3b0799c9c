// The sparse plans on the CPU, against plain formulas in double and their derivatives.
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "sparse/gpu/fixed_point.hpp"
#include "sparse/host/kernels.hpp"
#include "sparse/host/lower.hpp"
#include "sparse_call.hpp"

namespace instride::test {
namespace {

using Doubles = std::vector<double>;

class Sparse : public testing::Test, public SparseCall {
 protected:
  Sparse() {
    std::fill_n(static_cast<float*>(attention.kv.data) + 8 * 576, 576, NAN);
    std::fill_n(static_cast<float*>(indexer.k.data) + 8 * 128, 128, NAN);
  }

  /// What the formulas read in place of a compact tensor.
  Doubles& exact(const Tensor& tensor) {
    Doubles& numbers = exact_[tensor.data];
    if (numbers.empty()) std::ranges::copy(values(tensor), std::back_inserter(numbers));
    return numbers;
  }

  static int integer(const Tensor& tensor, int index) {
    return static_cast<const int*>(tensor.data)[index];
  }

  double dot(const Tensor& q, int line, const Tensor& keys, int key) {
    const std::int64_t size = keys.shape[1];
    const double* first = &exact(q)[line * size];
    return std::inner_product(first, first + size, &exact(keys)[key * size], 0.0);
  }

  std::vector<int> slots_of(int row) const {
    std::vector<int> keys;
    for (int slot = 0; slot < std::min(kSlots, integer(*attention.lengths, row)); ++slot) {
      const int key = integer(attention.indices, row * kSlots + slot);
      if (key >= 0 && key < kKeys) keys.push_back(key);
    }
    return keys;
  }

  std::vector<int> range_of(int row) const {
    std::vector<int> keys;
    for (int key = 0; key < kKeys; ++key) {
      const int start = indexer.starts ? integer(*indexer.starts, row) : 0;
      if (key >= start && key < integer(*indexer.ends, row)) keys.push_back(key);
    }
    return keys;
  }

  double weight(int line, int key) {
    return std::exp(dot(attention.q, line, attention.kv, key) / 24);
  }

  double total_weight(int line) {
    double total = 0;
    for (const int key : slots_of(line / kHeads)) total += weight(line, key);
    return total;
  }

  Doubles plain_out() {
    Doubles out(kRows * kHeads * 512);
    for (int line = 0; line < kRows * kHeads; ++line) {
      const double total = total_weight(line) + std::exp(exact(*attention.sinks)[line % kHeads]);
      for (const int key : slots_of(line / kHeads)) {
        const double share = weight(line, key) / total, *value = &exact(attention.kv)[key * 576];
        for (int column = 0; column < 512; ++column)
          out[line * 512 + column] += share * value[column];
      }
    }
    return out;
  }

  double score(int row, int key) {
    double sum = 0;
    for (int line = row * kIndexHeads; line < (row + 1) * kIndexHeads; ++line) {
      sum += exact(indexer.weights)[line] * std::max(dot(indexer.q, line, indexer.k, key), 0.0);
    }
    return indexer.scale * sum;
  }

  double plain_loss() {
    double sum = 0;
    for (int row = 0; row < kRows; ++row) {
      double targets = 0, guesses = 0, cross = 0;
      for (const int key : loss_indices ? slots_of(row) : range_of(row)) {
        double target = 0;
        for (int line = row * kHeads; line < (row + 1) * kHeads; ++line) {
          target += weight(line, key) / std::exp(exact(target_lse)[line]);
        }
        targets += target;
        guesses += std::exp(score(row, key));
        cross += target * (std::log(target) - score(row, key));
      }
      if (targets > 0) sum += cross / targets + std::log(guesses / targets);
    }
    return sum / kRows;
  }

  static void expect_near(const Tensor& tensor, const Doubles& expected) {
    const std::vector<float> actual = values(tensor);
    const auto near = [](double a, double b) {
      return a == b || (std::isfinite(b) && std::abs(a - b) <= 1e-5 * (1 + std::abs(b)));
    };
    EXPECT_TRUE(std::ranges::equal(actual, expected, near));
  }

  /// That `gradient` gives the derivative of `function` along a random change of `input`.
  void expect_derivative(const Tensor& input, const Tensor& gradient,
                         const std::function<double()>& function) {
    constexpr double kStep = 1e-6;
    const Doubles start = exact(input), direction = exact(random_like(input));
    const auto moved = [&](double step) {
      std::ranges::transform(start, direction, exact(input).begin(),
                             [&](double x, double d) { return x + step * d; });
      return function();
    };
    const double derivative = (moved(kStep) - moved(-kStep)) / (2 * kStep);
    exact(input) = start;
    const std::vector<float> g = values(gradient);
    const double norm = std::sqrt(std::inner_product(g.begin(), g.end(), g.begin(), 0.0));
    EXPECT_GT(norm, 0);
    EXPECT_NEAR(std::inner_product(g.begin(), g.end(), direction.begin(), 0.0), derivative,
                1e-4 * norm);
  }

  void expect_indexer_derivatives(const std::function<double()>& function) {
    expect_derivative(indexer.q, gradients.dq, function);
    expect_derivative(indexer.k, gradients.dk, function);
    expect_derivative(indexer.weights, gradients.dweights, function);
  }

  /// That `top` holds the largest of `source` in each row's range.
  void expect_top_of(const Tensor& source) {
    const std::vector<float> all = values(source), kept = values(top.values);
    for (int row = 0; row < kRows; ++row) {
      const float* line = &all[row * kKeys];
      std::vector<int> keys = range_of(row);
      std::ranges::stable_sort(keys, [&](int a, int b) { return line[a] > line[b]; });
      keys.resize(std::min<std::size_t>(keys.size(), kTop));
      std::ranges::sort(keys);
      keys.resize(kTop, -1);
      for (int place = 0; place < kTop; ++place) {
        EXPECT_EQ(integer(top.indices, row * kTop + place), keys[place]) << "row " << row;
        EXPECT_EQ(kept[row * kTop + place], keys[place] < 0 ? -INFINITY : line[keys[place]]);
      }
    }
  }

 private:
  std::map<const void*, Doubles> exact_;
};

TEST_F(Sparse, AttentionAndItsGradients) {
  ASSERT_TRUE(succeeded(run(kAttention)));
  expect_near(attention.out, plain_out());
  Doubles lse(kRows * kHeads);
  for (int line = 0; line < kRows * kHeads; ++line) lse[line] = std::log(total_weight(line));
  expect_near(*attention.lse, lse);

  ASSERT_TRUE(succeeded(run(kAttentionBackward)));
  const Doubles dout = exact(attention_gradients.dout);
  const auto function = [&] {
    double sum = std::inner_product(dout.begin(), dout.end(), plain_out().begin(), 0.0);
    for (int line = 0; line < kRows * kHeads; ++line) {
      const double total = total_weight(line);
      if (total > 0) sum += exact(*attention_gradients.dlse)[line] * std::log(total);
    }
    return sum;
  };
  expect_derivative(attention.q, attention_gradients.dq, function);
  expect_derivative(attention.kv, attention_gradients.dkv, function);
  expect_derivative(*attention.sinks, *attention_gradients.dsinks, function);
}

TEST_F(Sparse, ScoresAndTheirGradients) {
  ASSERT_TRUE(succeeded(run(kScores)));
  Doubles expected(kRows * kKeys, -INFINITY);
  for (int row = 0; row < kRows; ++row) {
    for (const int key : range_of(row)) expected[row * kKeys + key] = score(row, key);
  }
  expect_near(scores, expected);

  ASSERT_TRUE(succeeded(run(kScoresBackward)));
  expect_indexer_derivatives([&] {
    double sum = 0;
    for (int row = 0; row < kRows; ++row) {
      for (const int key : range_of(row))
        sum += exact(dscores)[row * kKeys + key] * score(row, key);
    }
    return sum;
  });
}

TEST_F(Sparse, LossAndItsGradientsOverRangesAndOverSlots) {
  static_cast<float*>(target_lse.data)[1] = 8;
  for (const bool dense : {true, false}) {
    if (!dense) {
      indexer.starts = indexer.ends = std::nullopt;
      loss_indices = attention.indices;
      loss_lengths = attention.lengths;
    }
    ASSERT_TRUE(succeeded(run(kLoss)));
    expect_near(loss, {plain_loss()});
    ASSERT_TRUE(succeeded(run(kLossBackward)));
    expect_indexer_derivatives([&] { return exact(dloss)[0] * plain_loss(); });
  }
}

TEST_F(Sparse, TopkGivesTiesToTheLowerIndex) {
  auto* first = static_cast<float*>(dscores.data);
  std::transform(first, first + kRows * kKeys, first, [](float x) { return std::round(x); });
  indexer.starts.reset();
  ASSERT_TRUE(succeeded(run(kTopk)));
  expect_top_of(dscores);
}

TEST_F(Sparse, IndexerTopkIsTopkOfTheScoresInChunksOfAnySize) {
  for (const bool e4m3 : {false, true}) {
    if (e4m3) {
      for (Tensor* operand : {&indexer.q, &indexer.k}) {
        operand->dtype = DType::uint8;
        auto* first = static_cast<std::uint8_t*>(operand->data);
        std::for_each_n(first, bytes(*operand).size(), [](auto& code) { code &= 0xbf; });
      }
      indexer.q_scales = filled({kRows, kIndexHeads}, 0);
      std::ranges::copy(std::array{1, 2, 3, 4, 5, 6, 7, 8, 9, 10},
                        static_cast<float*>(indexer.q_scales->data));
    }
    ASSERT_TRUE(succeeded(run(kScores)));
    ASSERT_TRUE(succeeded(run(kIndexerTopk)));
    expect_top_of(scores);
    const auto problem_of = [&] {
      return sparse::lower(description, IndexerTopkTensors{indexer, top});
    };
    auto kernels = sparse::Kernels<sparse::IndexerTopk>::choose(sparse::support_table().back(),
                                                                problem_of(), {}, nullptr);
    for (const int max_scores : {1, 64, 128}) {  // Chunks of 1, 2 and 4 rows.
      top = {untouched_like(top.values), zeros({kRows, kTop}, DType::int32)};
      kernels.max_chunk_scores = max_scores;
      const Workspace scratch = garbage(kernels.workspace_bytes(problem_of(), {}));
      ASSERT_TRUE(succeeded(kernels.launch(problem_of(), {{}, scratch.data})));
      expect_top_of(scores);
    }
  }
}

TEST_F(Sparse, EveryPlanStaysInsideAWorkspaceOfAnyAlignment) {
  const auto stays_inside = [&]<class... Tensors>(const Tensors&... tensors) {
    const auto plan = *Plan<SparseDescription, Tensors...>::create(description);
    const std::size_t size = plan.workspace_bytes(tensors...);
    for (std::size_t shift = 0; shift < 64; shift += kWorkspaceAlignment) {
      auto* memory = static_cast<unsigned char*>(garbage(size + 128).data);
      EXPECT_TRUE(succeeded(plan.run(tensors..., {memory + shift, size})));
      EXPECT_EQ(std::count(memory, memory + shift, 0xff) +
                    std::count(memory + shift + size, memory + size + 128, 0xff),
                128);
    }
  };
  for (int operation = 0; operation <= kLossBackward; ++operation) {
    SCOPED_TRACE(operation);
    with(static_cast<Operation>(operation), stays_inside);
  }
}

TEST_F(Sparse, NoSlotsAreNotAbsentSlots) {
  indexer.starts = indexer.ends = std::nullopt;
  loss_indices = Tensor::compact(nullptr, DType::int64, {}, {kRows, 0});
  ASSERT_TRUE(succeeded(run(kLoss)));
  expect_near(loss, {0});
}

TEST_F(Sparse, NoKeysStillFillEveryOutput) {
  attention.kv = attention_gradients.dkv = zeros({0, 576});
  attention.lengths.reset();
  indexer.k = gradients.dk = zeros({0, 128});
  for (const Operation operation : {kAttention, kAttentionBackward, kIndexerTopk, kLossBackward}) {
    ASSERT_TRUE(succeeded(run(operation)));
  }
  for (const Tensor& zero : {attention.out, attention_gradients.dq, *attention_gradients.dsinks,
                             gradients.dq, gradients.dweights}) {
    expect_near(zero, Doubles(values(zero).size()));
  }
  expect_near(top.values, Doubles(kRows * kTop, -INFINITY));
  EXPECT_EQ(bytes(top.indices), std::vector<std::uint8_t>(kRows * kTop * 4, 0xff));
}

TEST(KeyBound, TermsOfAnySizeAndNumberKeepTheirPrecisionAndFit) {
  for (const float term : {0.F, 0x1.fffffep-126F, 1e-25F, -1.F, 0x1.fffffep0F, 0x1.fffffep90F}) {
    for (const std::uint32_t terms : {1U, 3U, 4U, 1U << 20, ~0U}) {
      const sparse::KeyBound bound{std::bit_cast<std::uint32_t>(std::abs(term)), terms};
      const std::int64_t steps = std::llrint(term * bound.root() * bound.root());
      ASSERT_LE(std::abs(static_cast<double>(steps)) * terms, 0x1p62);
      EXPECT_EQ(bound.value_of(steps), term);
      EXPECT_FLOAT_EQ(bound.value_of(steps * terms), term * static_cast<float>(terms));
    }
  }
  EXPECT_TRUE(std::isnan(sparse::KeyBound{std::bit_cast<std::uint32_t>(INFINITY), 1}.value_of(0)));
}

}  // namespace
}  // namespace instride::test
