// What serving needs around attention: writing to a KV cache, and merging partial results.
#pragma once

#include <instride/plan.hpp>

namespace instride {

struct CacheDescription {
  Device device;
  DType dtype = DType::bfloat16;      ///< Of the new keys and values, or of the merged result.
  std::optional<Engine> engine = {};  ///< Default: the fastest that serves each call.
};

/// Writes each sequence's new rows as its last ones, so that an attention call with the same table,
/// offsets and lengths reads them. Nothing else in the caches changes. A row is dropped if its
/// position lies outside the sequence's room, or its table entry names no page. No two new rows
/// may go to one place.
struct AppendTensors {
  Tensor k, v;  ///< (B, Sq, Hk, D), or (T, Hk, D) with `cu_seqlens_q`.
  /// (pages, page size, Hk, D), or (B, Sk, Hk, D) with no table. Both of k's type, or both uint8 to
  /// hold E4M3: the value over its scale, rounded to nearest even and saturated.
  Tensor k_cache, v_cache;
  Tensor seqlens_k;  ///< (B,) lengths, with the new rows.
  /// These five are as in `AttentionTensors`.
  std::optional<Tensor> page_table = {}, cu_seqlens_q = {}, seqlens_q = {};
  std::optional<Tensor> k_scale = {}, v_scale = {};
  /// (T,), for k and v of (T, Hk, D): each row's page * page size + row in it. A row whose slot is
  /// outside the cache, as -1 is, is dropped. There is then no table, and no offsets or lengths:
  /// `seqlens_k` is not read.
  std::optional<Tensor> slot_mapping = {};
};

/// Attention over some of the keys: (B, Sq, H, D) with (B, H, Sq), or (T, H, D) with (H, T).
struct AttentionPart {
  Tensor out;  ///< Of the call's one 16-bit type, or float32.
  Tensor lse;  ///< float32. Where it is -inf, `out` is not read.
};

/// Attention over the keys of both parts. At most one of them should have had the sinks.
struct MergeTensors {
  AttentionPart a, b, merged;
};

/// Each has the shape and type of the tensor that it belongs to. `merged` is checked, but its
/// values are neither read nor written.
struct MergeGradients {
  Tensor dout;                      ///< Input.
  std::optional<Tensor> dlse = {};  ///< Input.
  AttentionPart da, db;             ///< Outputs, overwritten.
};

using AppendPlan = Plan<CacheDescription, AppendTensors>;
using MergePlan = Plan<CacheDescription, MergeTensors>;
using MergeBackwardPlan = Plan<CacheDescription, MergeTensors, MergeGradients>;

}  // namespace instride
