// What makes an attention call valid, whichever engine is to serve it.
#pragma once

#include <instride/attention.hpp>

namespace instride::attention {

inline constexpr std::int64_t kMaxHeads = 1 << 20;

inline std::int64_t value_size_of(const AttentionDescription& description) {
  return description.value_head_size.value_or(description.head_size);
}

/// The number of sequences, once q and `cu_seqlens_q` are known to have the right ranks.
inline std::int64_t batch_of(const AttentionTensors& tensors) {
  return tensors.cu_seqlens_q ? tensors.cu_seqlens_q->shape[0] - 1 : tensors.q.shape[0];
}

Status check_description(const AttentionDescription& description);

// Each of the next three has a forward and a backward form.

/// Ranks, types, devices and shapes: all that lowering relies on.
Status check_views(const AttentionDescription& description, const AttentionTensors& tensors);
Status check_views(const AttentionDescription& description, const AttentionTensors& tensors,
                   const AttentionGradients& gradients);

/// For tensors that have passed `check_views`. Any `data` may still be null.
Status check_overlap(const AttentionTensors& tensors);
Status check_overlap(const AttentionTensors& tensors, const AttentionGradients& gradients);

/// The rest, once the buffers exist.
Status check_buffers(Workspace workspace, std::size_t needed_bytes,
                     const AttentionTensors& tensors);
Status check_buffers(Workspace workspace, std::size_t needed_bytes, const AttentionTensors& tensors,
                     const AttentionGradients& gradients);

}  // namespace instride::attention
