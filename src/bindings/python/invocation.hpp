// One call from Python: it reads packed arguments, allocates through the framework, and launches.
#pragma once

#include "bindings/calls/call.hpp"
#include "framework.hpp"
#include "scalars.hpp"

namespace instride::python {

using calls::Value;

/// The methods of `Operation` in `_core.pyi`.
enum class Purpose : std::uint8_t { run, explain, foresee };

/// Arguments arrive in two tuples, since keywords would cost a microsecond a call: the outputs and
/// then the inputs, and the options.
class Invocation final : public calls::Caller {
 public:
  /// `wanted` is empty, or says of each optional output whether to make it if it is not given.
  /// `workspace` is None, or a float32 vector to use instead of a new one.
  Invocation(const calls::Operation& operation, const Framework& framework, nb::handle tensors,
             nb::handle options, nb::handle wanted, nb::handle workspace, Purpose purpose)
      : operation_(operation),
        framework_(framework),
        tensors_(tensors),
        options_(options),
        wanted_(wanted),
        workspace_(workspace),
        purpose_(purpose) {}

  /// After `serve`: the outputs, with None for those that are absent; or else the explanation.
  nb::object take_result() { return std::move(result_); }

  Value argument(int slot) const override { return to_value(object(slot)); }
  Value option(int slot) const override { return to_value(PyTuple_GetItem(options_.ptr(), slot)); }
  bool wants(int slot, bool by_default) const override;

  std::optional<bool> flag(Value value) const override { return to_flag(to_handle(value)); }
  std::optional<double> real(Value value, const char* name) const override {
    return to_real(to_handle(value), name);
  }
  std::optional<std::int64_t> integer(Value value) const override {
    return to_integer(to_handle(value));
  }
  std::optional<std::uint64_t> low_bits(Value value) const override {
    return to_low_bits(to_handle(value));
  }
  std::optional<std::string_view> text(Value value) const override {
    return to_text(to_handle(value));
  }
  std::string dtype(Value value, const char* name) const override {
    return framework_.dtype(to_handle(value), name);
  }
  calls::Pair pair(Value value, const char* name, const char* expected) override;

  bool is_tensor(Value value) const override { return framework_.is_tensor(to_handle(value)); }
  Tensor view(Value value, const char* name, Access access, Elements elements) override {
    return framework_.view(to_handle(value), name, access, elements);
  }

  std::optional<Value> quantized_operand(int slot, calls::KAxis k_axis) override;
  calls::QuantizedParts parts(Value quantized, const char* name, Access access) override;
  Value weight_behind(int slot) override;
  Value draw_seed(int slot) override;

  std::string type_of(Value value) const override { return name_of_type(to_handle(value).type()); }
  std::string repr_of(Value value) const override { return nb::repr(to_handle(value)).c_str(); }

  void serve(calls::Call& call, calls::Work& work) override;

 private:
  static Value to_value(nb::handle object) { return {object.is_none() ? nullptr : object.ptr()}; }

  static nb::handle to_handle(Value value) {
    return value ? static_cast<const PyObject*>(value.object) : Py_None;
  }

  nb::handle object(int slot) const { return PyTuple_GetItem(tensors_.ptr(), slot); }

  nb::handle tensor_for(int slot) const {
    return stand_ins_.at(slot).is_valid() ? stand_ins_.at(slot) : object(slot);
  }

  nb::object list_declined(const Choice& choice) const;
  nb::object explanation(const Choice& choice) const;
  nb::object describe_outputs(const calls::Call& call) const;
  void warn_of_layouts(const Choice& choice) const;
  nb::object allocate_outputs(calls::Call& call);
  Workspace workspace(Device device, std::size_t bytes);
  void note_writes() const;

  const calls::Operation& operation_;
  FrameworkCall framework_;
  nb::handle tensors_, options_, wanted_, workspace_;
  Purpose purpose_;
  bool as_foreseen_ = true;  ///< Whether each new output is aligned, and laid out as its prototype.
  /// For a slot whose object is no tensor: new ones are made beside this one, or like it.
  std::array<nb::handle, calls::kMaxSlots> stand_ins_;
  std::vector<nb::handle> written_;  ///< The tensors that outputs hold.
  nb::object seed_, result_;
};

}  // namespace instride::python
