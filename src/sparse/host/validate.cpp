#include "sparse/host/validate.hpp"

#include "core/checks.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {
namespace {

Status check_row_integers(Argument argument, std::int64_t rows) {
  return check_tensor(argument, {DType::int32, DType::int64}, {rows}, "(rows,)");
}

Status check_queries(Argument q) {
  INSTRIDE_TRY(check_rank(q, 3, "(rows, heads, head size)"));
  const std::int64_t rows = q.tensor->shape[0], heads = q.tensor->shape[1];
  INSTRIDE_TRY(check_count(q.name, rows, "rows", kMaxSize));
  INSTRIDE_TRY(check_count(q.name, heads, "heads", kMaxHeads));
  return check_count(q.name, rows * heads, "heads in all its rows", kMaxWorkItems);
}

Status check_keys(Argument keys, const Tensor& q) {
  INSTRIDE_TRY(check_rank(keys, 2, "(keys, head size)"));
  const std::int64_t count = keys.tensor->shape[0];
  INSTRIDE_TRY(check_tensor(keys, {q.dtype}, {count, q.shape[2]}, "(keys, head size)"));
  return check_count(keys.name, count, "keys", kMaxSize);
}

/// A matrix with any number of columns.
Status check_rows(Argument argument, std::initializer_list<DType> dtypes, std::int64_t rows,
                  const char* axes) {
  INSTRIDE_TRY(check_rank(argument, 2, axes));
  const std::int64_t columns = argument.tensor->shape[1];
  INSTRIDE_TRY(check_tensor(argument, dtypes, {rows, columns}, axes));
  INSTRIDE_TRY(check_count(argument.name, rows, "rows", kMaxSize));
  INSTRIDE_TRY(check_count(argument.name, columns, "columns", kMaxSize));
  return check_count(argument.name, rows * ceil_div(columns, kRun), "runs of 64 columns",
                     kMaxWorkItems);
}

Status check_attention(DType dtype, const Tensor& q, const Tensor& kv, Argument lse) {
  INSTRIDE_TRY(check_dtype({"q", q}, {dtype}));
  INSTRIDE_TRY(check_queries({"q", q}));
  if (q.shape[2] != kValueSize && q.shape[2] != kMaxHeadSize) {
    return invalid_value("q has head size ", q.shape[2], "; it must be ", kValueSize, " or ",
                         kMaxHeadSize);
  }
  INSTRIDE_TRY(check_keys({"kv", kv}, q));
  return check_tensor(lse, {DType::float32}, {q.shape[0], q.shape[1]}, "(rows, heads)");
}

Status check_slots(const Tensor& indices, const std::optional<Tensor>& lengths, std::int64_t rows) {
  INSTRIDE_TRY(
      check_rows({"indices", indices}, {DType::int32, DType::int64}, rows, "(rows, slots)"));
  return check_row_integers({"lengths", lengths}, rows);
}

Status check_indexer(DType dtype, const instride::Indexer& t, IndexerNames names = {}) {
  const Argument q{names.q, t.q};
  INSTRIDE_TRY(check_dtype(q, {dtype, DType::uint8}));
  INSTRIDE_TRY(check_queries(q));
  if (t.q.shape[2] != kIndexSize) {
    return invalid_value(q.name, " has head size ", t.q.shape[2], "; it must be ", kIndexSize);
  }
  INSTRIDE_TRY(check_keys({names.k, t.k}, t.q));
  const std::int64_t rows = t.q.shape[0], heads = t.q.shape[1];
  INSTRIDE_TRY(check_tensor({"weights", t.weights}, {DType::float32, dtype}, {rows, heads},
                            "(rows, heads)"));
  if (t.q.dtype != DType::uint8 && (t.q_scales || t.k_scales)) {
    return invalid_value(t.q_scales ? "q_scales" : "k_scales", " is given, but ", q.name,
                         " has dtype ", dtype, "; only E4M3 tensors have scales");
  }
  INSTRIDE_TRY(
      check_tensor({"q_scales", t.q_scales}, {DType::float32}, {rows, heads}, "(rows, heads)"));
  INSTRIDE_TRY(check_tensor({"k_scales", t.k_scales}, {DType::float32}, {t.k.shape[0]}, "(keys,)"));
  INSTRIDE_TRY(check_row_integers({"starts", t.starts}, rows));
  INSTRIDE_TRY(check_row_integers({"ends", t.ends}, rows));
  return check_finite("scale", t.scale);
}

Status check_trainable(DType dtype, const instride::Indexer& t, IndexerNames names = {}) {
  INSTRIDE_TRY(check_indexer(dtype, t, names));
  if (t.q.dtype != DType::uint8) return {};
  return unsupported(names.q, " is in E4M3; the indexer's loss and gradients need bfloat16, ",
                     "float16 or float32");
}

Status check_scores(Argument scores, const instride::Indexer& t) {
  INSTRIDE_TRY(check_shape(scores, {t.q.shape[0], t.k.shape[0]}, "(rows, keys)"));
  return check_rows(scores, {DType::float32}, t.q.shape[0], "(rows, keys)");
}

Status check_gradients(const instride::IndexerGradients& g, const instride::Indexer& t) {
  INSTRIDE_TRY(check_gradient({"dq", g.dq}, {"q", t.q}, "(rows, heads, head size)"));
  INSTRIDE_TRY(check_gradient({"dk", g.dk}, {"k", t.k}, "(keys, head size)"));
  return check_gradient({"dweights", g.dweights}, {"weights", t.weights}, "(rows, heads)");
}

Status check_top(const Top& top, DType dtype, std::int64_t rows) {
  INSTRIDE_TRY(check_rows({"values", top.values}, {dtype}, rows, "(rows, k)"));
  return check_tensor({"indices", top.indices}, {DType::int32}, {rows, top.values.shape[1]},
                      "(rows, k)");
}

Status check_scalar(Argument argument) {
  INSTRIDE_TRY(check_dtype(argument, {DType::float32}));
  const Tensor& tensor = *argument.tensor;
  if (tensor.rank <= 2 && size_at(tensor, -1) == 1 && size_at(tensor, -2) == 1) return {};
  return invalid_value(argument.name, " has shape ", shape_of(tensor),
                       "; it must have one element, in shape (), (1,) or (1, 1)");
}

Status check_loss(DType dtype, const IndexerLossInputs& t) {
  const instride::Indexer& indexer = t.indexer;
  INSTRIDE_TRY(check_trainable(dtype, indexer, kNamesInLoss));
  INSTRIDE_TRY(check_attention(dtype, t.q, t.kv, {"lse", t.lse}));
  const std::int64_t rows = indexer.q.shape[0], keys = indexer.k.shape[0];
  if (t.q.shape[0] != rows) {
    return invalid_value("q has ", t.q.shape[0], " rows; it must have index_q's ", rows);
  }
  if (t.kv.shape[0] != keys) {
    return invalid_value("kv has ", t.kv.shape[0], " keys; it must have index_k's ", keys);
  }
  INSTRIDE_TRY(check_finite("attention_scale", t.attention_scale));
  if (!t.indices) return t.lengths ? invalid_value("lengths is given without indices") : Status();
  if (indexer.starts || indexer.ends) {
    return invalid_value(indexer.starts ? "starts" : "ends",
                         " is given with indices; a row has either slots or a range");
  }
  return check_slots(*t.indices, t.lengths, rows);
}

}  // namespace

