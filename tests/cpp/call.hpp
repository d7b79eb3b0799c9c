// A small valid attention call for tests to change, with the memory behind it.
#pragma once

#include <gtest/gtest.h>

#include <instride/attention.hpp>
#include <list>
#include <random>

#include "core/tensor.hpp"

namespace instride::test {

/// Whether `status` has this code and its message holds every one of `words`.
inline testing::AssertionResult refused(const Status& status, Status::Code code,
                                        std::initializer_list<const char*> words) {
  const auto says = [&](const char* word) {
    return status.message().find(word) != std::string::npos;
  };
  if (status.code() == code && std::all_of(words.begin(), words.end(), says)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "code " << static_cast<int>(status.code()) << ": " << status.message();
}

inline testing::AssertionResult succeeded(const Status& status) {
  return refused(status, Status::Code::ok, {});
}

/// float32 on the CPU, 4 heads on 2, head size 8. Outputs start as `kUntouched`.
class Call {
 public:
  static constexpr float kUntouched = 77;

  /// Dense, with q of (batch, queries, 4, 8).
  explicit Call(std::int64_t batch = 2, std::int64_t queries = 5, std::int64_t keys = 7) {
    tensors = {.q = random({batch, queries, 4, 8}),
               .k = random({batch, keys, 2, 8}),
               .v = random({batch, keys, 2, 8}),
               .out = filled({batch, queries, 4, 8}, kUntouched),
               .lse = filled({batch, 4, queries}, kUntouched)};
  }

  /// Packed, with the same offsets for queries and keys.
  static Call packed(std::initializer_list<std::int32_t> offsets) {
    Call call;
    const std::int64_t rows = std::data(offsets)[offsets.size() - 1];
    call.tensors = {.q = call.random({rows, 4, 8}),
                    .k = call.random({rows, 2, 8}),
                    .v = call.random({rows, 2, 8}),
                    .out = call.filled({rows, 4, 8}, kUntouched),
                    .lse = call.filled({4, rows}, kUntouched),
                    .cu_seqlens_q = call.integers(offsets)};
    return call;
  }

  Tensor zeros(std::initializer_list<std::int64_t> shape, DType dtype = DType::float32) {
    Tensor tensor = Tensor::compact(nullptr, dtype, Device::cpu(), shape);
    tensor.data = memory_.emplace_back(count(tensor) * element_bytes(dtype)).data();
    return tensor;
  }

  Tensor filled(std::initializer_list<std::int64_t> shape, float value) {
    const Tensor tensor = zeros(shape);
    std::fill_n(static_cast<float*>(tensor.data), count(tensor), value);
    return tensor;
  }

  Tensor random(std::initializer_list<std::int64_t> shape) { return random_like(zeros(shape)); }

  /// `tensor` is compact and float32.
  Tensor untouched_like(Tensor tensor) {
    tensor.data = memory_.emplace_back(count(tensor) * sizeof(float)).data();
    std::fill_n(static_cast<float*>(tensor.data), count(tensor), kUntouched);
    return tensor;
  }

  Tensor random_like(const Tensor& like) {
    const Tensor tensor = untouched_like(like);
    std::generate_n(static_cast<float*>(tensor.data), count(tensor),
                    [&] { return std::normal_distribution<float>()(generator_); });
    return tensor;
  }

  Tensor integers(std::initializer_list<std::int32_t> values) {
    const Tensor tensor = zeros({std::ssize(values)}, DType::int32);
    std::copy(values.begin(), values.end(), static_cast<std::int32_t*>(tensor.data));
    return tensor;
  }

  /// Of the size that the plan asks for, and full of NaN.
  Workspace workspace(const AttentionPlan& plan) { return garbage(plan.workspace_bytes(tensors)); }
  Workspace workspace(const AttentionBackwardPlan& plan) {
    return garbage(plan.workspace_bytes(tensors, gradients));
  }

  /// Runs forward, then makes every gradient that the call can have.
  void prepare_backward() {
    ASSERT_TRUE(succeeded(run()));
    gradients = {.dout = random_like(tensors.out),
                 .dq = untouched_like(tensors.q),
                 .dk = untouched_like(tensors.k),
                 .dv = untouched_like(tensors.v),
                 .dlse = random_like(*tensors.lse)};
    if (tensors.sinks) gradients.dsinks = untouched_like(*tensors.sinks);
    if (tensors.bias) gradients.dbias = untouched_like(*tensors.bias);
  }

  Status run_backward() {
    const Result<AttentionBackwardPlan> plan = AttentionBackwardPlan::create(description);
    return plan.ok() ? plan->run(tensors, gradients, workspace(*plan)) : plan.status();
  }

  /// Plans and runs.
  Status run() {
    const Result<AttentionPlan> plan = AttentionPlan::create(description);
    return plan.ok() ? plan->run(tensors, workspace(*plan)) : plan.status();
  }

  /// The elements of a compact float32 tensor.
  static std::vector<float> values(const Tensor& tensor) {
    const auto* first = static_cast<const float*>(tensor.data);
    return {first, first + count(tensor)};
  }

  static bool is_untouched(const Tensor& tensor) {
    return values(tensor) == std::vector<float>(count(tensor), kUntouched);
  }

  AttentionDescription description{
      .device = Device::cpu(), .dtype = DType::float32, .heads = 4, .kv_heads = 2, .head_size = 8};
  AttentionTensors tensors;
  AttentionGradients gradients;

 private:
  Workspace garbage(std::size_t bytes) {
    return {memory_.emplace_back(bytes, std::byte{0xff}).data(), bytes};
  }

  static std::size_t count(const Tensor& tensor) {
    std::size_t elements = 1;
    for (const std::int64_t size : shape_of(tensor)) elements *= size;
    return elements;
  }

  std::list<std::vector<std::byte>> memory_;
  std::mt19937 generator_{1};
};

}  // namespace instride::test
