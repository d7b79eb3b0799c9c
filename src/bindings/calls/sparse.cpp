#include <instride/sparse.hpp>

#include "bindings/calls/call.hpp"
#include "sparse/problem.hpp"

namespace instride::calls {
namespace {

// The options of every operation begin with as many of these as it has. topk has only the first.
enum OptionSlot : std::uint8_t { kEngine, kScale, kDeterministic, kOptionCount };

// The inputs that describe an attention or an indexer, counted from the first.
struct AttentionInput {
  static constexpr int kQ = 0, kKv = 1, kSinks = 2, kIndices = 3, kLengths = 4, kCount = 5;
};
struct IndexerInput {
  static constexpr int kQ = 0, kK = 1, kWeights = 2, kStarts = 3, kEnds = 4, kCount = 5;
};

NewTensor new_tensor(DType dtype, Device device, std::initializer_list<std::int64_t> shape) {
  const Tensor tensor = Tensor::compact(nullptr, dtype, device, shape);
  const bool is_plain = dtype != DType::int32 && tensor.rank > 0;
  return is_plain ? NewTensor::compact(tensor) : NewTensor::typed(tensor);
}

SparseDescription describe(const Call& call, const Tensor& first) {
  return {.device = first.device, .dtype = first.dtype, .engine = call.options().engine(kEngine)};
}

SparseDescription describe(const Call& call, const Indexer& indexer) {
  SparseDescription description = describe(call, indexer.q);
  if (description.dtype == DType::uint8) {
    description.dtype = indexer.weights.dtype == DType::float16 ? DType::float16 : DType::bfloat16;
  }
  return description;
}

/// For an operation that has a gradient, or is one.
template <class Source>
SparseDescription describe_training(const Call& call, const Source& source) {
  SparseDescription description = describe(call, source);
  description.deterministic = call.options().flag(kDeterministic);
  return description;
}

SparseAttentionTensors read_attention(Call& call, int first) {
  using In = AttentionInput;
  SparseAttentionTensors t{call.input(first + In::kQ),
                           call.input(first + In::kKv),
                           call.input(first + In::kIndices),
                           {}};
  call.optional_input(first + In::kLengths, t.lengths);
  call.optional_input(first + In::kSinks, t.sinks);
  t.scale = call.options().optional_real(kScale);
  return t;
}

void sparse_attention(Call& call) {
  enum Slot : std::uint8_t { kOut, kLse, kInputs };
  constexpr int kReturnLse = kOptionCount;
  SparseAttentionTensors t = read_attention(call, kInputs);
  const std::int64_t rows = t.q.shape[0], heads = t.q.shape[1];
  call.output(kOut, t.out, new_tensor(t.q.dtype, t.q.device, {rows, heads, sparse::kValueSize}));
  if (call.options().flag(kReturnLse) || call.wants(kLse)) {
    call.output(kLse, t.lse.emplace(), new_tensor(DType::float32, t.q.device, {rows, heads}));
  }
  call.serve<SparseAttentionPlan>(describe_training(call, t.q), t);
}

void sparse_attention_backward(Call& call) {
  using In = AttentionInput;
  enum Slot : std::uint8_t { kDq, kDkv, kDsinks, kInputs };
  enum LastSlot : std::uint8_t { kOut = kInputs + In::kCount, kLse, kDout, kDlse };
  SparseAttentionTensors t = read_attention(call, kInputs);
  t.out = call.input(kOut);
  t.lse = call.input(kLse);
  SparseAttentionGradients g{call.input(kDout), {}, {}};
  call.optional_input(kDlse, g.dlse);
  call.output(kDq, g.dq, NewTensor::like(kInputs + In::kQ, t.q));
  call.output(kDkv, g.dkv, NewTensor::like(kInputs + In::kKv, t.kv));
  call.gradient(kDsinks, g.dsinks, kInputs + In::kSinks, t.sinks, true);
  call.serve<SparseAttentionBackwardPlan>(describe_training(call, t.q), t, g);
}

Indexer read_indexer(Call& call, int first) {
  using In = IndexerInput;
  Indexer indexer{call.input(first + In::kQ, Elements::numbers_or_e4m3),
                  call.input(first + In::kK, Elements::numbers_or_e4m3),
                  call.input(first + In::kWeights)};
  call.optional_input(first + In::kStarts, indexer.starts);
  call.optional_input(first + In::kEnds, indexer.ends);
  indexer.scale = call.options().real(kScale);
  return indexer;
}

Indexer read_scaled_indexer(Call& call, int first) {
  Indexer indexer = read_indexer(call, first);
  call.optional_input(first + IndexerInput::kCount, indexer.q_scales);
  call.optional_input(first + IndexerInput::kCount + 1, indexer.k_scales);
  return indexer;
}

// Both of the indexer's backward operations have these outputs.
enum GradientSlot : std::uint8_t { kDq, kDk, kDweights, kAfterGradients };

void make_gradients(Call& call, const Indexer& indexer, IndexerGradients& g) {
  using In = IndexerInput;
  call.output(kDq, g.dq, NewTensor::like(kAfterGradients + In::kQ, indexer.q));
  call.output(kDk, g.dk, NewTensor::like(kAfterGradients + In::kK, indexer.k));
  call.output(kDweights, g.dweights,
              NewTensor::like(kAfterGradients + In::kWeights, indexer.weights));
}

void indexer_scores(Call& call) {
  enum Slot : std::uint8_t { kOut, kInputs };
  IndexerScoresTensors t{read_scaled_indexer(call, kInputs), {}};
  const Tensor &q = t.indexer.q, &k = t.indexer.k;
  call.output(kOut, t.scores, new_tensor(DType::float32, q.device, {q.shape[0], k.shape[0]}));
  call.serve<IndexerScoresPlan>(describe_training(call, t.indexer), t);
}

void indexer_scores_backward(Call& call) {
  constexpr int kDscores = kAfterGradients + IndexerInput::kCount;
  IndexerBackwardTensors t{read_indexer(call, kAfterGradients), call.input(kDscores), {}};
  make_gradients(call, t.indexer, t.gradients);
  call.serve<IndexerBackwardPlan>(describe_training(call, t.indexer), t);
}

// Both selections have these outputs.
enum TopSlot : std::uint8_t { kValues, kIndices, kAfterTop };

/// `rows` has a row for each of the results'. The option in `count_slot` counts their columns.
void make_top(Call& call, const Tensor& rows, DType dtype, int count_slot, Top& top) {
  const std::int64_t columns = call.options().count(count_slot);
  const auto make = [&](int slot, Tensor& tensor, DType type) {
    call.output(slot, tensor, new_tensor(type, rows.device, {rows.shape[0], columns}));
    if (tensor.rank == 2 && tensor.shape[1] != columns) {
      fail(invalid_value(call.name_of(slot), " has ", tensor.shape[1], " columns, but ",
                         call.options().name_of(count_slot), " is ", columns));
    }
  };
  make(kValues, top.values, dtype);
  make(kIndices, top.indices, DType::int32);
}

void topk(Call& call) {
  enum Slot : std::uint8_t { kScores = kAfterTop, kLengths };
  constexpr int kCount = kEngine + 1;
  TopkTensors t{call.input(kScores), {}};
  call.optional_input(kLengths, t.lengths);
  make_top(call, t.scores, t.scores.dtype, kCount, t.top);
  call.serve<TopkPlan>(describe(call, t.scores), t);
}

void indexer_topk(Call& call) {
  constexpr int kCount = kScale + 1;
  IndexerTopkTensors t{read_scaled_indexer(call, kAfterTop), {}};
  make_top(call, t.indexer.q, DType::float32, kCount, t.top);
  call.serve<IndexerTopkPlan>(describe(call, t.indexer), t);
}

// The loss's inputs, after the indexer's.
struct LossInput {
  static constexpr int kQ = IndexerInput::kCount, kKv = kQ + 1, kLse = kQ + 2, kIndices = kQ + 3,
                       kLengths = kQ + 4, kCount = kQ + 5;
};

IndexerLossInputs read_loss(Call& call, int first) {
  using In = LossInput;
  constexpr int kAttentionScale = kOptionCount;
  IndexerLossInputs inputs{read_indexer(call, first), call.input(first + In::kQ),
                           call.input(first + In::kKv), call.input(first + In::kLse)};
  call.optional_input(first + In::kIndices, inputs.indices);
  call.optional_input(first + In::kLengths, inputs.lengths);
  inputs.attention_scale = call.options().optional_real(kAttentionScale);
  return inputs;
}

void indexer_loss(Call& call) {
  enum Slot : std::uint8_t { kOut, kInputs };
  IndexerLossTensors t{read_loss(call, kInputs), {}};
  call.output(kOut, t.loss, new_tensor(DType::float32, t.inputs.indexer.q.device, {}));
  call.serve<IndexerLossPlan>(describe_training(call, t.inputs.indexer), t);
}

void indexer_loss_backward(Call& call) {
  constexpr int kDloss = kAfterGradients + LossInput::kCount;
  IndexerLossBackwardTensors t{read_loss(call, kAfterGradients), call.input(kDloss), {}};
  make_gradients(call, t.inputs.indexer, t.gradients);
  call.serve<IndexerLossBackwardPlan>(describe_training(call, t.inputs.indexer), t);
}

}  // namespace

std::vector<Operation> sparse_operations() {
  using Kind = Option::Kind;
  constexpr Option kIndexerScale{"scale", Kind::real, {}, 1};
  const std::vector<Option> attention_options{
      kEngineOption, {"scale", Kind::optional_real}, kDeterministicOption};
  const std::vector<Option> options{kEngineOption, kIndexerScale, kDeterministicOption};
  const std::vector<Option> loss_options =
      joined(options, {{"attention_scale", Kind::optional_real}});
  const Names attention{"q", "kv", "sinks", "indices", "lengths"};
  const Names indexer{"q", "k", "weights", "starts", "ends"};
  const Names scaled = joined(indexer, {"q_scales", "k_scales"});
  const Names gradients{"dq", "dk", "dweights"}, top{"values", "indices"};
  const Names loss{"index_q", "index_k", "weights", "starts",  "ends",
                   "q",       "kv",      "lse",     "indices", "lengths"};
  return {{"sparse_attention",
           sparse_attention,
           {"out", "lse"},
           attention,
           joined(attention_options, {kReturnLseOption})},
          {"sparse_attention_backward",
           sparse_attention_backward,
           {"dq", "dkv", "dsinks"},
           joined(attention, {"out", "lse", "dout", "dlse"}),
           attention_options},
          {"indexer_scores", indexer_scores, {"out"}, scaled, options, {{"scores", "out"}}},
          {"indexer_scores_backward", indexer_scores_backward, gradients,
           joined(indexer, {"dscores"}), options},
          {"topk", topk, top, {"scores", "lengths"}, {kEngineOption, {"k", Kind::count}}},
          {"indexer_topk",
           indexer_topk,
           top,
           scaled,
           {kEngineOption, kIndexerScale, {"count", Kind::count}}},
          {"indexer_loss", indexer_loss, {"out"}, loss, loss_options, {{"loss", "out"}}},
          {"indexer_loss_backward", indexer_loss_backward, gradients, joined(loss, {"dloss"}),
           loss_options}};
}

}  // namespace instride::calls
