#include <instride/sparse.hpp>

#include <algorithm>

#include "families.hpp"
#include "operation.hpp"
#include "options.hpp"
#include "sparse/problem.hpp"

namespace instride::python {
namespace {

// The options of every operation begin with as many of these as it has. topk has only the first.
enum Option : std::uint8_t { kEngine, kScale, kDeterministic, kOptionCount };

// The inputs that describe an attention or an indexer, counted from the first.
struct AttentionInput {
  static constexpr int kQ = 0, kKv = 1, kSinks = 2, kIndices = 3, kLengths = 4, kCount = 5;
};
struct IndexerInput {
  static constexpr int kQ = 0, kK = 1, kWeights = 2, kStarts = 3, kEnds = 4, kCount = 5;
};

NewTensor new_tensor(DType dtype, Device device, std::initializer_list<std::int64_t> shape) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.device = device;
  tensor.rank = static_cast<int>(shape.size());
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  const bool is_plain = dtype != DType::int32 && tensor.rank > 0;
  return is_plain ? NewTensor::compact(tensor) : NewTensor::typed(tensor);
}

SparseDescription describe(const Invocation& call, const Tensor& first) {
  return {.device = first.device, .dtype = first.dtype, .engine = to_engine(call.option(kEngine))};
}

SparseDescription describe(const Invocation& call, const Indexer& indexer) {
  SparseDescription description = describe(call, indexer.q);
  if (description.dtype == DType::uint8) {
    description.dtype = indexer.weights.dtype == DType::float16 ? DType::float16 : DType::bfloat16;
  }
  return description;
}

/// For an operation that has a gradient, or is one.
template <class Source>
SparseDescription describe_training(const Invocation& call, const Source& source) {
  SparseDescription description = describe(call, source);
  description.deterministic = to_flag(call.option(kDeterministic), "deterministic");
  return description;
}

SparseAttentionTensors read_attention(Invocation& call, int first) {
  using In = AttentionInput;
  SparseAttentionTensors t{call.input(first + In::kQ),
                           call.input(first + In::kKv),
                           call.input(first + In::kIndices),
                           {}};
  call.optional_input(first + In::kLengths, t.lengths);
  call.optional_input(first + In::kSinks, t.sinks);
  t.scale = to_optional_float(call.option(kScale), "scale");
  return t;
}

nb::object sparse_attention(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kLse, kInputs };
  constexpr int kReturnLse = kOptionCount;
  SparseAttentionTensors t = read_attention(call, kInputs);
  const std::int64_t rows = t.q.shape[0], heads = t.q.shape[1];
  call.output(kOut, t.out, new_tensor(t.q.dtype, t.q.device, {rows, heads, sparse::kValueSize}));
  if (to_flag(call.option(kReturnLse), "return_lse") || call.wants(kLse)) {
    call.output(kLse, t.lse.emplace(), new_tensor(DType::float32, t.q.device, {rows, heads}));
  }
  return call.serve<SparseAttentionPlan>(describe_training(call, t.q), t);
}

nb::object sparse_attention_backward(Invocation& call) {
  using In = AttentionInput;
  enum Slot : std::uint8_t { kDq, kDkv, kDsinks, kInputs };
  enum LastSlot : std::uint8_t { kOut = kInputs + In::kCount, kLse, kDout };
  SparseAttentionTensors t = read_attention(call, kInputs);
  t.out = call.input(kOut);
  t.lse = call.input(kLse);
  SparseAttentionGradients g{call.input(kDout), {}, {}};
  call.output(kDq, g.dq, NewTensor::like(kInputs + In::kQ, t.q));
  call.output(kDkv, g.dkv, NewTensor::like(kInputs + In::kKv, t.kv));
  call.gradient(kDsinks, g.dsinks, kInputs + In::kSinks, t.sinks, true);
  return call.serve<SparseAttentionBackwardPlan>(describe_training(call, t.q), t, g);
}

Indexer read_indexer(Invocation& call, int first) {
  using In = IndexerInput;
  Indexer indexer{call.input(first + In::kQ, Elements::numbers_or_e4m3),
                  call.input(first + In::kK, Elements::numbers_or_e4m3),
                  call.input(first + In::kWeights)};
  call.optional_input(first + In::kStarts, indexer.starts);
  call.optional_input(first + In::kEnds, indexer.ends);
  indexer.scale = static_cast<float>(to_real(call.option(kScale), "scale"));
  return indexer;
}

Indexer read_scaled_indexer(Invocation& call, int first) {
  Indexer indexer = read_indexer(call, first);
  call.optional_input(first + IndexerInput::kCount, indexer.q_scales);
  call.optional_input(first + IndexerInput::kCount + 1, indexer.k_scales);
  return indexer;
}

// Both of the indexer's backward operations have these outputs.
enum GradientSlot : std::uint8_t { kDq, kDk, kDweights, kAfterGradients };

void make_gradients(Invocation& call, const Indexer& indexer, IndexerGradients& g) {
  using In = IndexerInput;
  call.output(kDq, g.dq, NewTensor::like(kAfterGradients + In::kQ, indexer.q));
  call.output(kDk, g.dk, NewTensor::like(kAfterGradients + In::kK, indexer.k));
  call.output(kDweights, g.dweights,
              NewTensor::like(kAfterGradients + In::kWeights, indexer.weights));
}

nb::object indexer_scores(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kInputs };
  IndexerScoresTensors t{read_scaled_indexer(call, kInputs), {}};
  const Tensor &q = t.indexer.q, &k = t.indexer.k;
  call.output(kOut, t.scores, new_tensor(DType::float32, q.device, {q.shape[0], k.shape[0]}));
  return call.serve<IndexerScoresPlan>(describe_training(call, t.indexer), t);
}

