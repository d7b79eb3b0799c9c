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

/// All that can be checked before the buffers exist: any `data` may be null.
Status check_tensors(const AttentionDescription& description, const AttentionTensors& tensors);

/// The rest, for tensors that have passed `check_tensors`.
Status check_buffers(const AttentionTensors& tensors, Workspace workspace,
                     std::size_t needed_bytes);

}  // namespace instride::attention
