// What makes a call of the sparse family valid, whichever engine is to serve it.
#pragma once

#include <instride/sparse.hpp>

#include "core/arguments.hpp"

namespace instride::sparse {

/// Of rows, keys, slots and the k of top-k: a tile past the end still fits an int.
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 29;
/// Fits any axis of a grid.
inline constexpr std::int64_t kMaxHeads = 1 << 15;
/// Of rows times heads, and of rows times the runs of `kRun` in a row of scores or indices.
inline constexpr std::int64_t kMaxWorkItems = std::int64_t{1} << 30, kRun = 64;

/// What an indexer's q and k are called. The loss has the attention's q beside them.
struct IndexerNames {
  const char* q = "q";
  const char* k = "k";
};

inline constexpr IndexerNames kNamesInLoss{"index_q", "index_k"};

inline auto tensors_of(const SparseAttentionTensors& t) {
  return std::to_array<Argument>({{"q", t.q},
                                  {"kv", t.kv},
                                  {"indices", t.indices},
                                  {"lengths", t.lengths},
                                  {"sinks", t.sinks},
                                  {"out", t.out},
                                  {"lse", t.lse}});
}

inline auto tensors_of(const instride::Indexer& t, IndexerNames names = {}) {
  return std::to_array<Argument>({{names.q, t.q},
                                  {names.k, t.k},
                                  {"weights", t.weights},
                                  {"q_scales", t.q_scales},
                                  {"k_scales", t.k_scales},
                                  {"starts", t.starts},
                                  {"ends", t.ends}});
}

inline auto tensors_of(const IndexerLossInputs& t) {
  return joined(tensors_of(t.indexer, kNamesInLoss),
                std::to_array<Argument>({{"q", t.q},
                                         {"kv", t.kv},
                                         {"lse", t.lse},
                                         {"indices", t.indices},
                                         {"lengths", t.lengths}}));
}

inline auto tensors_of(Argument upstream, const instride::IndexerGradients& g) {
  return std::to_array<Argument>({upstream, {"dq", g.dq}, {"dk", g.dk}, {"dweights", g.dweights}});
}

inline auto tensors_of(const Top& t) {
  return std::to_array<Argument>({{"values", t.values}, {"indices", t.indices}});
}

inline auto arguments_of(const SparseAttentionTensors& t) {
  return ArgumentList{tensors_of(t), /*outputs=*/2};
}

inline auto arguments_of(const SparseAttentionTensors& t, const SparseAttentionGradients& g) {
  const auto gradients = std::to_array<Argument>(
      {{"dout", g.dout}, {"dlse", g.dlse}, {"dq", g.dq}, {"dkv", g.dkv}, {"dsinks", g.dsinks}});
  return ArgumentList{joined(tensors_of(t), gradients), /*outputs=*/3};
}

inline auto arguments_of(const IndexerScoresTensors& t) {
  return ArgumentList{joined(tensors_of(t.indexer), std::array{Argument{"scores", t.scores}}),
                      /*outputs=*/1};
}

inline auto arguments_of(const IndexerBackwardTensors& t) {
  return ArgumentList{
      joined(tensors_of(t.indexer), tensors_of({"dscores", t.dscores}, t.gradients)),
      /*outputs=*/3};
}

inline auto arguments_of(const TopkTensors& t) {
  const auto inputs = std::to_array<Argument>({{"scores", t.scores}, {"lengths", t.lengths}});
  return ArgumentList{joined(inputs, tensors_of(t.top)), /*outputs=*/2};
}

inline auto arguments_of(const IndexerTopkTensors& t) {
  return ArgumentList{joined(tensors_of(t.indexer), tensors_of(t.top)), /*outputs=*/2};
}

inline auto arguments_of(const IndexerLossTensors& t) {
  return ArgumentList{joined(tensors_of(t.inputs), std::array{Argument{"loss", t.loss}}),
                      /*outputs=*/1};
}

inline auto arguments_of(const IndexerLossBackwardTensors& t) {
  return ArgumentList{joined(tensors_of(t.inputs), tensors_of({"dloss", t.dloss}, t.gradients)),
                      /*outputs=*/3};
}

/// Ranks, types, shapes and options of well-formed views: the rest of what lowering relies on.
Status check(DType dtype, const SparseAttentionTensors& tensors);
Status check(DType dtype, const SparseAttentionTensors& tensors,
             const SparseAttentionGradients& gradients);
Status check(DType dtype, const IndexerScoresTensors& tensors);
Status check(DType dtype, const IndexerBackwardTensors& tensors);
Status check(DType dtype, const TopkTensors& tensors);
Status check(DType dtype, const IndexerTopkTensors& tensors);
Status check(DType dtype, const IndexerLossTensors& tensors);
Status check(DType dtype, const IndexerLossBackwardTensors& tensors);

}  // namespace instride::sparse
