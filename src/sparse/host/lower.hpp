// Restates a valid call as the engines' problem.
#pragma once

#include <instride/sparse.hpp>

#include "sparse/problem.hpp"

namespace instride::sparse {

Attention lower(const SparseDescription& description, const SparseAttentionTensors& tensors);
AttentionBackward lower(const SparseDescription& description, const SparseAttentionTensors& tensors,
                        const SparseAttentionGradients& gradients);
Scores lower(const SparseDescription& description, const IndexerScoresTensors& tensors);
ScoresBackward lower(const SparseDescription& description, const IndexerBackwardTensors& tensors);
Topk lower(const SparseDescription& description, const TopkTensors& tensors);
IndexerTopk lower(const SparseDescription& description, const IndexerTopkTensors& tensors);
Loss lower(const SparseDescription& description, const IndexerLossTensors& tensors);
Loss lower(const SparseDescription& description, const IndexerLossBackwardTensors& tensors);

}  // namespace instride::sparse
