// What makes an attention call valid, whichever engine is to serve it.
#pragma once

#include <instride/attention.hpp>

#include "attention/common/mask.hpp"
#include "core/arguments.hpp"

namespace instride::attention {

inline constexpr std::int64_t kMaxHeads = 1 << 20;

inline std::int64_t value_size_of(const AttentionDescription& description) {
  return description.value_head_size.value_or(description.head_size);
}

/// The number of sequences, once q and `cu_seqlens_q` are known to have the right ranks.
inline std::int64_t batch_of(const AttentionTensors& tensors) {
  return tensors.cu_seqlens_q ? tensors.cu_seqlens_q->shape[0] - 1 : tensors.q.shape[0];
}

/// The keys that one row of `table` can name, once `check_pages` has passed.
inline std::int64_t room_of(const Tensor& table, const Tensor& cache) {
  const std::int64_t entries = std::min<std::int64_t>(table.shape[1], kMaxRows);
  return std::min<std::int64_t>(entries * cache.shape[1], kMaxRows);
}

/// Every tensor of a forward call, then `more`.
template <class... More>
auto forward_tensors_and(const AttentionTensors& t, More... more) {
  return std::to_array<Argument>({{"q", t.q},
                                  {"k", t.k},
                                  {"v", t.v},
                                  {"cu_seqlens_q", t.cu_seqlens_q},
                                  {"cu_seqlens_k", t.cu_seqlens_k},
                                  {"seqlens_q", t.seqlens_q},
                                  {"seqlens_k", t.seqlens_k},
                                  {"sinks", t.sinks},
                                  {"alibi_slopes", t.alibi_slopes},
                                  {"bias", t.bias},
                                  {"seed_offset", t.seed_offset},
                                  {"page_table", t.page_table},
                                  {"k_scale", t.k_scale},
                                  {"v_scale", t.v_scale},
                                  {"out", t.out},
                                  {"lse", t.lse},
                                  more...});
}

inline auto arguments_of(const AttentionTensors& t) {
  return ArgumentList{forward_tensors_and(t), /*outputs=*/2};
}

inline auto arguments_of(const AttentionTensors& t, const AttentionGradients& g) {
  return ArgumentList{
      forward_tensors_and(t, Argument{"dout", g.dout}, Argument{"dlse", g.dlse},
                          Argument{"dq", g.dq}, Argument{"dk", g.dk}, Argument{"dv", g.dv},
                          Argument{"dsinks", g.dsinks}, Argument{"dbias", g.dbias}),
      /*outputs=*/5};
}

// These four are also the rules of the calls that write a KV cache. The views are well formed.

/// The rank of `cu_seqlens_q`, and that each of `rows` is varlen with it and dense without.
Status check_batch_form(std::initializer_list<Argument> rows,
                        const std::optional<Tensor>& cu_seqlens_q);

/// That `k` and `v` both have type `dtype`, or are both E4M3.
Status check_cache_dtypes(Argument k, Argument v, DType dtype);

/// That `scale`, if given, belongs to an E4M3 cache and is float32, with one element or one a head.
Status check_cache_scale(Argument scale, Argument cache, std::int64_t kv_heads);

/// The type and shape of `table`, and the rank, pages and page size of `cache`.
Status check_pages(const Tensor& table, Argument cache, std::int64_t batch);

Status check_description(const AttentionDescription& description);

/// Ranks, types, devices and shapes: all that lowering relies on.
Status check_views(const AttentionDescription& description, const AttentionTensors& tensors);
Status check_views(const AttentionDescription& description, const AttentionTensors& tensors,
                   const AttentionGradients& gradients);

}  // namespace instride::attention
