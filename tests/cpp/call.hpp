// A small valid attention call for tests to change, with the memory behind it.
#pragma once

#include <instride/attention.hpp>

#include "memory.hpp"

namespace instride::test {

/// float32 on the CPU, 4 heads on 2, head size 8. Outputs start as `kUntouched`.
class Call : public Memory {
 public:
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

  AttentionDescription description{
      .device = Device::cpu(), .dtype = DType::float32, .heads = 4, .kv_heads = 2, .head_size = 8};
  AttentionTensors tensors;
  AttentionGradients gradients;
};

}  // namespace instride::test
