// Scaled dot-product attention over dense and varlen (packed) batches.
#pragma once

#include <instride/core.hpp>

namespace instride {

/// Which corner of the score matrix the diagonal of a causal mask or window passes through.
enum class Align : std::uint8_t { bottom_right, top_left };

/// All that a plan depends on. It holds no batch size and no length.
struct AttentionDescription {
  Device device;
  DType dtype = DType::bfloat16;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  std::optional<std::int64_t> value_head_size = {};  ///< Default: `head_size`.

  std::optional<float> scale = {};                ///< Default: 1 / sqrt(`head_size`).
  bool causal = false;                            ///< Sets `window_right` to 0.
  std::optional<std::int64_t> window_left = {};   ///< Keys kept before the diagonal. Default: all.
  std::optional<std::int64_t> window_right = {};  ///< Keys kept after the diagonal. Default: all.
  Align align = Align::bottom_right;
  std::optional<float> softcap = {};
  float dropout = 0;  ///< The probability, below 1, that an entry of P is dropped.
  /// Backward gives the same bits on every run, as forward always does. Forward is batch-invariant:
  /// a sequence's bits do not depend on the batch's other sequences.
  bool deterministic = false;
  std::optional<Engine> engine = {};  ///< Default: the fastest that serves each call.
};

/// The tensors of one call. A dense batch is (B, S, H, D); with `cu_seqlens_q` the batch is varlen,
/// (T, H, D). Offsets and lengths are int32 or int64 and are read on the device alone. A bad one
/// makes the results of its sequences NaN.
struct AttentionTensors {
  Tensor q, k, v;
  Tensor out;                               ///< Of q's type or, in forward, float32.
  std::optional<Tensor> lse = {};           ///< float32 output, (B, H, Sq) or (H, T).
  std::optional<Tensor> cu_seqlens_q = {};  ///< (B + 1,) first rows of the sequences, then the end.
  std::optional<Tensor> cu_seqlens_k = {};  ///< Default: `cu_seqlens_q`.
  std::optional<Tensor> seqlens_q = {};     ///< (B,) used lengths. Default: every row.
  std::optional<Tensor> seqlens_k = {};
  std::optional<Tensor> sinks = {};         ///< (H,) logits, float32 or q's type.
  std::optional<Tensor> alibi_slopes = {};  ///< (H,) or (B, H), float32 or q's type.
  /// Broadcasts to (B, H, Sq, Sk): float32 or q's type to add, or boolean to keep. In a varlen
  /// batch the last two axes count from each sequence's start, and a position past an axis's end
  /// reads its last entry.
  std::optional<Tensor> bias = {};
  /// Dropout's seed is `seed` plus, if given, `seed_offset`: one int64 on the device, which a
  /// replayed graph reads again.
  std::uint64_t seed = 0;
  std::optional<Tensor> seed_offset = {};
  /// (B, pages a sequence), int32 or int64. k and v are then (pages, page size, Hk, D), whether q
  /// is dense or varlen, and there is no `cu_seqlens_k`. A key whose entry names no page reads as
  /// NaN.
  std::optional<Tensor> page_table = {};
  /// k and v may both be uint8 that holds E4M3, with these float32 scales: one, or (Hk,).
  /// Default: 1. Neither pages nor E4M3 have a backward.
  std::optional<Tensor> k_scale = {}, v_scale = {};
};

/// The gradients of one backward call. Each has the shape and type of the tensor that it belongs
/// to, but `dq`, `dk` and `dv` may be float32 together.
struct AttentionGradients {
  Tensor dout;                      ///< Input.
  Tensor dq, dk, dv;                ///< Outputs, overwritten, as are `dsinks` and `dbias`.
  std::optional<Tensor> dlse = {};  ///< Input.
  std::optional<Tensor> dsinks = {};
  std::optional<Tensor> dbias = {};  ///< Summed over the axes on which it has size 1.
};

/// Immutable, cheap to make and to copy, and safe to share between threads and streams.
class AttentionPlan {
 public:
  static Result<AttentionPlan> create(const AttentionDescription& description);

  /// Enough workspace for `run` on tensors of these shapes, whichever engine serves them.
  std::size_t workspace_bytes(const AttentionTensors& tensors) const;

  /// What `run` would do, without doing it. No memory is read, and a null `data` stands for an
  /// aligned buffer of its own, so this answers before any buffer exists.
  Result<Choice> explain(const AttentionTensors& tensors) const;

  /// Queues the work on `stream` (the `cpu` engine finishes it first). A call that is refused
  /// leaves the outputs untouched. `choice`, if given, receives what `explain` would return, bar
  /// its estimates.
  Status run(const AttentionTensors& tensors, Workspace workspace, Stream stream = nullptr,
             Choice* choice = nullptr) const;

 private:
  explicit AttentionPlan(const AttentionDescription& description) : description_(description) {}

  AttentionDescription description_;
};

/// As `AttentionPlan`, from the same description. `tensors` are those of the forward call, whose
/// `out` and `lse` are now inputs.
class AttentionBackwardPlan {
 public:
  static Result<AttentionBackwardPlan> create(const AttentionDescription& description);

  /// Grows with the tokens. 0 for tensors whose types or shapes `run` would refuse.
  std::size_t workspace_bytes(const AttentionTensors& tensors,
                              const AttentionGradients& gradients) const;

  Result<Choice> explain(const AttentionTensors& tensors,
                         const AttentionGradients& gradients) const;

  Status run(const AttentionTensors& tensors, const AttentionGradients& gradients,
             Workspace workspace, Stream stream = nullptr, Choice* choice = nullptr) const;

 private:
  explicit AttentionBackwardPlan(const AttentionDescription& description)
      : description_(description) {}

  AttentionDescription description_;
};

}  // namespace instride
