#include <instride/gemm.hpp>

#include "families.hpp"
#include "operation.hpp"
#include "options.hpp"

namespace instride::python {
namespace {

/// Sizes past a tensor's rank are 0, and the plan then reports the rank.
NewTensor new_tensor(const Tensor& like, std::initializer_list<std::int64_t> shape) {
  return {Tensor::compact(nullptr, like.dtype, like.device, shape)};
}

std::int64_t columns_of(const Tensor& tensor) {
  return tensor.rank > 0 ? tensor.shape[tensor.rank - 1] : 0;
}

void require_given(const Invocation& call, int slot, const char* cause) {
  if (call.given(slot)) return;
  raise_status({Status::Code::invalid_value, std::string(call.name_of(slot)) + " is None; " +
                                                 cause + " needs " + call.name_of(slot) +
                                                 ", to add to"});
}

enum MatmulOption : std::uint8_t { kAlpha, kBeta, kOutDtype, kMatmulEngine };

/// Reads what the dense and the grouped product share. The input in `layout_slot` is not public: a
/// gradient rule passes the tensor whose gradient `out` is.
nb::object serve_matmul(Invocation& call, MatmulTensors& t, int layout_slot, NewTensor new_out) {
  constexpr int kOut = 0;
  t.alpha = static_cast<float>(to_real(call.option(kAlpha), "alpha"));
  t.beta = static_cast<float>(to_real(call.option(kBeta), "beta"));
  if (t.beta != 0) require_given(call, kOut, "a beta other than 0");
  if (call.given(layout_slot)) new_out = NewTensor::like(layout_slot, call.input(layout_slot));

  const nb::handle out_dtype = call.option(kOutDtype);
  if (!out_dtype.is_none()) {
    const DType dtype = call.framework_call().dtype(out_dtype, "out_dtype");
    if (dtype != DType::float32 && dtype != t.a.dtype) {
      raise_status({Status::Code::invalid_type, std::string("out_dtype is ") + name(dtype) +
                                                    "; it must be float32 or a's type, " +
                                                    name(t.a.dtype)});
    }
    new_out.prototype.dtype = dtype;
  }
  call.output(kOut, t.out, new_out);
  if (!out_dtype.is_none() && t.out.dtype != new_out.prototype.dtype) {
    raise_status({Status::Code::invalid_type, std::string("out has dtype ") + name(t.out.dtype) +
                                                  ", but out_dtype is " +
                                                  name(new_out.prototype.dtype)});
  }
  const MatmulDescription description{t.a.device, t.a.dtype, to_engine(call.option(kMatmulEngine))};
  return call.serve<MatmulPlan>(description, t);
}

nb::object matmul(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kA, kB, kLayout };
  MatmulTensors t{call.input(kA), call.input(kB), {}};
  return serve_matmul(call, t, kLayout, new_tensor(t.a, {t.a.shape[0], columns_of(t.b)}));
}

nb::object grouped_matmul(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kDbias, kA, kW, kLayout, kBias, kProbs, kOffsets };
  MatmulTensors t{call.input(kA), call.input(kW), {}};
  const std::int64_t groups = t.offsets.emplace(call.input(kOffsets)).shape[0];
  call.optional_input(kBias, t.bias);
  call.optional_input(kProbs, t.probs);
  const std::int64_t rows = t.a.shape[0], columns = columns_of(t.b);
  if (t.b.rank != 2) {
    t.dbias = call.optional_output(kDbias);
    return serve_matmul(call, t, kLayout, new_tensor(t.a, {rows, columns}));
  }
  if (call.wants(kDbias)) {
    // A gradient rule passes the bias whose gradient this is, which takes no part in the product.
    call.gradient(kDbias, t.dbias, kBias, t.bias);
    if (!call.given(kDbias)) t.bias.reset();
  }
  return serve_matmul(call, t, kLayout, new_tensor(t.a, {groups, rows, columns}));
}

// The halves of the MLP take the first four.
enum MlpOption : std::uint8_t {
  kActivation,
  kInterleave,
  kLimit,
  kEngine,
  kPrecision,
  kAccumulate
};

MlpDescription describe(const Invocation& call, const Tensor& first) {
  return {first.device,
          first.dtype,
          static_cast<Activation>(to_choice(call.option(kActivation), "activation",
                                            {"swiglu", "swiglu_oai", "geglu", "srelu"})),
          to_optional_integer(call.option(kInterleave), "interleave"),
          to_optional_float(call.option(kLimit), "limit"),
          to_engine(call.option(kEngine))};
}

/// Whether rows come in groups, or are tokens that name their experts.
enum class Rows : std::uint8_t { grouped, routed };

// The inputs of both directions begin with these, which count from the slot of x.
enum MlpInput : std::uint8_t { kX, kW1, kW2, kProbs, kB1, kB2, kGroups, kMlpInputCount };

MlpTensors read_mlp(Invocation& call, int first, Rows rows) {
  if (const nb::handle precision = call.option(kPrecision); !precision.is_none()) {
    raise_status({Status::Code::unsupported,
                  "precision is " + repr_of(precision) + "; the engines serve only None"});
  }
  MlpTensors t{call.input(first + kX), call.input(first + kW1), call.input(first + kW2), {}};
  (rows == Rows::routed ? t.expert_ids : t.offsets) = call.input(first + kGroups);
  call.optional_input(first + kProbs, t.probs);
  call.optional_input(first + kB1, t.b1);
  call.optional_input(first + kB2, t.b2);
  return t;
}

