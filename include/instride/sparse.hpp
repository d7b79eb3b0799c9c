// DeepSeek sparse attention (MLA as MQA), its indexer, top-k, and the indexer's loss.
//
// Indices, lengths and ranges are int32 or int64, and are read on the device alone. A bad length or
// range makes its row's results NaN, and the gradients of the keys that the row could reach.
#pragma once

#include <instride/plan.hpp>

namespace instride {

struct SparseDescription {
  Device device;
  DType dtype = DType::bfloat16;  ///< Of the queries and keys, unless those are in E4M3.
  /// The keys' gradients have the same bits on every run. All other results always do.
  bool deterministic = false;
  std::optional<Engine> engine = {};  ///< Default: the fastest that serves each call.
};

/// Slot j of row t is valid if j < lengths[t] and 0 <= indices[t, j] < S. Duplicates count apart.
/// A length is bad if it is negative, or past both K and S.
struct SparseAttentionTensors {
  Tensor q;        ///< (T, H, D), where D is 512 or 576.
  Tensor kv;       ///< (S, D), shared by all heads. The values are its first 512 columns.
  Tensor indices;  ///< (T, K).
  Tensor out;      ///< (T, H, 512).
  /// (T, H) float32, without the sink. A row with no valid slot has -inf.
  std::optional<Tensor> lse = {};
  std::optional<Tensor> lengths = {};  ///< (T,).
  std::optional<Tensor> sinks = {};    ///< (H,) logits, float32 or q's type.
  std::optional<float> scale = {};     ///< Default: 1 / sqrt(D).
};

/// Each has the shape and type of the tensor that it belongs to. `out` and `lse` are now inputs,
/// and an `lse` of +inf also marks an empty row.
struct SparseAttentionGradients {
  Tensor dout;     ///< Input.
  Tensor dq, dkv;  ///< Outputs, overwritten, as is `dsinks`.
  std::optional<Tensor> dsinks = {};
  std::optional<Tensor> dlse = {};  ///< Input, if the loss used `lse`.
};

/// Key j scores scale * sum over h of weights[t, h] * max(q[t, h] . k[j], 0) in row t.
struct Indexer {
  Tensor q;        ///< (T, Hi, 128), of the description's type, or uint8 that holds E4M3.
  Tensor k;        ///< (S, 128), of q's type.
  Tensor weights;  ///< (T, Hi), float32 or the description's type.
  /// (T, Hi) and (S,) float32 scales of E4M3. A negative one is NaN. Default: 1.
  std::optional<Tensor> q_scales = {}, k_scales = {};
  /// (T,). Row t has the keys from starts[t] up to, but without, ends[t]. Default: all.
  /// A range is bad unless 0 <= start <= end <= S.
  std::optional<Tensor> starts = {}, ends = {};
  float scale = 1;
};

struct IndexerScoresTensors {
  Indexer indexer;
  Tensor scores;  ///< (T, S) float32: -inf outside a row's range.
};

/// Outputs, overwritten, for an indexer that is not in E4M3.
struct IndexerGradients {
  Tensor dq, dk, dweights;
};

struct IndexerBackwardTensors {
  Indexer indexer;
  Tensor dscores;  ///< (T, S) float32. Not read outside a row's range.
  IndexerGradients gradients;
};

/// The k largest of each row, exactly, in the order of their indices. Ties go to the lower index,
/// NaN ranks above +inf, and 0 equals -0. A short row ends in indices of -1 and values of -inf.
/// A bad row has values of NaN and indices of -1,999,999,999. In sparse attention and the loss, a
/// slot with that index is not skipped, but makes its row bad.
struct Top {
  Tensor values;   ///< (T, k), of the scores' type.
  Tensor indices;  ///< (T, k) int32.
};

struct TopkTensors {
  Tensor scores;  ///< (T, S), of the description's type, which may be float32 on any device.
  Top top;
  std::optional<Tensor> lengths = {};  ///< (T,): how many columns take part, 0 to S.
};

/// The top keys of each row's range. The workspace holds the scores of a bounded number of rows.
struct IndexerTopkTensors {
  Indexer indexer;
  Top top;
};

/// The mean over rows of KL(target || softmax of the indexer's scores), over a row's slots. The
/// target is constant: the sum over heads of exp(attention_scale * q . kv - lse), normalised.
struct IndexerLossInputs {
  Indexer indexer;    ///< Not in E4M3.
  Tensor q, kv, lse;  ///< As in sparse attention. A head whose lse is infinite adds nothing.
  /// The slots, as in sparse attention, and then the indexer has no ranges. Without them a row's
  /// slots are all the keys in its range.
  std::optional<Tensor> indices = {}, lengths = {};
  std::optional<float> attention_scale = {};  ///< Default: 1 / sqrt(D).
};

struct IndexerLossTensors {
  IndexerLossInputs inputs;
  Tensor loss;  ///< float32, of shape (), (1,) or (1, 1).
};

struct IndexerLossBackwardTensors {
  IndexerLossInputs inputs;
  Tensor dloss;  ///< As `loss`. It is read on the device alone.
  IndexerGradients gradients;
};

using SparseAttentionPlan = Plan<SparseDescription, SparseAttentionTensors>;
using SparseAttentionBackwardPlan =
    Plan<SparseDescription, SparseAttentionTensors, SparseAttentionGradients>;
using IndexerScoresPlan = Plan<SparseDescription, IndexerScoresTensors>;
using IndexerBackwardPlan = Plan<SparseDescription, IndexerBackwardTensors>;
using TopkPlan = Plan<SparseDescription, TopkTensors>;
using IndexerTopkPlan = Plan<SparseDescription, IndexerTopkTensors>;
using IndexerLossPlan = Plan<SparseDescription, IndexerLossTensors>;
using IndexerLossBackwardPlan = Plan<SparseDescription, IndexerLossBackwardTensors>;

}  // namespace instride
