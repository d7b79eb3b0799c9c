// Valid float32 calls of all eight sparse plans on the CPU, which share their inputs.
#pragma once

#include <instride/sparse.hpp>

#include "memory.hpp"

namespace instride::test {

class SparseCall : public Memory {
 public:
  static constexpr int kRows = 5, kHeads = 3, kKeys = 9, kSlots = 4, kIndexHeads = 2, kTop = 4;

  SparseCall() {
    attention.indices.rank = 2;
    attention.indices.shape = {kRows, kSlots};
    attention.indices.strides = {kSlots, 1};
  }

  IndexerLossInputs loss_inputs() const {
    return {indexer, attention.q, attention.kv, target_lse, loss_indices, loss_lengths};
  }

  enum Operation : std::uint8_t {
    kAttention,
    kAttentionBackward,
    kScores,
    kScoresBackward,
    kTopk,
    kIndexerTopk,
    kLoss,
    kLossBackward
  };

  /// `use(tensors...)` of that operation.
  template <class Use>
  auto with(Operation operation, const Use& use) {
    switch (operation) {
      case kAttention:
        return use(attention);
      case kAttentionBackward:
        return use(attention, attention_gradients);
      case kScores:
        return use(IndexerScoresTensors{indexer, scores});
      case kScoresBackward:
        return use(IndexerBackwardTensors{indexer, dscores, gradients});
      case kTopk:
        return use(TopkTensors{dscores, top, indexer.ends});
      case kIndexerTopk:
        return use(IndexerTopkTensors{indexer, top});
      case kLoss:
        return use(IndexerLossTensors{loss_inputs(), loss});
      default:
        return use(IndexerLossBackwardTensors{loss_inputs(), dloss, gradients});
    }
  }

  /// In a workspace of exactly the plan's size that is full of NaN.
  Status run(Operation operation) {
    return with(operation, [&]<class... Tensors>(const Tensors&... tensors) {
      const auto plan = Plan<SparseDescription, Tensors...>::create(description);
      if (!plan.ok()) return plan.status();
      return plan->run(tensors..., garbage(plan->workspace_bytes(tensors...)));
    });
  }

  SparseDescription description{Device::cpu(), DType::float32};
  // A duplicate, invalid indices, a length past the slots, and an empty row and range. No
  // slot and no range has key 8.
  SparseAttentionTensors attention{
      .q = random({kRows, kHeads, 576}),
      .kv = random({kKeys, 576}),
      .indices = integers({0, 3, 3, 7, -1, 2, 9, 5, 8, 8, 8, 8, 6, 1, 8, 8, 4, 0, 1, 2}),
      .out = filled({kRows, kHeads, 512}, kUntouched),
      .lse = filled({kRows, kHeads}, kUntouched),
      .lengths = integers({4, 9, 0, 2, 3}),
      .sinks = random({kHeads})};
  SparseAttentionGradients attention_gradients{
      random_like(attention.out), untouched_like(attention.q), untouched_like(attention.kv),
      filled({kHeads}, kUntouched), random({kRows, kHeads})};
  Indexer indexer{.q = random({kRows, kIndexHeads, 128}),
                  .k = random({kKeys, 128}),
                  .weights = random({kRows, kIndexHeads}),
                  .starts = integers({0, 2, 3, 6, 1}),
                  .ends = integers({8, 7, 3, 8, 6}),
                  .scale = 0.25F};
  IndexerGradients gradients{untouched_like(indexer.q), untouched_like(indexer.k),
                             untouched_like(indexer.weights)};
  Tensor scores = filled({kRows, kKeys}, kUntouched), dscores = random({kRows, kKeys});
  Top top{filled({kRows, kTop}, kUntouched), zeros({kRows, kTop}, DType::int32)};
  Tensor target_lse = filled({kRows, kHeads}, 7);
  std::optional<Tensor> loss_indices, loss_lengths;
  Tensor loss = filled({}, kUntouched), dloss = filled({1}, -1.5F);
};

}  // namespace instride::test
