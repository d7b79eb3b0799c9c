#include "options.hpp"

#include <cctype>
#include <limits>

#include "quant/formats.hpp"

namespace instride::python {
namespace {

/// NumPy's scalars register with the classes of the `numbers` module; tensors do not.
bool is_number(nb::handle value, const char* kind) {
  const nb::object type = nb::module_::import_("numbers").attr(kind);
  const int found = PyObject_IsInstance(value.ptr(), type.ptr());
  if (found < 0) throw nb::python_error();
  return found == 1;
}

bool is_integer(nb::handle value) {
  return PyLong_CheckExact(value.ptr()) || is_number(value, "Integral");
}

bool is_numpy_bool(nb::handle value) {
  return name_of_type(value.type()).starts_with("numpy.bool");
}

}  // namespace

bool to_flag(nb::handle value, const char* name) {
  if (!PyBool_Check(value.ptr()) && !is_integer(value) && !is_numpy_bool(value)) {
    raise_wrong_type(name, "a bool", value);
  }
  return PyObject_IsTrue(value.ptr()) == 1;
}

double to_real(nb::handle value, const char* name) {
  if (!PyFloat_Check(value.ptr()) && !PyLong_CheckExact(value.ptr()) && !is_number(value, "Real")) {
    raise_wrong_type(name, "a real number", value);
  }
  const double real = PyFloat_AsDouble(value.ptr());
  if (real == -1 && PyErr_Occurred() != nullptr) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_ValueError, "%s does not fit a float", name);
  }
  return real;
}

std::optional<float> to_optional_float(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  return static_cast<float>(to_real(value, name));
}

std::optional<std::int64_t> to_optional_integer(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  if (PyBool_Check(value.ptr()) || !is_integer(value)) {
    raise_wrong_type(name, "an integer or None", value);
  }
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow > 0) return std::numeric_limits<std::int64_t>::max();
  if (overflow < 0) return std::numeric_limits<std::int64_t>::min();
  if (integer == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return integer;
}

std::int64_t to_count(nb::handle value, const char* name) {
  if (PyBool_Check(value.ptr()) || !is_integer(value)) raise_wrong_type(name, "an integer", value);
  const std::int64_t count = to_optional_integer(value, name).value_or(0);
  if (count < 0) {
    raise_status({Status::Code::invalid_value,
                  std::string(name) + " is " + repr_of(value) + "; it must not be negative"});
  }
  return count;
}

std::optional<std::uint64_t> to_low_bits(nb::handle value) {
  if (PyBool_Check(value.ptr()) || !is_integer(value)) return std::nullopt;
  const std::uint64_t bits = PyLong_AsUnsignedLongLongMask(value.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return bits;
}

int to_choice(nb::handle value, const char* name, std::initializer_list<const char*> words) {
  if (!nb::isinstance<nb::str>(value)) raise_wrong_type(name, "a string", value);
  int position = 0;
  for (const char* word : words) {
    if (PyUnicode_CompareWithASCIIString(value.ptr(), word) == 0) return position;
    ++position;
  }
  std::string listed;
  for (const char* word : words) listed += std::string(listed.empty() ? "'" : ", '") + word + "'";
  raise_status({Status::Code::invalid_value,
                std::string(name) + " is " + repr_of(value) + "; it must be one of " + listed});
}

std::optional<Engine> to_engine(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  return static_cast<Engine>(
      to_choice(value, "engine", {name(Engine::sm90), name(Engine::sm80), name(Engine::cpu)}));
}

Format to_format(nb::handle value, const char* name) {
  if (!nb::isinstance<nb::str>(value)) raise_wrong_type(name, "a string", value);
  std::string word = nb::str(value).c_str();
  for (char& c : word) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (int index = 0; index < quant::kFormatCount; ++index) {
    if (word == instride::name(static_cast<Format>(index))) return static_cast<Format>(index);
  }
  std::string known;
  for (int index = 0; index < quant::kFormatCount; ++index) {
    known += std::string(index > 0 ? ", " : "") + instride::name(static_cast<Format>(index));
  }
  raise_status({Status::Code::unsupported,
                std::string(name) + " is " + repr_of(value) + "; the known formats are " + known});
}

Quantized to_blocks(nb::handle format, nb::handle axis, nb::handle length,
                    nb::handle scale_layout) {
  Quantized q;
  q.format = to_format(format, "format");
  q.axis = static_cast<BlockAxis>(to_choice(axis, "axis", {"row", "column", "both"}));
  q.length = to_optional_integer(length, "length").value_or(0);
  q.scale_layout =
      static_cast<ScaleLayout>(to_choice(scale_layout, "scale_layout", {"plain", "packed"}));
  return q;
}

void check_pair(nb::handle value, const char* name, const char* expected) {
  if (!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value)) {
    raise_wrong_type(name, expected, value);
  }
  if (nb::len(value) != 2) {
    raise_status({Status::Code::invalid_value,
                  std::string(name) + " is " + repr_of(value) + "; it must be " + expected});
  }
}

}  // namespace instride::python
