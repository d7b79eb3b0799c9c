// The part of `Invocation` that reads a `Quantized` or a `QuantizedWeight`.
#include "invocation.hpp"

namespace instride::python {
namespace {

/// The two classes, and the names of their members, which would otherwise be made at each use.
struct Known {
  nb::handle quantized_class, weight_class;
  nb::handle data, scales, tensor_scale, offsets, format, axis, length, scale_layout, dtype;
  nb::handle weight, forward, backward, zeros, group_size;
};

/// Made on first use, since the package imports this module, and never released.
const Known& known() {
  static Known found;
  if (!found.quantized_class.is_valid()) {
    const nb::object module = nb::module_::import_("instride");
    const auto type = [&](const char* name) { return nb::getattr(module, name).release(); };
    const auto word = [](const char* text) {
      PyObject* interned = PyUnicode_InternFromString(text);
      if (interned == nullptr) throw nb::python_error();
      return nb::handle(interned);
    };
    found = {type("Quantized"),    type("QuantizedWeight"), word("data"),   word("scales"),
             word("tensor_scale"), word("offsets"),         word("format"), word("_axis"),
             word("_length"),      word("scale_layout"),    word("dtype"),  word("weight"),
             word("forward"),      word("backward"),        word("zeros"),  word("group_size")};
  }
  return found;
}

bool is_a(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

}  // namespace

std::optional<Value> Invocation::quantized_operand(int slot, calls::KAxis k_axis) {
  nb::handle operand = object(slot);
  if (framework_.is_tensor(operand)) return std::nullopt;
  if (is_a(operand, known().weight_class)) {
    const bool backward = k_axis == calls::KAxis::last && !operand.attr(known().backward).is_none();
    operand = framework_.keep(operand.attr(backward ? known().backward : known().forward));
  } else if (!is_a(operand, known().quantized_class)) {
    return std::nullopt;
  }
  if (is_a(operand, known().quantized_class)) {
    stand_ins_.at(slot) = framework_.keep(operand.attr(known().data));
  }
  return to_value(operand);
}

calls::QuantizedParts Invocation::parts(Value quantized, const char* name, Access access) {
  const Known& words = known();
  const nb::handle whole = to_handle(quantized);
  if (!is_a(whole, words.quantized_class)) raise_wrong_type(name, "a Quantized", whole);
  const auto part = [&](nb::handle word) { return to_value(framework_.keep(whole.attr(word))); };
  const calls::QuantizedParts found{
      part(words.format),  part(words.axis),  part(words.length),    part(words.scale_layout),
      part(words.dtype),   part(words.data),  part(words.scales),    part(words.tensor_scale),
      part(words.offsets), part(words.zeros), part(words.group_size)};
  for (const Value buffer : {found.data, found.scales}) {
    if (buffer && access == Access::write) written_.push_back(to_handle(buffer));
  }
  return found;
}

Value Invocation::weight_behind(int slot) {
  if (!is_a(object(slot), known().weight_class)) return {};
  const nb::handle weight = framework_.keep(object(slot).attr(known().weight));
  if (!weight.is_none()) stand_ins_.at(slot) = weight;
  return to_value(weight);
}

}  // namespace instride::python
