#include "attention.hpp"

#include <algorithm>
#include <instride/attention.hpp>
#include <string_view>
#include <tuple>

#include "framework.hpp"
#include "options.hpp"

namespace instride::python {
namespace {

// Arguments arrive in tuples, in these orders: keywords would cost a microsecond a call.
// `workspace`, and `lse` in forward, are not public arguments. The tests pass them, to reach what
// otherwise only C++ callers can.
// clang-format off
enum TensorSlot : std::uint8_t {
  kOut, kQ, kK, kV, kCuSeqlensQ, kCuSeqlensK, kSeqlensQ, kSeqlensK, kSinks, kBias, kAlibiSlopes,
  kLse, kWorkspace,
};
constexpr std::array kTensorNames{
  "out", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "sinks", "bias",
  "alibi_slopes", "lse", "workspace",
};
enum GradientSlot : std::uint8_t { kDout, kDlse, kDq, kDk, kDv, kDsinks, kDbias };
constexpr std::array kGradientNames{"dout", "dlse", "dq", "dk", "dv", "dsinks", "dbias"};
enum OptionSlot : std::uint8_t {
  kCausal, kScale, kWindow, kAlign, kPageTable, kSoftcap, kDropout, kSeed, kDeterministic,
  kReturnLse, kEngine,
};
constexpr std::array kOptionNames{
  "causal", "scale", "window", "align", "page_table", "softcap", "dropout", "seed",
  "deterministic", "return_lse", "engine",
};
// clang-format on

template <std::size_t N>
std::array<nb::handle, N> unpack(const nb::tuple& values) {
  if (values.size() != N) throw nb::type_error("wrong number of packed arguments");
  std::array<nb::handle, N> items;
  for (std::size_t i = 0; i < N; ++i) {
    items[i] = PyTuple_GetItem(values.ptr(), static_cast<Py_ssize_t>(i));
  }
  return items;
}

using Options = std::array<nb::handle, kOptionNames.size()>;

[[noreturn]] void raise_refusal(const Status& status) {
  // Python passes `seed_offset` as `seed`.
  constexpr std::string_view kCppName = "seed_offset";
  std::string message = status.message();
  if (const auto at = message.find(kCppName); at != std::string::npos) {
    message.replace(at, kCppName.size(), "seed");
  }
  raise_status({status.code(), message});
}

template <class T>
T value_of(const Result<T>& result) {
  if (!result.ok()) raise_refusal(result.status());
  return *result;
}

void read_window(nb::handle window, AttentionDescription& description) {
  if (!nb::isinstance<nb::tuple>(window) && !nb::isinstance<nb::list>(window)) {
    raise_wrong_type("window", "a pair (left, right)", window);
  }
  if (nb::len(window) != 2) {
    raise_status({Status::Code::invalid_value,
                  "window is " + repr_of(window) + "; it must be a pair (left, right)"});
  }
  description.window_left = to_optional_integer(nb::object(window[0]), "window's left side");
  description.window_right = to_optional_integer(nb::object(window[1]), "window's right side");
}

struct HeadShape {
  std::int64_t heads = 1, kv_heads = 1, head_size = 1, value_size = 1;
};

/// With a wrong rank no axis has a known meaning. All ones then make a plan, which reports it.
HeadShape head_shape(const AttentionTensors& t) {
  const int rank = t.cu_seqlens_q ? 3 : 4;
  if (t.q.rank != rank || t.k.rank != rank || t.v.rank != rank) return {};
  return {t.q.shape[rank - 2], t.k.shape[rank - 2], t.q.shape[rank - 1], t.v.shape[rank - 1]};
}

AttentionDescription describe(const AttentionTensors& tensors, const Options& options) {
  if (!options[kPageTable].is_none()) {
    raise_status({Status::Code::unsupported, "page_table is given; no engine serves paged keys"});
  }
  const HeadShape shape = head_shape(tensors);
  AttentionDescription description;
  description.device = tensors.q.device;
  description.dtype = tensors.q.dtype;
  description.heads = shape.heads;
  description.kv_heads = shape.kv_heads;
  description.head_size = shape.head_size;
  description.value_head_size = shape.value_size;
  description.scale = to_optional_float(options[kScale], "scale");
  description.causal = to_flag(options[kCausal], "causal");
  read_window(options[kWindow], description);
  description.align =
      static_cast<Align>(to_choice(options[kAlign], "align", {"bottom_right", "top_left"}));
  description.softcap = to_optional_float(options[kSoftcap], "softcap");
  description.dropout = static_cast<float>(to_real(options[kDropout], "dropout"));
  description.deterministic = to_flag(options[kDeterministic], "deterministic");
  description.engine = to_engine(options[kEngine]);
  return description;
}

/// A compact tensor like `tensor`, with no memory.
Tensor prototype_of(Tensor tensor) {
  tensor.data = nullptr;
  return row_major(tensor);
}

Tensor out_prototype(const AttentionTensors& tensors) {
  Tensor out = tensors.q;
  if (out.rank > 0) out.shape[out.rank - 1] = head_shape(tensors).value_size;
  return prototype_of(out);
}

Tensor lse_prototype(const Tensor& q) {
  const auto& size = q.shape;
  return q.rank == 4
             ? Tensor::compact(nullptr, DType::float32, q.device, {size[0], size[2], size[1]})
             : Tensor::compact(nullptr, DType::float32, q.device, {size[1], size[0]});
}

nb::object list_declined(const Choice& choice) {
  nb::list declined;
  for (const Choice::Declined& entry : choice.declined) {
    declined.append(
        nb::make_tuple(name(entry.engine), entry.operand.c_str(), entry.reason.c_str()));
  }
  return declined;
}

nb::tuple to_python(const Choice& choice) {
  nb::dict estimates;
  for (const Choice::Estimate& entry : choice.estimates)
    estimates[entry.algorithm.c_str()] = entry.microseconds;
  return nb::make_tuple(name(choice.engine), choice.workspace_bytes, list_declined(choice),
                        estimates);
}

/// What a call from Python has in either direction. Until `run` allocates them, new outputs are
/// prototypes with no memory.
class AttentionCall {
 protected:
  AttentionCall(const Framework& framework, const nb::tuple& packed_tensors,
                const nb::tuple& packed_options)
      : call(framework),
        objects(unpack<kTensorNames.size()>(packed_tensors)),
        options(unpack<kOptionNames.size()>(packed_options)),
        tensors(read_inputs()),
        description(describe(tensors, options)) {
    if (!options[kSeed].is_none()) read_seed(options[kSeed]);
  }

