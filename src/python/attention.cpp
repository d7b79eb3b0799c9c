#include <instride/attention.hpp>

#include "families.hpp"
#include "operation.hpp"
#include "options.hpp"

namespace instride::python {
namespace {

// The inputs of both directions begin with these, which count from the slot of q.
// clang-format off
enum Input : std::uint8_t {
  kQ, kK, kV, kSinks, kBias, kAlibiSlopes, kCuSeqlensQ, kCuSeqlensK, kSeqlensQ, kSeqlensK,
  kPageTable, kInputCount,
};
enum Option : std::uint8_t {
  kCausal, kScale, kWindow, kAlign, kSoftcap, kDropout, kSeed, kDeterministic, kEngine, kReturnLse,
};
// clang-format on

void read_window(nb::handle window, AttentionDescription& description) {
  check_pair(window, "window", "a pair (left, right)");
  description.window_left = to_optional_integer(nb::object(window[0]), "window's left side");
  description.window_right = to_optional_integer(nb::object(window[1]), "window's right side");
}

struct HeadShape {
  std::int64_t heads = 1, kv_heads = 1, head_size = 1, value_size = 1;
};

/// With a wrong rank no axis has a known meaning. All ones then make a plan, which reports it.
HeadShape head_shape(const AttentionTensors& t) {
  const int rank = t.cu_seqlens_q ? 3 : 4, kv_rank = t.page_table ? 4 : rank;
  if (t.q.rank != rank || t.k.rank != kv_rank || t.v.rank != kv_rank) return {};
  return {t.q.shape[rank - 2], t.k.shape[kv_rank - 2], t.q.shape[rank - 1], t.v.shape[kv_rank - 1]};
}

AttentionDescription describe(const Invocation& call, const AttentionTensors& tensors) {
  const HeadShape shape = head_shape(tensors);
  AttentionDescription description;
  description.device = tensors.q.device;
  description.dtype = tensors.q.dtype;
  description.heads = shape.heads;
  description.kv_heads = shape.kv_heads;
  description.head_size = shape.head_size;
  description.value_head_size = shape.value_size;
  description.scale = to_optional_float(call.option(kScale), "scale");
  description.causal = to_flag(call.option(kCausal), "causal");
  read_window(call.option(kWindow), description);
  description.align =
      static_cast<Align>(to_choice(call.option(kAlign), "align", {"bottom_right", "top_left"}));
  description.softcap = to_optional_float(call.option(kSoftcap), "softcap");
  description.dropout = static_cast<float>(to_real(call.option(kDropout), "dropout"));
  description.deterministic = to_flag(call.option(kDeterministic), "deterministic");
  description.engine = to_engine(call.option(kEngine));
  return description;
}

AttentionTensors read_inputs(Invocation& call, int first) {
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

void read_seed(Call& call, nb::handle seed, AttentionTensors& tensors) {
  if (seed.is_none()) return;
  if (call.is_tensor(seed)) {
    tensors.seed_offset = call.view(seed, "seed");
    return;
  }
  const std::optional<std::uint64_t> bits = to_low_bits(seed);
  if (!bits) raise_wrong_type("seed", "an integer, a one-element int64 tensor or None", seed);
  tensors.seed = *bits;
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

nb::object forward(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kLse, kInputs };
  enum LastSlot : std::uint8_t { kKScale = int{kInputs} + kInputCount, kVScale };
  AttentionTensors t = read_inputs(call, kInputs);
  call.optional_input(kKScale, t.k_scale);
  call.optional_input(kVScale, t.v_scale);
  const AttentionDescription description = describe(call, t);
  nb::object seed = nb::borrow(call.option(kSeed));
  if (description.dropout > 0 && seed.is_none() && !call.only_explains()) {
    seed = call.framework_call().framework().draw_seed(call.object(kInputs));
  }
  read_seed(call.framework_call(), seed, t);
  call.output(kOut, t.out, new_out(t));
  if (to_flag(call.option(kReturnLse), "return_lse") || call.wants(kLse)) {
    call.output(kLse, t.lse.emplace(), new_lse(t.q));
  }
  return call.serve<AttentionPlan>(description, t);
}

nb::object backward(Invocation& call) {
  enum Slot : std::uint8_t { kDq, kDk, kDv, kDsinks, kDbias, kInputs };
  enum LastSlot : std::uint8_t { kOut = int{kInputs} + kInputCount, kLse, kDout, kDlse };
  AttentionTensors t = read_inputs(call, kInputs);
  const AttentionDescription description = describe(call, t);
  if (description.dropout > 0 && description.dropout < 1 && call.option(kSeed).is_none()) {
    raise_status({Status::Code::invalid_value,
                  "seed is None; with dropout, backward needs the forward call's seed"});
  }
  read_seed(call.framework_call(), call.option(kSeed), t);
  t.out = call.input(kOut);
  t.lse = call.input(kLse);

  AttentionGradients g{call.input(kDout), {}, {}, {}};
  call.optional_input(kDlse, g.dlse);
  call.output(kDq, g.dq, NewTensor::like(int{kInputs} + kQ, t.q));
  call.output(kDk, g.dk, NewTensor::like(int{kInputs} + kK, t.k));
  call.output(kDv, g.dv, NewTensor::like(int{kInputs} + kV, t.v));
  call.gradient(kDsinks, g.dsinks, int{kInputs} + kSinks, t.sinks);
  call.gradient(kDbias, g.dbias, int{kInputs} + kBias, t.bias);
  return call.serve<AttentionBackwardPlan>(description, t, g);
}

}  // namespace

void bind_attention(nb::module_& module) {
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
  const Names options{"causal",  "scale", "window",        "align", "softcap",
                      "dropout", "seed",  "deterministic", "engine"};
  const std::vector<Alias> aliases{{"seed_offset", "seed"}};
  bind_operation(module, {"attention",
                          forward,
                          {"out", "lse"},
                          joined(inputs, {"k_scale", "v_scale"}),
                          joined(options, {"return_lse"}),
                          aliases});
  bind_operation(module, {"attention_backward",
                          backward,
                          {"dq", "dk", "dv", "dsinks", "dbias"},
                          joined(inputs, {"out", "lse", "dout", "dlse"}),
                          options,
                          aliases});
}

}  // namespace instride::python
