#include <instride/gemm.hpp>

#include "bindings/calls/operands.hpp"

namespace instride::calls {
namespace {

void require_given(const Call& call, Name name, const char* cause) {
  if (call.argument(name)) return;
  fail(invalid_value(name.text, " is None; ", cause, " needs ", name.text, ", to add to"));
}

MatmulDescription describe_matmul(const Call& call, Device device, DType dtype) {
  return {device, dtype, call.options().engine("engine"),
          call.options().optional_format("precision"), call.options().flag("deterministic")};
}

/// Reads what the dense and the grouped GEMM share. The input `layout` is not public: a gradient
/// rule passes the tensor whose gradient `out` is.
void serve_matmul(Call& call, const Operands& operands, MatmulTensors& t) {
  t.alpha = call.options().real("alpha");
  t.beta = call.options().real("beta");
  if (t.beta != 0) require_given(call, "out", "a beta other than 0");
  if (call.argument("layout")) call.input("layout");
  const std::optional<DType> out_dtype = call.options().optional_dtype("out_dtype");
  if (out_dtype && out_dtype != DType::float32 && out_dtype != operands.dtype()) {
    fail(invalid_type("out_dtype is ", *out_dtype, "; it must be float32 or a's type, ",
                      operands.dtype()));
  }
  call.output("out", t.out);
  call.serve<MatmulPlan>(describe_matmul(call, operands.device(), operands.dtype()), t);
}

void matmul(Call& call) {
  Operands operands(call);
  MatmulTensors t{operands.read("a", KAxis::last), operands.read("b", KAxis::before_last), {}};
  operands.settle();
  call.optional_input("bias", t.bias);
  serve_matmul(call, operands, t);
}

/// Whether the groups divide K, as in a wgrad, and not M.
bool divides_k(const Shapes& in) { return in["w"].rank() == 2; }

void grouped_matmul(Call& call) {
  Operands operands(call);
  MatmulTensors t{operands.read("a", KAxis::last), operands.read("w", KAxis::before_last), {}};
  operands.settle();
  t.offsets = call.input("offsets");
  call.optional_input("bias", t.bias);
  call.optional_input("probs", t.probs);
  if (call.argument("dbias") || divides_k(call)) call.optional_output("dbias", t.dbias);
  // A gradient rule passes the bias whose gradient is to be made, which takes no part in the GEMM.
  if (t.dbias && !call.argument("dbias")) t.bias.reset();
  serve_matmul(call, operands, t);
}

MlpDescription describe(const Call& call, Device device, DType dtype) {
  return {device,
          dtype,
          static_cast<Activation>(call.options().choice("activation")),
          call.options().optional_integer("interleave"),
          call.options().optional_real("limit"),
          call.options().engine("engine"),
          call.options().optional_format("precision"),
          call.options().flag("deterministic")};
}

MlpDescription describe(const Call& call, const Operands& operands) {
  return describe(call, operands.device(), operands.dtype());
}

/// Whether rows come in groups, or are MoE tokens that name their experts.
enum class Rows : std::uint8_t { grouped, routed };

MlpTensors read_mlp(Call& call, Operands& operands, Rows rows, bool backward) {
  const KAxis of_x = backward ? KAxis::before_last : KAxis::last;
  const KAxis of_weights = backward ? KAxis::last : KAxis::before_last;
  MlpTensors t{operands.read("x", of_x),
               operands.read("w1", of_weights),
               operands.read("w2", of_weights),
               {}};
  if (rows == Rows::routed) {
    t.expert_ids = call.input("expert_ids");
    call.optional_input("expert_weights", t.probs);
  } else {
    t.offsets = call.input("offsets");
    call.optional_input("probs", t.probs);
  }
  call.optional_input("b1", t.b1);
  call.optional_input("b2", t.b2);
  return t;
}

template <Rows kRows>
void mlp(Call& call) {
  Operands operands(call);
  MlpTensors t = read_mlp(call, operands, kRows, /*backward=*/false);
  operands.settle();
  call.output("out", t.out);
  call.optional_output("c", t.c);
  call.serve<MlpPlan>(describe(call, operands), t);
}

template <Rows kRows>
void mlp_backward(Call& call) {
  Operands operands(call);
  MlpTensors t = read_mlp(call, operands, kRows, /*backward=*/true);
  operands.settle(t.c.emplace(call.input("c")).dtype);
  MlpGradients g{call.input("dout")};
  g.accumulate = call.options().flag("accumulate");
  if (g.accumulate) {
    require_given(call, "dw1", "accumulate=True");
    require_given(call, "dw2", "accumulate=True");
  }
  operands.gradient("dx", g.dx, "x");
  operands.gradient("dw1", g.dw1, "w1");
  operands.gradient("dw2", g.dw2, "w2");
  call.optional_output(kRows == Rows::routed ? Name("dexpert_weights") : Name("dprobs"), g.dprobs);
  call.optional_output("db1", g.db1);
  call.optional_output("db2", g.db2);
  call.serve<MlpBackwardPlan>(describe(call, operands), t, g);
}

/// An output that is required unless its quantised copies are given.
void output_or_copies(Call& call, Name name, std::optional<Tensor>& tensor, Name copies) {
  if (!call.argument(copies)) return call.output(name, tensor.emplace());
  call.optional_output(name, tensor, /*by_default=*/true);
}

void glu(Call& call) {
  Operands operands(call);
  GluTensors t{operands.read("x", KAxis::last), operands.read("w1", KAxis::before_last),
               call.input("offsets")};
  operands.settle();
  call.optional_output("c", t.c);
  t.a_copies = read_copies(call, "a_copies");
  call.optional_input("probs", t.probs);
  call.optional_input("b1", t.b1);
  const MlpDescription description = describe(call, operands);
  output_or_copies(call, "out", t.a, "a_copies");
  call.serve<GluPlan>(description, t);
}

void glu_backward(Call& call) {
  Operands operands(call);
  GluBackwardTensors t{operands.read("dout", KAxis::last), operands.read("w2", KAxis::last),
                       call.input("offsets"), call.input("c")};
  operands.settle(t.c.dtype);
  t.dc_copies = read_copies(call, "dc_copies");
  t.a_copies = read_copies(call, "a_copies");
  call.optional_input("probs", t.probs);
  call.optional_input("b2", t.b2);
  output_or_copies(call, "dc", t.dc, "dc_copies");
  call.optional_output("a", t.a);
  call.optional_output("dprobs", t.dprobs);
  call.serve<GluBackwardPlan>(describe(call, operands), t);
}

void check_matmul(const Call& call) {
  call.check_on_cpu<MatmulPlan>(describe_matmul(call, Device::cpu(), DType::bfloat16));
}

template <class Plan>
void check_mlp(const Call& call) {
  call.check_on_cpu<Plan>(describe(call, Device::cpu(), DType::bfloat16));
}

NewTensor new_dense(const Shapes& in) { return {in["a"].with(-1, in["b"][-1])}; }

NewTensor new_grouped(const Shapes& in) {
  const Size m = in["a"][0], n = in["w"][-1];
  return {divides_k(in) ? Shape{in["offsets"][0], m, n} : Shape{m, n}};
}

NewTensor new_dbias(const Shapes& in) { return {{in["offsets"][0], in["w"][-1]}}; }
NewTensor new_mlp_out(const Shapes& in) { return {in["x"]}; }
NewTensor new_c(const Shapes& in) { return {{in["x"][0], in["w1"][-1]}}; }

NewTensor new_moe_c(const Shapes& in) {
  return {{in["x"][0] * in["expert_ids"][-1], in["w1"][-1]}};
}

NewTensor new_glu_out(const Shapes& in) {
  return {{in["x"][0], in["w1"][-1] / (in.word("activation") == "srelu" ? 1 : 2)}};
}

NewTensor new_dc(const Shapes& in) { return {{in["c"][0], in["c"][-1]}}; }
NewTensor new_glu_again(const Shapes& in) { return {{in["c"][0], in["w2"][1]}}; }

std::vector<Output> mlp_gradients(Output dprobs) {
  return {gradient("dx", "x"),   gradient("dw1", "w1"), gradient("dw2", "w2"), dprobs,
          gradient("db1", "b1"), gradient("db2", "b2")};
}

constexpr std::array kActivations{"swiglu", "swiglu_oai", "geglu", "srelu"};

}  // namespace

std::vector<Operation> gemm_operations() {
  using Kind = Option::Kind;
  constexpr Name kLayout = "layout";
  constexpr Option kPrecisionOption{"precision", Kind::optional_format};
  const std::vector<Option> matmul_options{{"alpha", Kind::real, {}, 1},
                                           {"beta", Kind::real},
                                           kOutDtypeOption,
                                           kEngineOption,
                                           kPrecisionOption,
                                           {"deterministic", Kind::flag}};
  const std::vector<Option> options{{"activation", Kind::choice, kActivations},
                                    {"interleave", Kind::optional_integer},
                                    {"limit", Kind::optional_real},
                                    kEngineOption,
                                    kPrecisionOption,
                                    {"deterministic", Kind::flag}};
  const std::vector<Option> backward_options = joined(options, {{"accumulate", Kind::flag}});
  const Names grouped{"x", "w1", "w2", "probs", "b1", "b2", "offsets"};
  const Names routed{"x", "w1", "w2", "expert_weights", "b1", "b2", "expert_ids"};
  const std::vector<Alias> aliases{{"probs", "expert_weights"}, {"dprobs", "dexpert_weights"}};
  return {
      {"matmul",
       matmul,
       {{"out", new_dense, kLayout, kOutDtypeOption.name}},
       {"a", "b", "layout", "bias"},
       matmul_options,
       {},
       check_matmul},
      {"grouped_matmul",
       grouped_matmul,
       {{"out", new_grouped, kLayout, kOutDtypeOption.name}, {"dbias", new_dbias, Name("bias")}},
       {"a", "w", "layout", "bias", "probs", "offsets"},
       matmul_options,
       {{"b", "w"}},
       check_matmul},
      {"grouped_mlp",
       mlp<Rows::grouped>,
       {{"out", new_mlp_out}, {"c", new_c}},
       grouped,
       options,
       {},
       check_mlp<MlpPlan>},
      {"grouped_mlp_backward",
       mlp_backward<Rows::grouped>,
       mlp_gradients(gradient("dprobs", "probs")),
       joined(grouped, {"c", "dout"}),
       backward_options,
       {},
       check_mlp<MlpBackwardPlan>},
      {"moe",
       mlp<Rows::routed>,
       {{"out", new_mlp_out}, {"c", new_moe_c}},
       routed,
       options,
       aliases,
       check_mlp<MlpPlan>},
      {"moe_backward", mlp_backward<Rows::routed>,
       mlp_gradients(gradient("dexpert_weights", "expert_weights")), joined(routed, {"c", "dout"}),
       backward_options, aliases, check_mlp<MlpBackwardPlan>},
      {"grouped_glu",
       glu,
       {{"out", new_glu_out}, {"c", new_c}, {"a_copies"}},
       {"x", "w1", "probs", "b1", "offsets"},
       options,
       {{"a", "out"}},
       check_mlp<GluPlan>},
      {"grouped_glu_backward",
       glu_backward,
       {{"dc", new_dc},
        {"a", new_glu_again},
        gradient("dprobs", "probs"),
        {"dc_copies"},
        {"a_copies"}},
       {"dout", "w2", "probs", "b2", "offsets", "c"},
       options,
       {},
       check_mlp<GluBackwardPlan>}};
}

}  // namespace instride::calls