Status check(DType dtype, const SparseAttentionTensors& tensors) {
  const SparseAttentionTensors& t = tensors;
  INSTRIDE_TRY(check_attention(dtype, t.q, t.kv, {"lse", t.lse}));
  const std::int64_t rows = t.q.shape[0], heads = t.q.shape[1];
  INSTRIDE_TRY(check_slots(t.indices, t.lengths, rows));
  INSTRIDE_TRY(check_tensor({"sinks", t.sinks}, {DType::float32, dtype}, {heads}, "(heads,)"));
  INSTRIDE_TRY(check_finite("scale", t.scale));
  return check_tensor({"out", t.out}, {dtype}, {rows, heads, kValueSize},
                      "(rows, heads, value size)");
}

Status check(DType dtype, const SparseAttentionTensors& tensors,
             const SparseAttentionGradients& gradients) {
  INSTRIDE_TRY(check(dtype, tensors));
  if (!tensors.lse) return invalid_value("lse is absent; backward needs the forward call's");
  INSTRIDE_TRY(check_gradient({"dout", gradients.dout}, {"out", tensors.out}, "out's"));
  INSTRIDE_TRY(check_gradient({"dlse", gradients.dlse}, {"lse", tensors.lse}, "lse's"));
  INSTRIDE_TRY(check_gradient({"dq", gradients.dq}, {"q", tensors.q}, "q's"));
  INSTRIDE_TRY(check_gradient({"dkv", gradients.dkv}, {"kv", tensors.kv}, "kv's"));
  return check_gradient({"dsinks", gradients.dsinks}, {"sinks", tensors.sinks}, "sinks'");
}

Status check(DType dtype, const IndexerScoresTensors& tensors) {
  INSTRIDE_TRY(check_indexer(dtype, tensors.indexer));
  return check_scores({"scores", tensors.scores}, tensors.indexer);
}

Status check(DType dtype, const IndexerBackwardTensors& tensors) {
  INSTRIDE_TRY(check_trainable(dtype, tensors.indexer));
  INSTRIDE_TRY(check_scores({"dscores", tensors.dscores}, tensors.indexer));
  return check_gradients(tensors.gradients, tensors.indexer);
}

Status check(DType dtype, const TopkTensors& tensors) {
  const std::int64_t rows = size_at(tensors.scores, -2);
  INSTRIDE_TRY(check_rows({"scores", tensors.scores}, {dtype}, rows, "(rows, keys)"));
  INSTRIDE_TRY(check_row_integers({"lengths", tensors.lengths}, rows));
  return check_top(tensors.top, dtype, rows);
}

Status check(DType dtype, const IndexerTopkTensors& tensors) {
  INSTRIDE_TRY(check_indexer(dtype, tensors.indexer));
  return check_top(tensors.top, DType::float32, tensors.indexer.q.shape[0]);
}

Status check(DType dtype, const IndexerLossTensors& tensors) {
  INSTRIDE_TRY(check_loss(dtype, tensors.inputs));
  return check_scalar({"loss", tensors.loss});
}

Status check(DType dtype, const IndexerLossBackwardTensors& tensors) {
  INSTRIDE_TRY(check_loss(dtype, tensors.inputs));
  INSTRIDE_TRY(check_scalar({"dloss", tensors.dloss}));
  return check_gradients(tensors.gradients, tensors.inputs.indexer);
}

}  // namespace instride::sparse
