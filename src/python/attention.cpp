#include "attention.hpp"

#include <algorithm>
#include <instride/attention.hpp>
#include <tuple>

#include "framework.hpp"
#include "options.hpp"

namespace instride::python {
namespace {

// Arguments arrive in two tuples, in these orders: keywords would cost a microsecond a call.
// `lse` and `workspace` are not arguments of `instride.attention`. The tests pass them, to reach
// what otherwise only C++ callers can.
// clang-format off
enum TensorSlot : std::uint8_t {
  kOut, kQ, kK, kV, kCuSeqlensQ, kCuSeqlensK, kSeqlensQ, kSeqlensK, kSinks, kBias, kAlibiSlopes,
  kLse, kWorkspace,
};
constexpr std::array kTensorNames{
  "out", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "sinks", "bias",
  "alibi_slopes", "lse", "workspace",
};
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

void refuse_unserved(const Options& options) {
  const double dropout = to_real(options[kDropout], "dropout");
  if (!(dropout >= 0 && dropout < 1)) {
    raise_status({Status::Code::invalid_value, "dropout is " + repr_of(options[kDropout]) +
                                                   "; it must be at least 0 and less than 1"});
  }
  // Neither changes a forward call without dropout, so only their types matter.
  to_optional_integer(options[kSeed], "seed");
  to_flag(options[kDeterministic], "deterministic");
  if (dropout > 0) {
    raise_status({Status::Code::unsupported, "dropout is " + repr_of(options[kDropout]) +
                                                 "; no engine serves a dropout other than 0"});
  }
  if (!options[kPageTable].is_none()) {
    raise_status({Status::Code::unsupported, "page_table is given; no engine serves paged keys"});
  }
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

AttentionPlan make_plan(const AttentionTensors& tensors, const Options& options) {
  refuse_unserved(options);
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
  description.engine = to_engine(options[kEngine]);
  const Result<AttentionPlan> plan = AttentionPlan::create(description);
  if (!plan.ok()) raise_status(plan.status());
  return *plan;
}

Tensor out_prototype(const AttentionTensors& tensors) {
  Tensor out = tensors.q;
  out.data = nullptr;
  if (out.rank > 0) out.shape[out.rank - 1] = head_shape(tensors).value_size;
  return row_major(out);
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
  return nb::make_tuple(name(choice.engine), choice.workspace_bytes, list_declined(choice));
}

/// One call from Python. Until `run` allocates them, new outputs are prototypes with no memory.
class AttentionCall {
 public:
  AttentionCall(const Framework& framework, const nb::tuple& tensors, const nb::tuple& options)
      : call_(framework),
        objects_(unpack<kTensorNames.size()>(tensors)),
        options_(unpack<kOptionNames.size()>(options)),
        tensors_(read_tensors()),
        plan_(make_plan(tensors_, options_)) {}

  nb::tuple explain() const { return to_python(choose()); }

  nb::tuple run() {
    const nb::object out = output(kOut, tensors_.out);
    const nb::object lse = tensors_.lse ? output(kLse, *tensors_.lse) : nb::none();
    const Workspace scratch = workspace();
    Stream stream = call_.stream(tensors_.q.device);
    Choice choice;
    Status status;
    {
      // The cpu engine works here, and a launch blocks while the device's queue is full.
      const nb::gil_scoped_release unlocked;
      status = plan_.run(tensors_, scratch, stream, &choice);
    }
    if (!status.ok()) raise_status(status);
    return nb::make_tuple(out, lse,
                          declined_a_layout(choice) ? nb::object(to_python(choice)) : nb::none());
  }

 private:
  static bool declined_a_layout(const Choice& choice) {
    return std::any_of(choice.declined.begin(), choice.declined.end(),
                       [](const Choice::Declined& entry) { return !entry.operand.empty(); });
  }

  Tensor view(TensorSlot slot, Access access = Access::read) {
    return call_.view(objects_[slot], kTensorNames[slot], access);
  }

  bool given(TensorSlot slot) const { return !objects_[slot].is_none(); }

  AttentionTensors read_tensors() {
    AttentionTensors tensors{view(kQ), view(kK), view(kV), {}};
    if (given(kCuSeqlensQ)) tensors.cu_seqlens_q = view(kCuSeqlensQ);
    if (given(kCuSeqlensK)) tensors.cu_seqlens_k = view(kCuSeqlensK);
    if (given(kSeqlensQ)) tensors.seqlens_q = view(kSeqlensQ);
    if (given(kSeqlensK)) tensors.seqlens_k = view(kSeqlensK);
    if (given(kSinks)) tensors.sinks = view(kSinks);
    if (given(kBias)) tensors.bias = view(kBias);
    if (given(kAlibiSlopes)) tensors.alibi_slopes = view(kAlibiSlopes);
    tensors.out = given(kOut) ? view(kOut, Access::write) : out_prototype(tensors);
    if (to_flag(options_[kReturnLse], "return_lse")) {
      tensors.lse = given(kLse) ? view(kLse, Access::write) : lse_prototype(tensors.q);
    }
    return tensors;
  }

  Choice choose() const {
    const Result<Choice> choice = plan_.explain(tensors_);
    if (!choice.ok()) raise_status(choice.status());
    return *choice;
  }

  /// The caller's tensor, or a new one that takes the place of `tensor`, its prototype.
  nb::object output(TensorSlot slot, Tensor& tensor) {
    if (given(slot)) return nb::borrow(objects_[slot]);
    nb::object object;
    try {
      object = call_.empty(objects_[kQ], tensor);
    } catch (const nb::python_error&) {
      choose();  // Bad shapes can ask for absurd sizes, and then they are the error to report.
      throw;
    }
    tensor = call_.view(object, kTensorNames[slot], Access::write);
    return object;
  }

  Workspace workspace() {
    if (!given(kWorkspace)) {
      return call_.workspace(objects_[kQ], tensors_.q.device, plan_.workspace_bytes(tensors_));
    }
    const Tensor buffer = view(kWorkspace, Access::write);
    if (buffer.dtype != DType::float32 || buffer.device != tensors_.q.device || buffer.rank != 1 ||
        (buffer.shape[0] > 1 && buffer.strides[0] != 1)) {
      raise_status(
          {Status::Code::invalid_value, "workspace must be a compact float32 vector beside q"});
    }
    return {buffer.data, static_cast<std::size_t>(buffer.shape[0]) * sizeof(float)};
  }

  Call call_;
  std::array<nb::handle, kTensorNames.size()> objects_;
  Options options_;
  AttentionTensors tensors_;
  AttentionPlan plan_;
};

template <std::size_t N>
nb::tuple to_python(const std::array<const char*, N>& names) {
  return std::apply([](auto... each) { return nb::make_tuple(each...); }, names);
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.attr("ATTENTION_TENSORS") = to_python(kTensorNames);
  module.attr("ATTENTION_OPTIONS") = to_python(kOptionNames);
  module.def("attention",
             [](const Framework& framework, const nb::tuple& tensors, const nb::tuple& options) {
               return AttentionCall(framework, tensors, options).run();
             });
  module.def("explain_attention",
             [](const Framework& framework, const nb::tuple& tensors, const nb::tuple& options) {
               return AttentionCall(framework, tensors, options).explain();
             });
}

}  // namespace instride::python
