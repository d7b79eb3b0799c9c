#include <instride/sparse.hpp>

#include "bindings/calls/call.hpp"
#include "sparse/problem.hpp"

namespace instride::calls {
namespace {

SparseDescription describe(const Call& call, const Tensor& first) {
  return {.device = first.device, .dtype = first.dtype, .engine = call.options().engine("engine")};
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
  description.deterministic = call.options().flag("deterministic");
  return description;
}

SparseAttentionTensors read_attention(Call& call) {
  SparseAttentionTensors t{call.input("q"), call.input("kv"), call.input("indices"), {}};
  call.optional_input("lengths", t.lengths);
  call.optional_input("sinks", t.sinks);
  t.scale = call.options().optional_real("scale");
  return t;
}

void sparse_attention(Call& call) {
  SparseAttentionTensors t = read_attention(call);
  call.output("out", t.out);
  call.output_if_asked("lse", t.lse, "return_lse");
  call.serve<SparseAttentionPlan>(describe_training(call, t.q), t);
}

void sparse_attention_backward(Call& call) {
  SparseAttentionTensors t = read_attention(call);
  t.out = call.input("out");
  t.lse = call.input("lse");
  SparseAttentionGradients g{call.input("dout"), {}, {}};
  call.optional_input("dlse", g.dlse);
  call.output("dq", g.dq);
  call.output("dkv", g.dkv);
  call.optional_output("dsinks", g.dsinks, /*by_default=*/true);
  call.serve<SparseAttentionBackwardPlan>(describe_training(call, t.q), t, g);
}

Indexer read_indexer(Call& call, Name q = "q", Name k = "k") {
  Indexer indexer{call.input(q, Elements::numbers_or_e4m3),
                  call.input(k, Elements::numbers_or_e4m3), call.input("weights")};
  call.optional_input("starts", indexer.starts);
  call.optional_input("ends", indexer.ends);
  indexer.scale = call.options().real("scale");
  return indexer;
}

Indexer read_scaled_indexer(Call& call) {
  Indexer indexer = read_indexer(call);
  call.optional_input("q_scales", indexer.q_scales);
  call.optional_input("k_scales", indexer.k_scales);
  return indexer;
}

void make_gradients(Call& call, IndexerGradients& g) {
  call.output("dq", g.dq);
  call.output("dk", g.dk);
  call.output("dweights", g.dweights);
}

void indexer_scores(Call& call) {
  IndexerScoresTensors t{read_scaled_indexer(call), {}};
  call.output("out", t.scores);
  call.serve<IndexerScoresPlan>(describe_training(call, t.indexer), t);
}

void indexer_scores_backward(Call& call) {
  IndexerBackwardTensors t{read_indexer(call), call.input("dscores"), {}};
  make_gradients(call, t.gradients);
  call.serve<IndexerBackwardPlan>(describe_training(call, t.indexer), t);
}

/// The option `count` gives the results' columns.
void make_top(Call& call, Name count, Top& top) {
  const std::int64_t columns = call.options().count(count);
  const auto make = [&](Name name, Tensor& tensor) {
    call.output(name, tensor);
    if (tensor.rank == 2 && tensor.shape[1] != columns) {
      fail(invalid_value(name.text, " has ", tensor.shape[1], " columns, but ", count.text, " is ",
                         columns));
    }
  };
  make("values", top.values);
  make("indices", top.indices);
}

void topk(Call& call) {
  TopkTensors t{call.input("scores"), {}};
  call.optional_input("lengths", t.lengths);
  make_top(call, "k", t.top);
  call.serve<TopkPlan>(describe(call, t.scores), t);
}

void indexer_topk(Call& call) {
  IndexerTopkTensors t{read_scaled_indexer(call), {}};
  make_top(call, "count", t.top);
  call.serve<IndexerTopkPlan>(describe(call, t.indexer), t);
}

IndexerLossInputs read_loss(Call& call) {
  IndexerLossInputs inputs{read_indexer(call, "index_q", "index_k"), call.input("q"),
                           call.input("kv"), call.input("lse")};
  call.optional_input("indices", inputs.indices);
  call.optional_input("lengths", inputs.lengths);
  inputs.attention_scale = call.options().optional_real("attention_scale");
  return inputs;
}

void indexer_loss(Call& call) {
  IndexerLossTensors t{read_loss(call), {}};
  call.output("out", t.loss);
  call.serve<IndexerLossPlan>(describe_training(call, t.inputs.indexer), t);
}

void indexer_loss_backward(Call& call) {
  IndexerLossBackwardTensors t{read_loss(call), call.input("dloss"), {}};
  make_gradients(call, t.gradients);
  call.serve<IndexerLossBackwardPlan>(describe_training(call, t.inputs.indexer), t);
}

NewTensor new_out(const Shapes& in) { return {{in["q"][0], in["q"][1], sparse::kValueSize}}; }
NewTensor new_lse(const Shapes& in) { return {{in["q"][0], in["q"][1]}, DType::float32}; }
NewTensor new_scores(const Shapes& in) { return {{in["q"][0], in["k"][0]}, DType::float32}; }
NewTensor new_loss(const Shapes& /*in*/) { return {{}, DType::float32}; }
NewTensor new_values(const Shapes& in) { return {{in["scores"][0], in.integer("k")}}; }
NewTensor new_indices(const Shapes& in) { return {new_values(in).shape, DType::int32}; }

template <DType kType>
NewTensor new_top_keys(const Shapes& in) {
  return {{in["q"][0], in.integer("count")}, kType};
}

std::vector<Output> indexer_gradients(Name q, Name k) {
  return {gradient("dq", q), gradient("dk", k), gradient("dweights", "weights")};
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
  const Names loss{"index_q", "index_k", "weights", "starts",  "ends",
                   "q",       "kv",      "lse",     "indices", "lengths"};
  return {
      {"sparse_attention",
       sparse_attention,
       {{"out", new_out}, {"lse", new_lse}},
       attention,
       joined(attention_options, {kReturnLseOption})},
      {"sparse_attention_backward",
       sparse_attention_backward,
       {gradient("dq", "q"), gradient("dkv", "kv"), gradient("dsinks", "sinks")},
       joined(attention, {"out", "lse", "dout", "dlse"}),
       attention_options},
      {"indexer_scores",
       indexer_scores,
       {{"out", new_scores}},
       scaled,
       options,
       {{"scores", "out"}}},
      {"indexer_scores_backward", indexer_scores_backward, indexer_gradients("q", "k"),
       joined(indexer, {"dscores"}), options},
      {"topk",
       topk,
       {{"values", new_values}, {"indices", new_indices}},
       {"scores", "lengths"},
       {kEngineOption, {"k", Kind::count}}},
      {"indexer_topk",
       indexer_topk,
       {{"values", new_top_keys<DType::float32>}, {"indices", new_top_keys<DType::int32>}},
       scaled,
       {kEngineOption, kIndexerScale, {"count", Kind::count}}},
      {"indexer_loss", indexer_loss, {{"out", new_loss}}, loss, loss_options, {{"loss", "out"}}},
      {"indexer_loss_backward", indexer_loss_backward, indexer_gradients("index_q", "index_k"),
       joined(loss, {"dloss"}), loss_options}};
}

}  // namespace instride::calls
