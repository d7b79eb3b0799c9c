#include <instride/gemm.hpp>

#include "bindings/calls/factors.hpp"

namespace instride::calls {
namespace {

/// Sizes past a tensor's rank are 0, and the plan then reports the rank.
NewTensor new_tensor(const Tensor& like, std::initializer_list<std::int64_t> shape) {
  return {Tensor::compact(nullptr, like.dtype, like.device, shape)};
}

std::int64_t columns_of(const Tensor& tensor) {
  return tensor.rank > 0 ? tensor.shape[tensor.rank - 1] : 0;
}

void require_given(const Call& call, int slot, const char* cause) {
  if (call.given(slot)) return;
  fail(invalid_value(call.name_of(slot), " is None; ", cause, " needs ", call.name_of(slot),
                     ", to add to"));
}

enum MatmulOption : std::uint8_t { kAlpha, kBeta, kOutDtype, kMatmulEngine, kMatmulPrecision };

MatmulDescription describe_matmul(const Call& call, Device device, DType dtype) {
  return {device, dtype, call.options().engine(kMatmulEngine),
          call.options().optional_format(kMatmulPrecision)};
}

/// Reads what the dense and the grouped product share. The input in `layout_slot` is not public: a
/// gradient rule passes the tensor whose gradient `out` is.
void serve_matmul(Call& call, const Factors& factors, MatmulTensors& t, int layout_slot,
                  NewTensor new_out) {
  constexpr int kOut = 0;
  t.alpha = call.options().real(kAlpha);
  t.beta = call.options().real(kBeta);
  if (t.beta != 0) require_given(call, kOut, "a beta other than 0");
  if (call.given(layout_slot)) new_out = NewTensor::like(layout_slot, call.input(layout_slot));

  const std::optional<DType> out_dtype = call.options().optional_dtype(kOutDtype);
  if (out_dtype) {
    if (out_dtype != DType::float32 && out_dtype != factors.dtype()) {
      fail(invalid_type("out_dtype is ", *out_dtype, "; it must be float32 or a's type, ",
                        factors.dtype()));
    }
    new_out.prototype.dtype = *out_dtype;
  }
  call.output(kOut, t.out, new_out);
  if (out_dtype && t.out.dtype != out_dtype) {
    fail(invalid_type("out has dtype ", t.out.dtype, ", but out_dtype is ", *out_dtype));
  }
  call.serve<MatmulPlan>(describe_matmul(call, factors.device(), factors.dtype()), t);
}

void matmul(Call& call) {
  enum Slot : std::uint8_t { kOut, kA, kB, kLayout };
  Factors factors(call);
  MatmulTensors t{factors.read(kA, Depth::last), factors.read(kB, Depth::before_last), {}};
  factors.settle();
  const Tensor a = factors.values(t.a), b = factors.values(t.b);
  serve_matmul(call, factors, t, kLayout, new_tensor(a, {a.shape[0], columns_of(b)}));
}

void grouped_matmul(Call& call) {
  enum Slot : std::uint8_t { kOut, kDbias, kA, kW, kLayout, kBias, kProbs, kOffsets };
  Factors factors(call);
  MatmulTensors t{factors.read(kA, Depth::last), factors.read(kW, Depth::before_last), {}};
  factors.settle();
  const std::int64_t groups = t.offsets.emplace(call.input(kOffsets)).shape[0];
  call.optional_input(kBias, t.bias);
  call.optional_input(kProbs, t.probs);
  const Tensor a = factors.values(t.a), w = factors.values(t.b);
  const std::int64_t rows = a.shape[0], columns = columns_of(w);
  if (w.rank != 2) {
    t.dbias = call.optional_output(kDbias);
    return serve_matmul(call, factors, t, kLayout, new_tensor(a, {rows, columns}));
  }
  if (call.wants(kDbias)) {
    // A gradient rule passes the bias whose gradient this is, which takes no part in the product.
    call.output(kDbias, t.dbias.emplace(),
                t.bias ? NewTensor::like(kBias, *t.bias) : new_tensor(a, {groups, columns}));
    if (!call.given(kDbias)) t.bias.reset();
  }
  serve_matmul(call, factors, t, kLayout, new_tensor(a, {groups, rows, columns}));
}

// Only the whole MLP's backward takes the last.
enum MlpOption : std::uint8_t {
  kActivation,
  kInterleave,
  kLimit,
  kEngine,
  kPrecision,
  kAccumulate
};

MlpDescription describe(const Call& call, Device device, DType dtype) {
  return {device,
          dtype,
          static_cast<Activation>(call.options().choice(kActivation)),
          call.options().optional_integer(kInterleave),
          call.options().optional_real(kLimit),
          call.options().engine(kEngine),
          call.options().optional_format(kPrecision)};
}

MlpDescription describe(const Call& call, const Factors& factors) {
  return describe(call, factors.device(), factors.dtype());
}

/// Whether rows come in groups, or are tokens that name their experts.
enum class Rows : std::uint8_t { grouped, routed };

// The inputs of both directions begin with these, which count from the slot of x.
enum MlpInput : std::uint8_t { kX, kW1, kW2, kProbs, kB1, kB2, kGroups, kMlpInputCount };

MlpTensors read_mlp(Call& call, Factors& factors, int first, Rows rows, bool backward) {
  const Depth of_x = backward ? Depth::before_last : Depth::last;
  const Depth of_weights = backward ? Depth::last : Depth::before_last;
  MlpTensors t{factors.read(first + kX, of_x),
               factors.read(first + kW1, of_weights),
               factors.read(first + kW2, of_weights),
               {}};
  (rows == Rows::routed ? t.expert_ids : t.offsets) = call.input(first + kGroups);
  call.optional_input(first + kProbs, t.probs);
  call.optional_input(first + kB1, t.b1);
  call.optional_input(first + kB2, t.b2);
  return t;
}

template <Rows kRows>
void mlp(Call& call) {
  enum Slot : std::uint8_t { kOut, kC, kInputs };
  Factors factors(call);
  MlpTensors t = read_mlp(call, factors, kInputs, kRows, /*backward=*/false);
  factors.settle();
  const Tensor x = factors.values(t.x);
  call.output(kOut, t.out, NewTensor::compact(x));
  if (call.wants(kC)) {
    std::int64_t rows = x.shape[0];
    // Broadcast ids can imply more rows than can exist; validation refuses them.
    if (t.expert_ids && __builtin_mul_overflow(rows, columns_of(*t.expert_ids), &rows)) rows = 0;
    call.output(kC, t.c.emplace(), new_tensor(x, {rows, columns_of(factors.values(t.w1))}));
  }
  call.serve<MlpPlan>(describe(call, factors), t);
}

template <Rows kRows>
void mlp_backward(Call& call) {
  enum Slot : std::uint8_t { kDx, kDw1, kDw2, kDprobs, kDb1, kDb2, kInputs };
  enum LastSlot : std::uint8_t { kC = int{kInputs} + kMlpInputCount, kDout };
  Factors factors(call);
  MlpTensors t = read_mlp(call, factors, kInputs, kRows, /*backward=*/true);
  factors.settle(t.c.emplace(call.input(kC)).dtype);
  MlpGradients g{call.input(kDout)};
  g.accumulate = call.options().flag(kAccumulate);
  if (g.accumulate) {
    require_given(call, kDw1, "accumulate=True");
    require_given(call, kDw2, "accumulate=True");
  }
  factors.gradient(kDx, g.dx, int{kInputs} + kX, t.x);
  factors.gradient(kDw1, g.dw1, int{kInputs} + kW1, t.w1);
  factors.gradient(kDw2, g.dw2, int{kInputs} + kW2, t.w2);
  call.gradient(kDprobs, g.dprobs, int{kInputs} + kProbs, t.probs);
  call.gradient(kDb1, g.db1, int{kInputs} + kB1, t.b1);
  call.gradient(kDb2, g.db2, int{kInputs} + kB2, t.b2);
  call.serve<MlpBackwardPlan>(describe(call, factors), t, g);
}

void glu(Call& call) {
  enum Slot : std::uint8_t { kOut, kC, kCopies, kGluX, kGluW1, kGluProbs, kGluB1, kOffsets };
  Factors factors(call);
  GluTensors t{factors.read(kGluX, Depth::last), factors.read(kGluW1, Depth::before_last),
               call.input(kOffsets)};
  factors.settle();
  t.c = call.optional_output(kC);
  t.a_copies = read_copies(call, kCopies);
  call.optional_input(kGluProbs, t.probs);
  call.optional_input(kGluB1, t.b1);
  const MlpDescription description = describe(call, factors);
  const int halves = description.activation == Activation::srelu ? 1 : 2;
  const Tensor x = factors.values(t.x), w1 = factors.values(t.w1);
  if (!call.given(kCopies) || call.wants(kOut, true)) {
    call.output(kOut, t.a.emplace(), new_tensor(x, {x.shape[0], columns_of(w1) / halves}));
  }
  if (!t.c && call.wants(kC)) {
    call.output(kC, t.c.emplace(), new_tensor(x, {x.shape[0], columns_of(w1)}));
  }
  call.serve<GluPlan>(description, t);
}

void glu_backward(Call& call) {
  enum Output : std::uint8_t { kDc, kA, kDprobs, kDcCopies, kACopies, kOutputCount };
  enum Input : std::uint8_t { kDout = kOutputCount, kGluW2, kGluProbs, kGluB2, kOffsets, kC };
  Factors factors(call);
  GluBackwardTensors t{factors.read(kDout, Depth::last), factors.read(kGluW2, Depth::last),
                       call.input(kOffsets), call.input(kC)};
  factors.settle(t.c.dtype);
  t.a = call.optional_output(kA);
  t.dprobs = call.optional_output(kDprobs);
  t.dc_copies = read_copies(call, kDcCopies);
  t.a_copies = read_copies(call, kACopies);
  call.optional_input(kGluProbs, t.probs);
  call.optional_input(kGluB2, t.b2);
  const Tensor dout = factors.values(t.dout);
  const std::int64_t rows = t.c.shape[0];
  if (!call.given(kDcCopies) || call.wants(kDc, true)) {
    call.output(kDc, t.dc.emplace(), new_tensor(dout, {rows, columns_of(t.c)}));
  }
  if (!t.a && call.wants(kA)) {
    call.output(kA, t.a.emplace(), new_tensor(dout, {rows, factors.values(t.w2).shape[1]}));
  }
  if (!t.dprobs) call.gradient(kDprobs, t.dprobs, kGluProbs, t.probs);
  call.serve<GluBackwardPlan>(describe(call, factors), t);
}

void check_matmul(const Call& call) {
  call.check_on_cpu<MatmulPlan>(describe_matmul(call, Device::cpu(), DType::bfloat16));
}

template <class Plan>
void check_mlp(const Call& call) {
  call.check_on_cpu<Plan>(describe(call, Device::cpu(), DType::bfloat16));
}

constexpr std::array kActivations{"swiglu", "swiglu_oai", "geglu", "srelu"};

}  // namespace

std::vector<Operation> product_operations() {
  using Kind = Option::Kind;
  constexpr Option kPrecisionOption{"precision", Kind::optional_format};
  const std::vector<Option> matmul_options{{"alpha", Kind::real, {}, 1},
                                           {"beta", Kind::real},
                                           kOutDtypeOption,
                                           kEngineOption,
                                           kPrecisionOption};
  const std::vector<Option> options{{"activation", Kind::choice, kActivations},
                                    {"interleave", Kind::optional_integer},
                                    {"limit", Kind::optional_real},
                                    kEngineOption,
                                    kPrecisionOption};
  const std::vector<Option> backward_options = joined(options, {{"accumulate", Kind::flag}});
  const Names grouped{"x", "w1", "w2", "probs", "b1", "b2", "offsets"};
  const Names routed{"x", "w1", "w2", "expert_weights", "b1", "b2", "expert_ids"};
  const std::vector<Alias> aliases{{"probs", "expert_weights"}, {"dprobs", "dexpert_weights"}};
  return {
      {"matmul", matmul, {"out"}, {"a", "b", "layout"}, matmul_options, {}, check_matmul},
      {"grouped_matmul",
       grouped_matmul,
       {"out", "dbias"},
       {"a", "w", "layout", "bias", "probs", "offsets"},
       matmul_options,
       {{"b", "w"}},
       check_matmul},
      {"grouped_mlp", mlp<Rows::grouped>, {"out", "c"}, grouped, options, {}, check_mlp<MlpPlan>},
      {"grouped_mlp_backward",
       mlp_backward<Rows::grouped>,
       {"dx", "dw1", "dw2", "dprobs", "db1", "db2"},
       joined(grouped, {"c", "dout"}),
       backward_options,
       {},
       check_mlp<MlpBackwardPlan>},
      {"moe", mlp<Rows::routed>, {"out", "c"}, routed, options, aliases, check_mlp<MlpPlan>},
      {"moe_backward",
       mlp_backward<Rows::routed>,
       {"dx", "dw1", "dw2", "dexpert_weights", "db1", "db2"},
       joined(routed, {"c", "dout"}),
       backward_options,
       aliases,
       check_mlp<MlpBackwardPlan>},
      {"grouped_glu",
       glu,
       {"out", "c", "a_copies"},
       {"x", "w1", "probs", "b1", "offsets"},
       options,
       {{"a", "out"}},
       check_mlp<GluPlan>},
      {"grouped_glu_backward",
       glu_backward,
       {"dc", "a", "dprobs", "dc_copies", "a_copies"},
       {"dout", "w2", "probs", "b2", "offsets", "c"},
       options,
       {},
       check_mlp<GluBackwardPlan>}};
}

}  // namespace instride::calls
