// What makes a call that appends or merges valid.
#pragma once

#include <instride/cache.hpp>

#include "core/arguments.hpp"

namespace instride::cache {

/// Absent where slots place the rows.
inline Argument lengths_of(const AppendTensors& t) {
  return {"seqlens_k", t.slot_mapping ? nullptr : &t.seqlens_k};
}

inline auto arguments_of(const AppendTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"k", t.k},
                                               {"v", t.v},
                                               lengths_of(t),
                                               {"slot_mapping", t.slot_mapping},
                                               {"page_table", t.page_table},
                                               {"cu_seqlens_q", t.cu_seqlens_q},
                                               {"seqlens_q", t.seqlens_q},
                                               {"k_scale", t.k_scale},
                                               {"v_scale", t.v_scale},
                                               {"k_cache", t.k_cache},
                                               {"v_cache", t.v_cache}}),
                      /*outputs=*/2};
}

inline auto arguments_of(const MergeTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"a.out", t.a.out},
                                               {"a.lse", t.a.lse},
                                               {"b.out", t.b.out},
                                               {"b.lse", t.b.lse},
                                               {"merged.out", t.merged.out},
                                               {"merged.lse", t.merged.lse}}),
                      /*outputs=*/2};
}

inline auto arguments_of(const MergeTensors& t, const MergeGradients& g) {
  return ArgumentList{joined(arguments_of(t).all, std::to_array<Argument>({{"dout", g.dout},
                                                                           {"dlse", g.dlse},
                                                                           {"da.out", g.da.out},
                                                                           {"da.lse", g.da.lse},
                                                                           {"db.out", g.db.out},
                                                                           {"db.lse", g.db.lse}})),
                      /*outputs=*/4};
}

/// The number of sequences, once k and `cu_seqlens_q` are known to have the right ranks.
inline std::int64_t batch_of(const AppendTensors& tensors) {
  return tensors.cu_seqlens_q ? tensors.cu_seqlens_q->shape[0] - 1 : tensors.k.shape[0];
}

/// The 16-bit type of the first `out` that has one, or else float32.
DType narrow_type_of(const MergeTensors& tensors);

/// Ranks, types, devices and shapes: all that lowering relies on.
Status check_views(const CacheDescription& description, const AppendTensors& tensors);
Status check_views(const CacheDescription& description, const MergeTensors& tensors);
Status check_views(const CacheDescription& description, const MergeTensors& tensors,
                   const MergeGradients& gradients);

}  // namespace instride::cache