template <Rows kRows>
nb::object mlp(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kC, kInputs };
  MlpTensors t = read_mlp(call, kInputs, kRows);
  call.output(kOut, t.out, NewTensor::compact(t.x));
  if (call.wants(kC)) {
    std::int64_t rows = t.x.shape[0];
    // Broadcast ids can imply more rows than can exist; validation refuses them.
    if (t.expert_ids && __builtin_mul_overflow(rows, columns_of(*t.expert_ids), &rows)) rows = 0;
    call.output(kC, t.c.emplace(), new_tensor(t.x, {rows, columns_of(t.w1)}));
  }
  return call.serve<MlpPlan>(describe(call, t.x), t);
}

template <Rows kRows>
nb::object mlp_backward(Invocation& call) {
  enum Slot : std::uint8_t { kDx, kDw1, kDw2, kDprobs, kDb1, kDb2, kInputs };
  enum LastSlot : std::uint8_t { kC = int{kInputs} + kMlpInputCount, kDout };
  MlpTensors t = read_mlp(call, kInputs, kRows);
  t.c = call.input(kC);
  MlpGradients g{call.input(kDout)};
  g.accumulate = to_flag(call.option(kAccumulate), "accumulate");
  if (g.accumulate) {
    require_given(call, kDw1, "accumulate=True");
    require_given(call, kDw2, "accumulate=True");
  }
  call.gradient(kDx, g.dx, int{kInputs} + kX, t.x, true);
  call.gradient(kDw1, g.dw1, int{kInputs} + kW1, t.w1, true);
  call.gradient(kDw2, g.dw2, int{kInputs} + kW2, t.w2, true);
  call.gradient(kDprobs, g.dprobs, int{kInputs} + kProbs, t.probs);
  call.gradient(kDb1, g.db1, int{kInputs} + kB1, t.b1);
  call.gradient(kDb2, g.db2, int{kInputs} + kB2, t.b2);
  return call.serve<MlpBackwardPlan>(describe(call, t.x), t, g);
}

nb::object glu(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kC, kGluX, kGluW1, kGluProbs, kGluB1, kOffsets };
  GluTensors t{
      call.input(kGluX), call.input(kGluW1), call.input(kOffsets), {}, call.optional_output(kC)};
  call.optional_input(kGluProbs, t.probs);
  call.optional_input(kGluB1, t.b1);
  const MlpDescription description = describe(call, t.x);
  const int halves = description.activation == Activation::srelu ? 1 : 2;
  call.output(kOut, t.a, new_tensor(t.x, {t.x.shape[0], columns_of(t.w1) / halves}));
  return call.serve<GluPlan>(description, t);
}

nb::object glu_backward(Invocation& call) {
  enum Slot : std::uint8_t { kDc, kA, kDprobs, kDout, kGluW2, kGluProbs, kGluB2, kOffsets, kC };
  GluBackwardTensors t{call.input(kDout),
                       call.input(kGluW2),
                       call.input(kOffsets),
                       call.input(kC),
                       {},
                       call.optional_output(kA),
                       call.optional_output(kDprobs)};
  call.optional_input(kGluProbs, t.probs);
  call.optional_input(kGluB2, t.b2);
  call.output(kDc, t.dc, new_tensor(t.dout, {t.c.shape[0], columns_of(t.c)}));
  return call.serve<GluBackwardPlan>(describe(call, t.dout), t);
}

std::int64_t row_stride(const Framework& framework, nb::handle like, nb::handle columns) {
  Call call(framework);
  const Tensor tensor = call.view(like, "like");
  const std::int64_t length = to_optional_integer(columns, "columns").value_or(0);
  const Result<std::int64_t> stride = preferred_row_stride(tensor.device, tensor.dtype, length);
  if (!stride.ok()) raise_status(stride.status());
  return *stride;
}

}  // namespace

void bind_products(nb::module_& module) {
  const Names matmul_options{"alpha", "beta", "out_dtype", "engine"};
  bind_operation(module, {"matmul", matmul, {"out"}, {"a", "b", "layout"}, matmul_options});
  bind_operation(module, {"grouped_matmul",
                          grouped_matmul,
                          {"out", "dbias"},
                          {"a", "w", "layout", "bias", "probs", "offsets"},
                          matmul_options,
                          {{"b", "w"}}});

  const Names glu_options{"activation", "interleave", "limit", "engine"};
  const Names options = joined(glu_options, {"precision"});
  const Names backward_options = joined(options, {"accumulate"});
  const Names grouped{"x", "w1", "w2", "probs", "b1", "b2", "offsets"};
  bind_operation(module, {"grouped_mlp", mlp<Rows::grouped>, {"out", "c"}, grouped, options});
  bind_operation(module, {"grouped_mlp_backward",
                          mlp_backward<Rows::grouped>,
                          {"dx", "dw1", "dw2", "dprobs", "db1", "db2"},
                          joined(grouped, {"c", "dout"}),
                          backward_options});

  const Names routed{"x", "w1", "w2", "expert_weights", "b1", "b2", "expert_ids"};
  const std::vector<Alias> aliases{{"probs", "expert_weights"}, {"dprobs", "dexpert_weights"}};
  bind_operation(module, {"moe", mlp<Rows::routed>, {"out", "c"}, routed, options, aliases});
  bind_operation(module, {"moe_backward",
                          mlp_backward<Rows::routed>,
                          {"dx", "dw1", "dw2", "dexpert_weights", "db1", "db2"},
                          joined(routed, {"c", "dout"}),
                          backward_options,
                          aliases});

  bind_operation(module, {"grouped_glu",
                          glu,
                          {"out", "c"},
                          {"x", "w1", "probs", "b1", "offsets"},
                          glu_options,
                          {{"a", "out"}}});
  bind_operation(module, {"grouped_glu_backward",
                          glu_backward,
                          {"dc", "a", "dprobs"},
                          {"dout", "w2", "probs", "b2", "offsets", "c"},
                          glu_options});
  module.def("preferred_row_stride", &row_stride);
}

}  // namespace instride::python
