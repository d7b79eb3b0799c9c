// The overlap search against a list of every byte.
#include "core/overlap.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <set>

namespace instride {
namespace {

/// Nothing is read, so the views need addresses but no memory.
Tensor view(std::int64_t offset, DType dtype, std::initializer_list<std::int64_t> shape,
            std::initializer_list<std::int64_t> strides) {
  const std::uintptr_t address = (std::uintptr_t{1} << 40) + offset * element_bytes(dtype);
  Tensor tensor = Tensor::compact(reinterpret_cast<void*>(address), dtype, {}, shape);
  std::copy(strides.begin(), strides.end(), tensor.strides.begin());
  return tensor;
}

Tensor random_view(std::mt19937& generator) {
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(generator);
  };
  constexpr std::array kTypes{DType::boolean, DType::float16, DType::float32, DType::int64};
  const DType dtype = kTypes[pick(0, 3)];
  Tensor tensor = view(pick(-40, 40), dtype, {}, {});
  tensor.rank = pick(0, 4);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = pick(0, 30) == 0 ? 0 : pick(1, 5);
    tensor.strides[axis] = pick(0, 1) == 0 ? pick(-4, 4) : pick(-40, 40);
  }
  return tensor;
}

/// With repeats.
std::vector<std::int64_t> bytes_of(const Tensor& tensor) {
  const int size = element_bytes(tensor.dtype);
  std::vector<std::int64_t> bytes(size);
  std::iota(bytes.begin(), bytes.end(), reinterpret_cast<std::intptr_t>(tensor.data));
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::vector<std::int64_t> wider;
    for (std::int64_t i = 0; i < tensor.shape[axis]; ++i) {
      for (const std::int64_t byte : bytes) wider.push_back(byte + i * tensor.strides[axis] * size);
    }
    bytes = wider;
  }
  return bytes;
}

Overlap answer(bool overlaps) { return overlaps ? Overlap::yes : Overlap::no; }

TEST(Overlap, AgreesWithBruteForce) {
  constexpr int kCases = 20000;
  int shared = 0;
  int repeated = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    std::mt19937 generator(seed);
    const Tensor a = random_view(generator);
    const Tensor b = random_view(generator);
    const std::vector<std::int64_t> in_a = bytes_of(a);
    const std::vector<std::int64_t> in_b = bytes_of(b);
    const std::set<std::int64_t> distinct(in_a.begin(), in_a.end());
    const bool shares = std::any_of(in_b.begin(), in_b.end(),
                                    [&](std::int64_t byte) { return distinct.contains(byte); });
    const bool repeats = distinct.size() < in_a.size();
    ASSERT_EQ(overlap(a, b), answer(shares)) << "seed " << seed;
    ASSERT_EQ(overlap(b, a), answer(shares)) << "seed " << seed;
    ASSERT_EQ(self_overlap(a), answer(repeats)) << "seed " << seed;
    shared += shares ? 1 : 0;
    repeated += repeats ? 1 : 0;
  }
  // Both answers must be common for the comparison to mean much.
  for (const int count : {shared, repeated}) {
    EXPECT_GT(count, kCases / 10);
    EXPECT_LT(count, kCases * 9 / 10);
  }
}

TEST(Overlap, DecidesSlicesOfAHugeFusedBuffer) {
  constexpr std::int64_t kRows = 1 << 20;
  const auto heads = [](std::int64_t first, std::int64_t count) {
    return view(first * 128, DType::bfloat16, {64, kRows, count, 128},
                {kRows * 80 * 128, 80L * 128, 128, 1});
  };
  EXPECT_EQ(overlap(heads(48, 32), heads(0, 32)), Overlap::no);
  EXPECT_EQ(overlap(heads(48, 32), heads(40, 8)), Overlap::no);
  EXPECT_EQ(overlap(heads(47, 32), heads(40, 8)), Overlap::yes);

  const auto columns = [](std::int64_t first, std::int64_t step) {
    return view(first, DType::bfloat16, {64, kRows, 32, 128},
                {kRows * 32 * 512, 32L * 512, 512, step});
  };
  EXPECT_EQ(overlap(columns(384, 1), columns(256, 1)), Overlap::no);
  EXPECT_EQ(overlap(columns(383, 1), columns(256, 1)), Overlap::yes);
  EXPECT_EQ(overlap(columns(3, 4), columns(2, 4)), Overlap::no);
  EXPECT_EQ(overlap(columns(6, 4), columns(2, 4)), Overlap::yes);
}

TEST(Overlap, DecidesSlicesThatStepDifferently) {
  // Every second row of one half of a matrix, against every third row of the other half.
  const auto rows = [](std::int64_t first_column, std::int64_t step) {
    return view(first_column, DType::bfloat16, {1 << 24, 64}, {128 * step, 1});
  };
  EXPECT_EQ(overlap(rows(0, 2), rows(64, 3)), Overlap::no);
  EXPECT_EQ(overlap(rows(0, 2), rows(63, 3)), Overlap::yes);
}

TEST(Overlap, WhatItCannotDecideIsRefused) {
  // Each stride is 1 more than a multiple of 10^6, and the sizes cannot make up the difference.
  const Tensor a = view(0, DType::boolean, {9000, 9000, 9000}, {7000001, 11000001, 13000001});
  const Tensor b = view(100000500000, DType::boolean, {9000}, {17000001});
  ASSERT_EQ(overlap(a, b), Overlap::undecided);
  const Status status = check_disjoint(std::array{Argument{"b", b}}, std::array{Argument{"a", a}});
  EXPECT_NE(status.message().find("may overlap a"), std::string::npos) << status.message();
}

TEST(Overlap, ABufferThatDoesNotExistYetSharesNothing) {
  const Tensor planned = Tensor::compact(nullptr, DType::float32, {}, {4, 4});
  EXPECT_EQ(overlap(planned, planned), Overlap::no);
}

}  // namespace
}  // namespace instride
