#include <instride/attention.hpp>

#include "bindings/calls/call.hpp"

namespace instride::calls {
namespace {

struct HeadShape {
  std::int64_t heads = 1, kv_heads = 1, head_size = 1, value_size = 1;
};

/// With a wrong rank no axis has a known meaning. All ones then make a plan, which reports it.
HeadShape head_shape(const AttentionTensors& t) {
  const int rank = t.cu_seqlens_q ? 3 : 4, kv_rank = t.page_table ? 4 : rank;
  if (t.q.rank != rank || t.k.rank != kv_rank || t.v.rank != kv_rank) return {};
  return {t.q.shape[rank - 2], t.k.shape[kv_rank - 2], t.q.shape[rank - 1], t.v.shape[kv_rank - 1]};
}

AttentionDescription describe(const Call& call, const AttentionTensors& tensors) {
  const HeadShape shape = head_shape(tensors);
  const Options& options = call.options();
  AttentionDescription description;
  description.device = tensors.q.device;
  description.dtype = tensors.q.dtype;
  description.heads = shape.heads;
  description.kv_heads = shape.kv_heads;
  description.head_size = shape.head_size;
  description.value_head_size = shape.value_size;
  description.scale = options.optional_real("scale");
  description.causal = options.flag("causal");
  const auto [left, right] = options.window("window");
  description.window_left = left;
  description.window_right = right;
  description.align = static_cast<Align>(options.choice("align"));
  description.softcap = options.optional_real("softcap");
  description.dropout = options.real("dropout");
  description.deterministic = options.flag("deterministic");
  description.engine = options.engine("engine");
  return description;
}

AttentionTensors read_inputs(Call& call) {
  AttentionTensors t{call.input("q"), call.input("k", Elements::numbers_or_e4m3), {}, {}};
  // Beside other keys, E4M3 values are refused under the framework's own name for their type.
  t.v = call.input("v", t.k.dtype == DType::uint8 ? Elements::numbers_or_e4m3 : Elements::numbers);
  call.optional_input("cu_seqlens_q", t.cu_seqlens_q);
  call.optional_input("cu_seqlens_k", t.cu_seqlens_k);
  call.optional_input("seqlens_q", t.seqlens_q);
  call.optional_input("seqlens_k", t.seqlens_k);
  call.optional_input("page_table", t.page_table);
  call.optional_input("sinks", t.sinks);
  call.optional_input("bias", t.bias);
  call.optional_input("alibi_slopes", t.alibi_slopes);
  return t;
}

void read_seed(Call& call, Value seed, AttentionTensors& tensors) {
  if (!seed) return;
  if (call.caller().is_tensor(seed)) {
    tensors.seed_offset = call.caller().view(seed, "seed", Access::read, Elements::numbers);
  } else {
    tensors.seed = call.options().seed(seed);
  }
}

void forward(Call& call) {
  AttentionTensors t = read_inputs(call);
  call.optional_input("k_scale", t.k_scale);
  call.optional_input("v_scale", t.v_scale);
  const AttentionDescription description = describe(call, t);
  Value seed = call.options()["seed"];
  if (description.dropout > 0 && !seed) seed = call.caller().draw_seed(call.slot_of("q"));
  read_seed(call, seed, t);
  call.output("out", t.out);
  call.output_if_asked("lse", t.lse, "return_lse");
  call.serve<AttentionPlan>(description, t);
}

void backward(Call& call) {
  AttentionTensors t = read_inputs(call);
  const AttentionDescription description = describe(call, t);
  const Value seed = call.options()["seed"];
  if (description.dropout > 0 && description.dropout < 1 && !seed) {
    fail(invalid_value("seed is None; with dropout, backward needs the forward call's seed"));
  }
  read_seed(call, seed, t);
  t.out = call.input("out");
  t.lse = call.input("lse");

  AttentionGradients g{call.input("dout"), {}, {}, {}};
  call.optional_input("dlse", g.dlse);
  call.output("dq", g.dq);
  call.output("dk", g.dk);
  call.output("dv", g.dv);
  call.optional_output("dsinks", g.dsinks);
  call.optional_output("dbias", g.dbias);
  call.serve<AttentionBackwardPlan>(description, t, g);
}

void check_options(const Call& call) { call.check_on_cpu<AttentionPlan>(describe(call, {})); }

NewTensor new_out(const Shapes& in) { return {in["q"].with(-1, in["v"][-1])}; }

NewTensor new_lse(const Shapes& in) {
  const Shape q = in["q"];
  return {q.rank() == 4 ? Shape{q[0], q[2], q[1]} : Shape{q[1], q[0]}, DType::float32};
}

constexpr std::array kAligns{"bottom_right", "top_left"};

}  // namespace

std::vector<Operation> attention_operations() {
  using Kind = Option::Kind;
  // Both directions take these inputs and options.
  const Names inputs =
      joined<Name>({"q", "k", "v", "sinks", "bias", "alibi_slopes"},
                   {"cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "page_table"});
  const std::vector<Option> options{{"causal", Kind::flag},
                                    {"scale", Kind::optional_real},
                                    {"window", Kind::window},
                                    {"align", Kind::choice, kAligns},
                                    {"softcap", Kind::optional_real},
                                    {"dropout", Kind::real},
                                    {"seed", Kind::seed},
                                    kDeterministicOption,
                                    kEngineOption};
  const std::vector<Alias> aliases{{"seed_offset", "seed"}};
  return {{.name = "attention",
           .body = forward,
           .outputs = {{"out", new_out}, {"lse", new_lse}},
           .inputs = joined(inputs, {"k_scale", "v_scale"}),
           .options = joined(options, {kReturnLseOption}),
           .aliases = aliases,
           .check_options = check_options},
          {.name = "attention_backward",
           .body = backward,
           .outputs = {gradient("dq", "q"), gradient("dk", "k"), gradient("dv", "v"),
                       gradient("dsinks", "sinks"), gradient("dbias", "bias")},
           .inputs = joined(inputs, {"out", "lse", "dout", "dlse"}),
           .options = options,
           .aliases = aliases,
           .check_options = check_options}};
}

}  // namespace instride::calls