nb::object indexer_scores_backward(Invocation& call) {
  constexpr int kDscores = kAfterGradients + IndexerInput::kCount;
  IndexerBackwardTensors t{read_indexer(call, kAfterGradients), call.input(kDscores), {}};
  make_gradients(call, t.indexer, t.gradients);
  return call.serve<IndexerBackwardPlan>(describe_training(call, t.indexer), t);
}

// Both selections have these outputs.
enum TopSlot : std::uint8_t { kValues, kIndices, kAfterTop };

/// `rows` has a row for each of the results'. `count` is the option called `name`.
void make_top(Invocation& call, const Tensor& rows, DType dtype, nb::handle count, const char* name,
              Top& top) {
  const std::int64_t columns = to_count(count, name);
  const auto make = [&](int slot, Tensor& tensor, DType type) {
    call.output(slot, tensor, new_tensor(type, rows.device, {rows.shape[0], columns}));
    if (tensor.rank == 2 && tensor.shape[1] != columns) {
      raise_status({Status::Code::invalid_value,
                    std::string(call.name_of(slot)) + " has " + std::to_string(tensor.shape[1]) +
                        " columns, but " + name + " is " + std::to_string(columns)});
    }
  };
  make(kValues, top.values, dtype);
  make(kIndices, top.indices, DType::int32);
}

nb::object topk(Invocation& call) {
  enum Slot : std::uint8_t { kScores = kAfterTop, kLengths };
  constexpr int kCount = kEngine + 1;
  TopkTensors t{call.input(kScores), {}};
  call.optional_input(kLengths, t.lengths);
  make_top(call, t.scores, t.scores.dtype, call.option(kCount), "k", t.top);
  return call.serve<TopkPlan>(describe(call, t.scores), t);
}

nb::object indexer_topk(Invocation& call) {
  constexpr int kCount = kScale + 1;
  IndexerTopkTensors t{read_scaled_indexer(call, kAfterTop), {}};
  make_top(call, t.indexer.q, DType::float32, call.option(kCount), "count", t.top);
  return call.serve<IndexerTopkPlan>(describe(call, t.indexer), t);
}

// The loss's inputs, after the indexer's.
struct LossInput {
  static constexpr int kQ = IndexerInput::kCount, kKv = kQ + 1, kLse = kQ + 2, kIndices = kQ + 3,
                       kLengths = kQ + 4, kCount = kQ + 5;
};

IndexerLossInputs read_loss(Invocation& call, int first) {
  using In = LossInput;
  constexpr int kAttentionScale = kOptionCount;
  IndexerLossInputs inputs{read_indexer(call, first), call.input(first + In::kQ),
                           call.input(first + In::kKv), call.input(first + In::kLse)};
  call.optional_input(first + In::kIndices, inputs.indices);
  call.optional_input(first + In::kLengths, inputs.lengths);
  inputs.attention_scale = to_optional_float(call.option(kAttentionScale), "attention_scale");
  return inputs;
}

nb::object indexer_loss(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kInputs };
  IndexerLossTensors t{read_loss(call, kInputs), {}};
  call.output(kOut, t.loss, new_tensor(DType::float32, t.inputs.indexer.q.device, {}));
  return call.serve<IndexerLossPlan>(describe_training(call, t.inputs.indexer), t);
}

nb::object indexer_loss_backward(Invocation& call) {
  constexpr int kDloss = kAfterGradients + LossInput::kCount;
  IndexerLossBackwardTensors t{read_loss(call, kAfterGradients), call.input(kDloss), {}};
  make_gradients(call, t.inputs.indexer, t.gradients);
  return call.serve<IndexerLossBackwardPlan>(describe_training(call, t.inputs.indexer), t);
}

}  // namespace

void bind_sparse(nb::module_& module) {
  const Names options{"engine", "scale", "deterministic"};
  const Names attention{"q", "kv", "sinks", "indices", "lengths"};
  bind_operation(module, {"sparse_attention",
                          sparse_attention,
                          {"out", "lse"},
                          attention,
                          joined(options, {"return_lse"})});
  bind_operation(module, {"sparse_attention_backward",
                          sparse_attention_backward,
                          {"dq", "dkv", "dsinks"},
                          joined(attention, {"out", "lse", "dout"}),
                          options});

  const Names indexer{"q", "k", "weights", "starts", "ends"};
  const Names scaled = joined(indexer, {"q_scales", "k_scales"});
  const Names gradients{"dq", "dk", "dweights"}, top{"values", "indices"};
  bind_operation(module,
                 {"indexer_scores", indexer_scores, {"out"}, scaled, options, {{"scores", "out"}}});
  bind_operation(module, {"indexer_scores_backward", indexer_scores_backward, gradients,
                          joined(indexer, {"dscores"}), options});
  bind_operation(module, {"topk", topk, top, {"scores", "lengths"}, {"engine", "k"}});
  bind_operation(module, {"indexer_topk", indexer_topk, top, scaled, {"engine", "scale", "count"}});

  const Names loss{"index_q", "index_k", "weights", "starts",  "ends",
                   "q",       "kv",      "lse",     "indices", "lengths"};
  const Names loss_options = joined(options, {"attention_scale"});
  bind_operation(module,
                 {"indexer_loss", indexer_loss, {"out"}, loss, loss_options, {{"loss", "out"}}});
  bind_operation(module, {"indexer_loss_backward", indexer_loss_backward, gradients,
                          joined(loss, {"dloss"}), loss_options});
}

}  // namespace instride::python
