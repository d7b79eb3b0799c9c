#include "sparse/host/lower.hpp"

#include <cmath>

#include "core/layout.hpp"

namespace instride::sparse {
namespace {

using Axes = std::initializer_list<std::int64_t Array::*>;

/// `axes` has the stride that each axis of the tensor becomes.
Array array_of(const Tensor& tensor, Axes axes) {
  if (is_empty(tensor)) return {stand_in(), tensor.dtype};
  Array array{data_of(tensor), tensor.dtype};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1) array.*axes.begin()[axis] = tensor.strides[axis];
  }
  return array;
}

Array array_of(const std::optional<Tensor>& tensor, Axes axes) {
  return tensor ? array_of(*tensor, axes) : Array{};
}

constexpr Axes kQueries = {&Array::row, &Array::head, &Array::column};
constexpr Axes kMatrix = {&Array::row, &Array::column};
constexpr Axes kRowsOfHeads = {&Array::row, &Array::head};

Integers integers_of(const std::optional<Tensor>& tensor) {
  return tensor ? integers_in(*tensor) : Integers{};
}

/// What sparse attention and the loss have in common, which is all but `out`, `sinks` and indices.
template <class Tensors>
Attention attention_of(const Tensors& t, std::optional<float> scale) {
  Attention p;
  p.dtype = t.q.dtype;
  p.rows = size_of(t.q, -3);
  p.heads = size_of(t.q, -2);
  p.head_size = size_of(t.q, -1);
  p.q = array_of(t.q, kQueries);
  p.kv = array_of(t.kv, kMatrix);
  p.lse = array_of(t.lse, kRowsOfHeads);
  p.slots.lengths = integers_of(t.lengths);
  p.slots.keys = size_of(t.kv, -2);
  p.scale = scale.value_or(static_cast<float>(1 / std::sqrt(p.head_size)));
  return p;
}

void set_indices(Slots& slots, const Tensor& indices) {
  slots.indices = array_of(indices, kMatrix);
  slots.count = size_of(indices, -1);
}

Indexer indexer_of(const SparseDescription& description, const instride::Indexer& t) {
  Indexer p{.dtype = description.dtype,
            .rows = size_of(t.q, -3),
            .heads = size_of(t.q, -2),
            .q = array_of(t.q, kQueries),
            .k = array_of(t.k, kMatrix),
            .weights = array_of(t.weights, kRowsOfHeads),
            .q_scales = array_of(t.q_scales, kRowsOfHeads),
            .k_scales = array_of(t.k_scales, {&Array::row}),
            .ranges = {integers_of(t.starts), integers_of(t.ends), size_of(t.k, -2)},
            .scale = t.scale};
  // A tensor map needs a positive stride even where there is no second key to reach.
  if (p.ranges.keys <= 1) p.k.row = kIndexSize;
  return p;
}

IndexerGradients gradients_of(const SparseDescription& description,
                              const instride::IndexerGradients& g) {
  return {array_of(g.dq, kQueries), array_of(g.dk, kMatrix), array_of(g.dweights, kRowsOfHeads),
          description.deterministic};
}

Loss loss_of(const SparseDescription& description, const IndexerLossInputs& t) {
  Loss p;
  p.indexer = indexer_of(description, t.indexer);
  p.attention = attention_of(t, t.attention_scale);
  if (t.indices) set_indices(p.attention.slots, *t.indices);
  return p;
}

}  // namespace

Attention lower(const SparseDescription& /*description*/, const SparseAttentionTensors& tensors) {
  Attention p = attention_of(tensors, tensors.scale);
  set_indices(p.slots, tensors.indices);
  p.out = array_of(tensors.out, kQueries);
  p.sinks = array_of(tensors.sinks, {&Array::head});
  return p;
}

AttentionBackward lower(const SparseDescription& description, const SparseAttentionTensors& tensors,
                        const SparseAttentionGradients& gradients) {
  return {.forward = lower(description, tensors),
          .dout = array_of(gradients.dout, kQueries),
          .dq = array_of(gradients.dq, kQueries),
          .dkv = array_of(gradients.dkv, kMatrix),
          .dsinks = array_of(gradients.dsinks, {&Array::head}),
          .dlse = array_of(gradients.dlse, kRowsOfHeads),
          .deterministic = description.deterministic};
}

Scores lower(const SparseDescription& description, const IndexerScoresTensors& tensors) {
  return {indexer_of(description, tensors.indexer), array_of(tensors.scores, kMatrix)};
}

ScoresBackward lower(const SparseDescription& description, const IndexerBackwardTensors& tensors) {
  return {indexer_of(description, tensors.indexer), array_of(tensors.dscores, kMatrix),
          gradients_of(description, tensors.gradients)};
}

Topk lower(const SparseDescription& /*description*/, const TopkTensors& tensors) {
  return {.rows = size_of(tensors.scores, -2),
          .count = size_of(tensors.top.values, -1),
          .scores = array_of(tensors.scores, kMatrix),
          .values = array_of(tensors.top.values, kMatrix),
          .indices = array_of(tensors.top.indices, kMatrix),
          .ranges = {{}, integers_of(tensors.lengths), size_of(tensors.scores, -1)}};
}

IndexerTopk lower(const SparseDescription& description, const IndexerTopkTensors& tensors) {
  return {.indexer = indexer_of(description, tensors.indexer),
          .count = size_of(tensors.top.values, -1),
          .values = array_of(tensors.top.values, kMatrix),
          .indices = array_of(tensors.top.indices, kMatrix)};
}

Loss lower(const SparseDescription& description, const IndexerLossTensors& tensors) {
  Loss p = loss_of(description, tensors.inputs);
  p.loss = static_cast<float*>(data_of(tensors.loss));
  return p;
}

Loss lower(const SparseDescription& description, const IndexerLossBackwardTensors& tensors) {
  Loss p = loss_of(description, tensors.inputs);
  p.dloss = static_cast<const float*>(data_of(tensors.dloss));
  p.gradients = gradients_of(description, tensors.gradients);
  return p;
}

}  // namespace instride::sparse
