#include "invocation.hpp"

#include <algorithm>

#include "core/tensor.hpp"
#include "core/threads.hpp"

namespace instride::python {
namespace {

bool have_one_layout(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.device != b.device || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

/// Leaves the handler's exception, such as KeyboardInterrupt, set.
bool signal_handler_raised() {
  const nb::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

bool Invocation::wants(int slot, bool by_default) const {
  if (PyTuple_Size(wanted_.ptr()) == 0) return by_default;
  return PyTuple_GetItem(wanted_.ptr(), slot) == Py_True;
}

calls::Pair Invocation::pair(Value value, const char* name, const char* expected) {
  nb::handle both = to_handle(value);
  if (!nb::isinstance<nb::tuple>(both) && !nb::isinstance<nb::list>(both)) {
    raise_wrong_type(name, expected, both);
  }
  if (nb::len(both) != 2) {
    calls::fail(invalid_value(name, " is ", repr_of(value), "; it must be ", expected));
  }
  if (!PyTuple_CheckExact(both.ptr())) both = framework_.keep(nb::tuple(both));
  const auto item = [&](int index) {
    PyObject* found = PyTuple_GetItem(both.ptr(), index);
    if (found == nullptr) throw nb::python_error();
    return to_value(found);
  };
  return {item(0), item(1)};
}

Value Invocation::draw_seed(int slot) {
  if (purpose_ != Purpose::run) return {};
  seed_ = framework_.framework().draw_seed(object(slot));
  return to_value(seed_);
}

void Invocation::serve(calls::Call& call, calls::Work& work) {
  if (purpose_ != Purpose::run) {
    result_ = explanation(work.explain());
    if (purpose_ == Purpose::foresee) result_ = nb::make_tuple(result_, describe_outputs(call));
    return;
  }
  const Choice& choice = work.check();
  warn_of_layouts(choice);
  result_ = allocate_outputs(call);
  const Workspace scratch = workspace(work.device(), choice.workspace_bytes);
  Stream stream = framework_.stream(work.device());
  Status status;
  try {
    // The cpu engine works here, and a launch blocks while the device's queue is full.
    const nb::gil_scoped_release unlocked;
    const Interruption interruption(signal_handler_raised);
    status = as_foreseen_ ? work.run_checked(scratch, stream) : work.run(scratch, stream);
  } catch (const Interrupted&) {
    {
      const nb::error_scope raised;
      note_writes();
    }
    throw nb::python_error();
  }
  call.check(status);
  note_writes();
}

nb::object Invocation::describe_outputs(const calls::Call& call) const {
  nb::list outputs;
  for (int slot = 0; slot < operation_.output_count(); ++slot) {
    if (const Tensor* made = call.pending(slot).tensor) {
      outputs.append(nb::make_tuple(name(made->dtype), to_tuple(shape_of(*made)),
                                    to_tuple(strides_of(*made))));
    } else {
      outputs.append(nb::none());
    }
  }
  return nb::tuple(outputs);
}

nb::object Invocation::list_declined(const Choice& choice) const {
  nb::list declined;
  for (const Choice::Declined& entry : choice.declined) {
    declined.append(nb::make_tuple(name(entry.engine), operation_.reworded(entry.operand).c_str(),
                                   operation_.reworded(entry.reason).c_str()));
  }
  return declined;
}

nb::object Invocation::explanation(const Choice& choice) const {
  nb::dict estimates;
  for (const Choice::Estimate& entry : choice.estimates) {
    estimates[entry.algorithm.c_str()] = entry.microseconds;
  }
  nb::list kernels;
  for (const std::string& kernel : choice.kernels) kernels.append(kernel.c_str());
  nb::dict declined_kernels;
  for (const Choice::Declined& entry : choice.declined_kernels) {
    declined_kernels[entry.kernel.c_str()] = operation_.reworded(entry.reason).c_str();
  }
  return nb::make_tuple(name(choice.engine), choice.workspace_bytes, list_declined(choice),
                        estimates, nb::tuple(kernels), declined_kernels);
}

void Invocation::warn_of_layouts(const Choice& choice) const {
  if (std::any_of(choice.declined.begin(), choice.declined.end(),
                  [](const Choice::Declined& entry) { return !entry.operand.empty(); })) {
    nb::module_::import_("instride._errors")
        .attr("warn_of_layouts")(name(choice.engine), list_declined(choice));
  }
}

nb::object Invocation::allocate_outputs(calls::Call& call) {
  nb::object outputs = nb::steal(PyTuple_New(operation_.output_count()));
  if (!outputs.is_valid()) throw nb::python_error();
  for (int slot = 0; slot < operation_.output_count(); ++slot) {
    nb::object output = nb::borrow(object(slot));
    if (const auto& pending = call.pending(slot); pending.tensor != nullptr) {
      const nb::handle like = tensor_for(pending.like_slot);
      const bool any_type = pending.any_type || stand_ins_.at(pending.like_slot).is_valid();
      output = pending.keeps_layout ? framework_.framework().empty_like(like)
                                    : framework_.empty(like, *pending.tensor, any_type);
      const Tensor made =
          framework_.view(output, call.name_of(slot), Access::write, pending.elements);
      as_foreseen_ = as_foreseen_ && have_one_layout(made, *pending.tensor) &&
                     reinterpret_cast<std::uintptr_t>(made.data) % calls::Work::kAlignment == 0;
      *pending.tensor = made;
    }
    PyTuple_SetItem(outputs.ptr(), slot, output.release().ptr());
  }
  return outputs;
}

Workspace Invocation::workspace(Device device, std::size_t bytes) {
  if (workspace_.is_none())
    return framework_.workspace(tensor_for(operation_.output_count()), device, bytes);
  const Tensor buffer = framework_.view(workspace_, "workspace", Access::write);
  if (buffer.dtype != DType::float32 || buffer.device != device || buffer.rank != 1 ||
      (buffer.shape[0] > 1 && buffer.strides[0] != 1)) {
    calls::fail(invalid_value("workspace must be a compact float32 vector beside ",
                              operation_.name_of(operation_.output_count())));
  }
  return {buffer.data, static_cast<std::size_t>(buffer.shape[0]) * sizeof(float)};
}

void Invocation::note_writes() const {
  const nb::handle note_write = framework_.framework().note_write;
  if (note_write.is_none()) return;
  for (int slot = 0; slot < operation_.output_count(); ++slot) {
    if (framework_.is_tensor(object(slot))) note_write(object(slot));
  }
  for (const nb::handle tensor : written_) note_write(tensor);
}

}  // namespace instride::python
