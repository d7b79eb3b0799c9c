// Restates a valid call in the engines' terms.
#pragma once

#include <instride/attention.hpp>

#include "attention/common/problem.hpp"

namespace instride::attention {

// The parts, which the calls around a cache lower too.

/// (B, S, H, D) or pages, or (T, H, D) if `packed`.
Operand operand_of(const Tensor& tensor, bool packed);
/// (B, H, S), or (H, T) if `packed`.
Operand statistic_of(const std::optional<Tensor>& tensor, bool packed);
Integers integers_of(const std::optional<Tensor>& tensor);
Side side_of(const Tensor& rows, const std::optional<Tensor>& offsets,
             const std::optional<Tensor>& lengths);
/// It has no rows if there are no pages or no entries.
Side paged_side_of(const Tensor& table, const Tensor& cache, const std::optional<Tensor>& lengths);
Pages pages_of(const std::optional<Tensor>& table, const Tensor& cache);
CacheScale cache_scale_of(const std::optional<Tensor>& scale);

/// The call has passed `check_views`, and an engine serves its description.
Problem lower(const AttentionDescription& description, const AttentionTensors& tensors);
BackwardProblem lower(const AttentionDescription& description, const AttentionTensors& tensors,
                      const AttentionGradients& gradients);

}  // namespace instride::attention
