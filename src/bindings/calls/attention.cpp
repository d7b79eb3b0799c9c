#include <instride/attention.hpp>

#include "bindings/calls/call.hpp"

namespace instride::calls {
namespace {

// The inputs of both directions begin with these, which count from the slot of q.
// clang-format off
enum Input : std::uint8_t {
  kQ, kK, kV, kSinks, kBias, kAlibiSlopes, kCuSeqlensQ, kCuSeqlensK, kSeqlensQ, kSeqlensK,
  kPageTable, kInputCount,
};
enum OptionSlot : std::uint8_t {
  kCausal, kScale, kWindow, kAlign, kSoftcap, kDropout, kSeed, kDeterministic, kEngine, kReturnLse,
};
// clang-format on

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
  AttentionDescription description;
  description.device = tensors.q.device;
  description.dtype = tensors.q.dtype;
  description.heads = shape.heads;
  description.kv_heads = shape.kv_heads;
  description.head_size = shape.head_size;
  description.value_head_size = shape.value_size;
  description.scale = call.options().optional_real(kScale);
  description.causal = call.options().flag(kCausal);
  const auto [left, right] = call.options().window(kWindow);
  description.window_left = left;
  description.window_right = right;
  description.align = static_cast<Align>(call.options().choice(kAlign));
  description.softcap = call.options().optional_real(kSoftcap);
  description.dropout = call.options().real(kDropout);
  description.deterministic = call.options().flag(kDeterministic);
  description.engine = call.options().engine(kEngine);
  return description;
}

AttentionTensors read_inputs(Call& call, int first) {
  AttentionTensors t{
      call.input(first + kQ), call.input(first + kK, Elements::numbers_or_e4m3), {}, {}};
  // Beside other keys, E4M3 values are refused under the framework's own name for their type.
  const bool coded = t.k.dtype == DType::uint8;
  t.v = call.input(first + kV, coded ? Elements::numbers_or_e4m3 : Elements::numbers);
  call.optional_input(first + kCuSeqlensQ, t.cu_seqlens_q);
  call.optional_input(first + kCuSeqlensK, t.cu_seqlens_k);
  call.optional_input(first + kSeqlensQ, t.seqlens_q);
  call.optional_input(first + kSeqlensK, t.seqlens_k);
  call.optional_input(first + kPageTable, t.page_table);
  call.optional_input(first + kSinks, t.sinks);
  call.optional_input(first + kBias, t.bias);
  call.optional_input(first + kAlibiSlopes, t.alibi_slopes);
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

NewTensor new_out(const AttentionTensors& tensors) {
  Tensor out = tensors.q;
  if (out.rank > 0) out.shape[out.rank - 1] = head_shape(tensors).value_size;
  return NewTensor::compact(out);
}

NewTensor new_lse(const Tensor& q) {
  const auto& size = q.shape;
  return {q.rank == 4
              ? Tensor::compact(nullptr, DType::float32, q.device, {size[0], size[2], size[1]})
              : Tensor::compact(nullptr, DType::float32, q.device, {size[1], size[0]})};
}

void forward(Call& call) {
  enum Slot : std::uint8_t { kOut, kLse, kInputs };
  enum LastSlot : std::uint8_t { kKScale = int{kInputs} + kInputCount, kVScale };
  AttentionTensors t = read_inputs(call, kInputs);
  call.optional_input(kKScale, t.k_scale);
  call.optional_input(kVScale, t.v_scale);
  const AttentionDescription description = describe(call, t);
  Value seed = call.options()[kSeed];
  if (description.dropout > 0 && !seed) seed = call.caller().draw_seed(kInputs);
  read_seed(call, seed, t);
  call.output(kOut, t.out, new_out(t));
  if (call.options().flag(kReturnLse) || call.wants(kLse)) {
    call.output(kLse, t.lse.emplace(), new_lse(t.q));
  }
  call.serve<AttentionPlan>(description, t);
}

void backward(Call& call) {
  enum Slot : std::uint8_t { kDq, kDk, kDv, kDsinks, kDbias, kInputs };
  enum LastSlot : std::uint8_t { kOut = int{kInputs} + kInputCount, kLse, kDout, kDlse };
  AttentionTensors t = read_inputs(call, kInputs);
  const AttentionDescription description = describe(call, t);
  if (description.dropout > 0 && description.dropout < 1 && !call.options()[kSeed]) {
    fail(invalid_value("seed is None; with dropout, backward needs the forward call's seed"));
  }
  read_seed(call, call.options()[kSeed], t);
  t.out = call.input(kOut);
  t.lse = call.input(kLse);

  AttentionGradients g{call.input(kDout), {}, {}, {}};
  call.optional_input(kDlse, g.dlse);
  call.output(kDq, g.dq, NewTensor::like(int{kInputs} + kQ, t.q));
  call.output(kDk, g.dk, NewTensor::like(int{kInputs} + kK, t.k));
  call.output(kDv, g.dv, NewTensor::like(int{kInputs} + kV, t.v));
  call.gradient(kDsinks, g.dsinks, int{kInputs} + kSinks, t.sinks);
  call.gradient(kDbias, g.dbias, int{kInputs} + kBias, t.bias);
  call.serve<AttentionBackwardPlan>(description, t, g);
}

void check_options(const Call& call) { call.check_on_cpu<AttentionPlan>(describe(call, {})); }

constexpr std::array kAligns{"bottom_right", "top_left"};

}  // namespace

std::vector<Operation> attention_operations() {
  using Kind = Option::Kind;
  const Names inputs{"q",
                     "k",
                     "v",
                     "sinks",
                     "bias",
                     "alibi_slopes",
                     "cu_seqlens_q",
                     "cu_seqlens_k",
                     "seqlens_q",
                     "seqlens_k",
                     "page_table"};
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
  return {{"attention",
           forward,
           {"out", "lse"},
           joined(inputs, {"k_scale", "v_scale"}),
           joined(options, {kReturnLseOption}),
           aliases,
           check_options},
          {"attention_backward",
           backward,
           {"dq", "dk", "dv", "dsinks", "dbias"},
           joined(inputs, {"out", "lse", "dout", "dlse"}),
           options,
           aliases,
           check_options}};
}

}  // namespace instride::calls
