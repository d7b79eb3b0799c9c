#include "operation.hpp"

#include <algorithm>
#include <cctype>

namespace instride::python {
namespace {

bool is_dense(const Tensor& tensor) {
  std::array<std::pair<std::int64_t, std::int64_t>, Tensor::kMaxRank> axes;
  int count = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
    if (tensor.shape[axis] > 1) axes[count++] = {tensor.strides[axis], tensor.shape[axis]};
  }
  const auto end = axes.begin() + count;
  std::int64_t extent = 1;
  // Each extent is larger than the last, so no axis is found twice.
  for (int found = 0; found < count; ++found) {
    const auto next =
        std::find_if(axes.begin(), end, [&](const auto& axis) { return axis.first == extent; });
    if (next == end || __builtin_mul_overflow(extent, next->second, &extent)) return false;
  }
  return true;
}

bool have_one_layout(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.device != b.device || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool is_in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

/// Whether the `length` characters at `at` name an argument.
bool is_name(std::string_view message, std::size_t at, std::size_t length) {
  const std::string_view rest = message.substr(at + length);
  if ((at > 0 && is_in_word(message[at - 1])) || (!rest.empty() && is_in_word(rest[0]))) {
    return false;
  }
  if (message.substr(0, at).ends_with("'s ")) return false;  // As in "the indexer's loss".
  // "a" is an article too. As a name it opens a message, or comes before a tensor's description.
  return message.substr(at, length) != "a" || at == 0 || rest.starts_with(" (");
}

nb::object to_tuple(const Names& names) {
  nb::list list;
  for (const char* name : names) list.append(name);
  return nb::tuple(list);
}

nb::object invoke(const Operation& operation, const Framework& framework, const nb::tuple& tensors,
                  const nb::tuple& options, const nb::tuple& wanted, nb::handle workspace,
                  bool only_explains) {
  if (tensors.size() != operation.outputs.size() + operation.inputs.size() ||
      options.size() != operation.options.size() ||
      (!wanted.empty() && wanted.size() != operation.outputs.size())) {
    throw nb::type_error("wrong number of packed arguments");
  }
  Invocation call(operation, framework, tensors, options, wanted, workspace, only_explains);
  return operation.body(call);
}

}  // namespace

Names joined(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void bind_operation_class(nb::module_& module) {
  using Self = const Operation&;
  using Tuple = const nb::tuple&;
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("outputs", [](Self self) { return to_tuple(self.outputs); })
      .def_prop_ro("inputs", [](Self self) { return to_tuple(self.inputs); })
      .def_prop_ro("options", [](Self self) { return to_tuple(self.options); })
      .def("run",
           [](Self self, const Framework& framework, Tuple tensors, Tuple options, Tuple wanted) {
             return invoke(self, framework, tensors, options, wanted, nb::none(), false);
           })
      .def(
          "run_in",
          [](Self self, const Framework& framework, Tuple tensors, Tuple options,
             nb::handle workspace) {
            return invoke(self, framework, tensors, options, nb::tuple(), workspace, false);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("explain",
           [](Self self, const Framework& framework, Tuple tensors, Tuple options, Tuple wanted) {
             return invoke(self, framework, tensors, options, wanted, nb::none(), true);
           });
  module.attr("OPERATIONS") = nb::dict();
}

void bind_operation(nb::module_& module, Operation operation) {
  const char* name = operation.name;
  module.attr("OPERATIONS")[name] = nb::cast(std::move(operation));
}

NewTensor NewTensor::compact(Tensor prototype) {
  prototype.data = nullptr;
  return {row_major(prototype)};
}

NewTensor NewTensor::typed(const Tensor& prototype) {
  NewTensor result = compact(prototype);
  result.any_type = true;
  return result;
}

NewTensor NewTensor::like(int slot, const Tensor& primal) {
  const bool dense = is_dense(primal);
  NewTensor result{dense ? primal : row_major(primal), slot, dense};
  result.prototype.data = nullptr;
  return result;
}

Invocation::Invocation(const Operation& operation, const Framework& framework, nb::handle tensors,
                       nb::handle options, nb::handle wanted, nb::handle workspace,
                       bool only_explains)
    : operation_(operation),
      call_(framework),
      tensors_(tensors),
      options_(options),
      wanted_(wanted),
      workspace_(workspace),
      only_explains_(only_explains) {}

const char* Invocation::name_of(int slot) const {
  return slot < output_count() ? operation_.outputs[slot]
                               : operation_.inputs[slot - output_count()];
}

bool Invocation::wants(int slot, bool by_default) const {
  if (given(slot)) return true;
  if (PyTuple_Size(wanted_.ptr()) == 0) return by_default;
  return PyTuple_GetItem(wanted_.ptr(), slot) == Py_True;
}

void Invocation::output(int slot, Tensor& tensor, const NewTensor& otherwise) {
  if (given(slot)) {
    tensor = view(object(slot), slot, Access::write);
  } else {
    tensor = otherwise.prototype;
    pending_.at(slot) = {&tensor, otherwise.like_slot, otherwise.keeps_layout, otherwise.any_type};
  }
}

void Invocation::gradient(int slot, std::optional<Tensor>& tensor, int primal_slot,
                          const std::optional<Tensor>& primal, bool by_default) {
  if (primal && wants(slot, by_default)) {
    output(slot, tensor.emplace(), NewTensor::like(primal_slot, *primal));
  } else {
    tensor = optional_output(slot);
  }
}

std::optional<Tensor> Invocation::optional_output(int slot) {
  if (!given(slot)) return std::nullopt;
  return view(object(slot), slot, Access::write);
}

std::string Invocation::in_python_words(std::string message) const {
  for (const auto& [cpp, python] : operation_.aliases) {
    for (auto at = message.find(cpp); at != std::string::npos; at = message.find(cpp, at + 1)) {
      if (is_name(message, at, cpp.size())) message.replace(at, cpp.size(), python);
    }
  }
  return message;
}

nb::object Invocation::list_declined(const Choice& choice) const {
  nb::list declined;
  for (const Choice::Declined& entry : choice.declined) {
    declined.append(nb::make_tuple(name(entry.engine), in_python_words(entry.operand).c_str(),
                                   in_python_words(entry.reason).c_str()));
  }
  return declined;
}

nb::object Invocation::explanation(const Choice& choice) const {
  nb::dict estimates;
  for (const Choice::Estimate& entry : choice.estimates) {
    estimates[entry.algorithm.c_str()] = entry.microseconds;
  }
  return nb::make_tuple(name(choice.engine), choice.workspace_bytes, list_declined(choice),
                        estimates);
}

void Invocation::warn_of_layouts(const Choice& choice) const {
  if (std::any_of(choice.declined.begin(), choice.declined.end(),
                  [](const Choice::Declined& entry) { return !entry.operand.empty(); })) {
    nb::module_::import_("instride._errors")
        .attr("warn_of_layouts")(name(choice.engine), list_declined(choice));
  }
}

nb::object Invocation::allocate_outputs(std::size_t alignment) {
  nb::object outputs = nb::steal(PyTuple_New(output_count()));
  if (!outputs.is_valid()) throw nb::python_error();
  for (int slot = 0; slot < output_count(); ++slot) {
    nb::object output = nb::borrow(object(slot));
    if (const Pending& pending = pending_.at(slot); pending.tensor != nullptr) {
      const int like_slot = pending.like_slot < 0 ? output_count() : pending.like_slot;
      const nb::handle like = tensor_for(like_slot);
      const bool any_type = pending.any_type || stand_ins_.at(like_slot).is_valid();
      output = pending.keeps_layout ? call_.framework().empty_like(like)
                                    : call_.empty(like, *pending.tensor, any_type);
      const Tensor made = view(output, slot, Access::write);
      as_foreseen_ = as_foreseen_ && have_one_layout(made, *pending.tensor) &&
                     reinterpret_cast<std::uintptr_t>(made.data) % alignment == 0;
      *pending.tensor = made;
    }
    PyTuple_SetItem(outputs.ptr(), slot, output.release().ptr());
  }
  return outputs;
}

Workspace Invocation::workspace(Device device, std::size_t bytes) {
  if (workspace_.is_none()) return call_.workspace(tensor_for(output_count()), device, bytes);
  const Tensor buffer = call_.view(workspace_, "workspace", Access::write);
  if (buffer.dtype != DType::float32 || buffer.device != device || buffer.rank != 1 ||
      (buffer.shape[0] > 1 && buffer.strides[0] != 1)) {
    raise_status({Status::Code::invalid_value,
                  std::string("workspace must be a compact float32 vector beside ") +
                      name_of(output_count())});
  }
  return {buffer.data, static_cast<std::size_t>(buffer.shape[0]) * sizeof(float)};
}

void Invocation::note_writes() const {
  const nb::handle note_write = call_.framework().note_write;
  if (note_write.is_none()) return;
  for (int slot = 0; slot < output_count(); ++slot) {
    if (given(slot) && call_.is_tensor(object(slot))) note_write(object(slot));
  }
  for (const nb::object& tensor : written_) note_write(tensor);
}

}  // namespace instride::python