  Tensor view(TensorSlot slot, Access access = Access::read) {
    return call.view(objects[slot], kTensorNames[slot], access);
  }

  bool given(TensorSlot slot) const { return !objects[slot].is_none(); }

  bool lacks_seed() const { return description.dropout > 0 && options[kSeed].is_none(); }

  void read_seed(nb::handle seed) {
    if (call.is_tensor(seed)) {
      tensors.seed_offset = call.view(seed, "seed");
      return;
    }
    const std::optional<std::uint64_t> bits = to_low_bits(seed);
    if (!bits) raise_wrong_type("seed", "an integer, a one-element int64 tensor or None", seed);
    tensors.seed = *bits;
  }

  /// Runs the plan, and returns the choice if an engine declined a layout, else None.
  template <class Plan, class... Gradients>
  nb::object launch(const Plan& plan, std::size_t workspace_bytes, const Gradients&... gradients) {
    const Workspace scratch = workspace(workspace_bytes);
    Stream stream = call.stream(tensors.q.device);
    Choice choice;
    Status status;
    {
      // The cpu engine works here, and a launch blocks while the device's queue is full.
      const nb::gil_scoped_release unlocked;
      status = plan.run(tensors, gradients..., scratch, stream, &choice);
    }
    if (!status.ok()) raise_refusal(status);
    return declined_a_layout(choice) ? nb::object(to_python(choice)) : nb::none();
  }

  Call call;
  std::array<nb::handle, kTensorNames.size()> objects;
  Options options;
  AttentionTensors tensors;
  AttentionDescription description;

 private:
  static bool declined_a_layout(const Choice& choice) {
    return std::any_of(choice.declined.begin(), choice.declined.end(),
                       [](const Choice::Declined& entry) { return !entry.operand.empty(); });
  }

  AttentionTensors read_inputs() {
    AttentionTensors inputs{view(kQ), view(kK), view(kV), {}};
    if (given(kCuSeqlensQ)) inputs.cu_seqlens_q = view(kCuSeqlensQ);
    if (given(kCuSeqlensK)) inputs.cu_seqlens_k = view(kCuSeqlensK);
    if (given(kSeqlensQ)) inputs.seqlens_q = view(kSeqlensQ);
    if (given(kSeqlensK)) inputs.seqlens_k = view(kSeqlensK);
    if (given(kSinks)) inputs.sinks = view(kSinks);
    if (given(kBias)) inputs.bias = view(kBias);
    if (given(kAlibiSlopes)) inputs.alibi_slopes = view(kAlibiSlopes);
    return inputs;
  }

  Workspace workspace(std::size_t bytes) {
    if (!given(kWorkspace)) return call.workspace(objects[kQ], tensors.q.device, bytes);
    const Tensor buffer = view(kWorkspace, Access::write);
    if (buffer.dtype != DType::float32 || buffer.device != tensors.q.device || buffer.rank != 1 ||
        (buffer.shape[0] > 1 && buffer.strides[0] != 1)) {
      raise_status(
          {Status::Code::invalid_value, "workspace must be a compact float32 vector beside q"});
    }
    return {buffer.data, static_cast<std::size_t>(buffer.shape[0]) * sizeof(float)};
  }
};

class ForwardCall : AttentionCall {
 public:
  ForwardCall(const Framework& framework, const nb::tuple& packed_tensors,
              const nb::tuple& packed_options)
      : AttentionCall(framework, packed_tensors, packed_options),
        plan_(value_of(AttentionPlan::create(description))) {
    tensors.out = given(kOut) ? view(kOut, Access::write) : out_prototype(tensors);
    if (to_flag(options[kReturnLse], "return_lse")) {
      tensors.lse = given(kLse) ? view(kLse, Access::write) : lse_prototype(tensors.q);
    }
  }

