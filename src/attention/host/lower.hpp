// Restates a valid call in the engines' terms.
#pragma once

#include <instride/attention.hpp>

#include "attention/common/problem.hpp"

namespace instride::attention {

// The parts, which the KV cache's operations lower too.

/// (B, S, H, D) or pages, or (T, H, D) if `varlen`.
Operand operand_of(const Tensor& tensor, bool varlen);
/// (B, H, S), or (H, T) if `varlen`.
Operand lse_operand_of(const std::optional<Tensor>& tensor, bool varlen);
Integers integers_of(const std::optional<Tensor>& tensor);
Side side_of(const Tensor& rows, const std::optional<Tensor>& offsets,
             const std::optional<Tensor>& lengths);
/// It has no rows if there are no pages or no entries.
Side paged_side_of(const Tensor& table, const Tensor& cache, const std::optional<Tensor>& lengths);
Pages pages_of(const std::optional<Tensor>& table, const Tensor& cache);
KvScale kv_scale_of(const std::optional<Tensor>& scale);

/// The call has passed `check_views`, and an engine serves its description.
Problem lower(const AttentionDescription& description, const AttentionTensors& tensors);
BackwardProblem lower(const AttentionDescription& description, const AttentionTensors& tensors,
                      const AttentionGradients& gradients);

}  // namespace instride::attention
