#include "scalars.hpp"

#include <limits>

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

std::optional<bool> to_flag(nb::handle value) {
  if (!PyBool_Check(value.ptr()) && !is_integer(value) && !is_numpy_bool(value)) {
    return std::nullopt;
  }
  return PyObject_IsTrue(value.ptr()) == 1;
}

std::optional<double> to_real(nb::handle value, const char* name) {
  if (!PyFloat_Check(value.ptr()) && !PyLong_CheckExact(value.ptr()) && !is_number(value, "Real")) {
    return std::nullopt;
  }
  const double real = PyFloat_AsDouble(value.ptr());
  if (real == -1 && PyErr_Occurred() != nullptr) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_ValueError, "%s does not fit a float", name);
  }
  return real;
}

std::optional<std::int64_t> to_integer(nb::handle value) {
  if (PyBool_Check(value.ptr()) || !is_integer(value)) return std::nullopt;
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow > 0) return std::numeric_limits<std::int64_t>::max();
  if (overflow < 0) return std::numeric_limits<std::int64_t>::min();
  if (integer == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return integer;
}

std::optional<std::uint64_t> to_low_bits(nb::handle value) {
  if (PyBool_Check(value.ptr()) || !is_integer(value)) return std::nullopt;
  const std::uint64_t bits = PyLong_AsUnsignedLongLongMask(value.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return bits;
}

std::optional<std::string_view> to_text(nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) return std::nullopt;
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text != nullptr) return std::string_view(text, size);
  PyErr_Clear();
  return std::string_view();
}

}  // namespace instride::python