  Choice choose() const { return value_of(plan_.explain(tensors)); }

  nb::tuple run() {
    const nb::object out = output(kOut, tensors.out);
    const nb::object lse = tensors.lse ? output(kLse, *tensors.lse) : nb::none();
    nb::object seed = nb::borrow(options[kSeed]);
    if (lacks_seed()) {
      seed = call.framework().draw_seed(objects[kQ]);
      read_seed(seed);
    }
    return nb::make_tuple(out, lse, seed, launch(plan_, plan_.workspace_bytes(tensors)));
  }

 private:
  /// The caller's tensor, or a new one that takes the place of `tensor`, its prototype.
  nb::object output(TensorSlot slot, Tensor& tensor) {
    if (given(slot)) return nb::borrow(objects[slot]);
    nb::object object;
    try {
      object = call.empty(objects[kQ], tensor);
    } catch (const nb::python_error&) {
      choose();  // Bad shapes can ask for absurd sizes, and then they are the error to report.
      throw;
    }
    tensor = call.view(object, kTensorNames[slot], Access::write);
    return object;
  }

  AttentionPlan plan_;
};

class BackwardCall : AttentionCall {
 public:
  BackwardCall(const Framework& framework, const nb::tuple& packed_tensors,
               const nb::tuple& packed_gradients, const nb::tuple& packed_options)
      : AttentionCall(framework, packed_tensors, packed_options),
        plan_(value_of(AttentionBackwardPlan::create(description))),
        gradient_objects_(unpack<kGradientNames.size()>(packed_gradients)) {
    if (lacks_seed()) {
      raise_status({Status::Code::invalid_value,
                    "seed is None; with dropout, backward needs the forward call's seed"});
    }
    tensors.out = view(kOut);
    tensors.lse = view(kLse);
    gradients_ = {call.view(gradient_objects_[kDout], kGradientNames[kDout]),
                  gradient(kDq, Access::write).value_or(prototype_of(tensors.q)),
                  gradient(kDk, Access::write).value_or(prototype_of(tensors.k)),
                  gradient(kDv, Access::write).value_or(prototype_of(tensors.v)),
                  gradient(kDlse, Access::read),
                  gradient(kDsinks, Access::write),
                  gradient(kDbias, Access::write)};
  }

  Choice choose() const { return value_of(plan_.explain(tensors, gradients_)); }

  nb::tuple run() {
    // Engines differ widely in their workspace, so only the chosen one's is allocated.
    const std::size_t workspace_bytes = choose().workspace_bytes;
    const nb::object dq = output(kDq, kQ, gradients_.dq);
    const nb::object dk = output(kDk, kK, gradients_.dk);
    const nb::object dv = output(kDv, kV, gradients_.dv);
    return nb::make_tuple(dq, dk, dv, launch(plan_, workspace_bytes, gradients_));
  }

 private:
  std::optional<Tensor> gradient(GradientSlot slot, Access access) {
    if (gradient_objects_[slot].is_none()) return std::nullopt;
    return call.view(gradient_objects_[slot], kGradientNames[slot], access);
  }

  /// The caller's tensor, or a new one that takes the place of `tensor`, its prototype.
  nb::object output(GradientSlot slot, TensorSlot primal, Tensor& tensor) {
    if (!gradient_objects_[slot].is_none()) return nb::borrow(gradient_objects_[slot]);
    nb::object object = call.framework().empty_like(objects[primal]);
    tensor = call.view(object, kGradientNames[slot], Access::write);
    return object;
  }

  AttentionBackwardPlan plan_;
  std::array<nb::handle, kGradientNames.size()> gradient_objects_;
  AttentionGradients gradients_;
};

/// Defines `name` and `explain_name`, which take the arguments of `Direction`'s constructor.
template <class Direction, class... Tuples>
void bind(nb::module_& module, const char* name, const char* explain_name) {
  module.def(name, [](const Framework& framework, const Tuples&... tuples) {
    return Direction(framework, tuples...).run();
  });
  module.def(explain_name, [](const Framework& framework, const Tuples&... tuples) {
    return to_python(Direction(framework, tuples...).choose());
  });
}

template <std::size_t N>
nb::tuple to_python(const std::array<const char*, N>& names) {
  return std::apply([](auto... each) { return nb::make_tuple(each...); }, names);
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.attr("ATTENTION_TENSORS") = to_python(kTensorNames);
  module.attr("ATTENTION_OPTIONS") = to_python(kOptionNames);
  module.attr("ATTENTION_GRADIENTS") = to_python(kGradientNames);
  bind<ForwardCall, nb::tuple, nb::tuple>(module, "attention", "explain_attention");
  bind<BackwardCall, nb::tuple, nb::tuple, nb::tuple>(module, "attention_backward",
                                                      "explain_attention_backward");
}

}  // namespace instride::python
