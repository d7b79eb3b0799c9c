#include "sparse/host/lower.hpp"

#include <cmath>

#include "core/layout.hpp"

namespace instride::sparse {
namespace {

template <int Rank>
Strided<Rank> strided(const Tensor& tensor) {
  Strided<Rank> view{is_empty(tensor) ? stand_in() : data_of(tensor), tensor.dtype};
  view.stride[Rank - 1] = 1;
  for (int axis = 0; axis < tensor.rank && !is_empty(tensor); ++axis) {
    if (tensor.shape[axis] > 1) view.stride[axis] = tensor.strides[axis];
  }
  return view;
}

template <int Rank>
Strided<Rank> strided(const std::optional<Tensor>& tensor) {
  return tensor ? strided<Rank>(*tensor) : Strided<Rank>{};
}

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
  p.q = strided<3>(t.q);
  p.kv = strided<2>(t.kv);
  p.lse = strided<2>(t.lse);
  p.slots.lengths = integers_of(t.lengths);
  p.slots.keys = size_of(t.kv, -2);
  p.scale = scale.value_or(static_cast<float>(1 / std::sqrt(p.head_size)));
  return p;
}

void set_indices(Slots& slots, const Tensor& indices) {
  slots.indices = strided<2>(indices);
  slots.count = size_of(indices, -1);
}

Indexer indexer_of(const SparseDescription& description, const instride::Indexer& t) {
  Indexer p{.dtype = description.dtype,
            .rows = size_of(t.q, -3),
            .heads = size_of(t.q, -2),
            .q = strided<3>(t.q),
            .k = strided<2>(t.k),
            .weights = strided<2>(t.weights),
            .q_scales = strided<2>(t.q_scales),
            .k_scales = strided<1>(t.k_scales),
            .ranges = {integers_of(t.starts), integers_of(t.ends), size_of(t.k, -2)},
            .scale = t.scale};
  // A tensor map needs a positive stride even where there is no second key to reach.
  if (p.ranges.keys <= 1) p.k.stride[0] = kIndexSize;
  return p;
}

IndexerGradients gradients_of(const SparseDescription& description,
                              const instride::IndexerGradients& g) {
  return {strided<3>(g.dq), strided<2>(g.dk), strided<2>(g.dweights), description.deterministic};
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
  p.out = strided<3>(tensors.out);
  p.sinks = strided<1>(tensors.sinks);
  return p;
}

AttentionBackward lower(const SparseDescription& description, const SparseAttentionTensors& tensors,
                        const SparseAttentionGradients& gradients) {
  return {.forward = lower(description, tensors),
          .dout = strided<3>(gradients.dout),
          .dq = strided<3>(gradients.dq),
          .dkv = strided<2>(gradients.dkv),
          .dsinks = strided<1>(gradients.dsinks),
          .dlse = strided<2>(gradients.dlse),
          .deterministic = description.deterministic};
}

Scores lower(const SparseDescription& description, const IndexerScoresTensors& tensors) {
  return {indexer_of(description, tensors.indexer), strided<2>(tensors.scores)};
}

ScoresBackward lower(const SparseDescription& description, const IndexerBackwardTensors& tensors) {
  return {indexer_of(description, tensors.indexer), strided<2>(tensors.dscores),
          gradients_of(description, tensors.gradients)};
}

Topk lower(const SparseDescription& /*description*/, const TopkTensors& tensors) {
  return {.rows = size_of(tensors.scores, -2),
          .count = size_of(tensors.top.values, -1),
          .scores = strided<2>(tensors.scores),
          .values = strided<2>(tensors.top.values),
          .indices = strided<2>(tensors.top.indices),
          .ranges = {{}, integers_of(tensors.lengths), size_of(tensors.scores, -1)}};
}

IndexerTopk lower(const SparseDescription& description, const IndexerTopkTensors& tensors) {
  return {.indexer = indexer_of(description, tensors.indexer),
          .count = size_of(tensors.top.values, -1),
          .values = strided<2>(tensors.top.values),
          .indices = strided<2>(tensors.top.indices)};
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
