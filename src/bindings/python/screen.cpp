// An adapter's checks before each call, which in Python would take a tenth of a small call's time.
#include "errors.hpp"
#include "module.hpp"

namespace instride::python {
namespace {

/// nanobind's own calls take twice as long as the functions that they would call here.
nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// `Screen` in `_core.pyi`.
struct Screen {
  static constexpr int kTracked = 1, kHeld = 2, kUnusual = 4;

  static nb::handle item(nb::handle tuple, Py_ssize_t at) {
    return PyTuple_GetItem(tuple.ptr(), at);
  }

  static nb::object call(nb::handle function) {
    return checked(PyObject_CallNoArgs(function.ptr()));
  }

  static nb::object call(nb::handle function, nb::handle argument) {
    PyObject* const arguments[] = {argument.ptr()};
    return checked(PyObject_Vectorcall(function.ptr(), arguments, 1, nullptr));
  }

  int scan(const nb::tuple& tensors) const {
    for (Py_ssize_t at = 0, count = PyTuple_Size(probes.ptr()); at < count; ++at) {
      if (PyObject_IsTrue(call(item(probes, at)).ptr()) != 0) return kUnusual;
    }
    for (Py_ssize_t at = 0, count = PyTuple_Size(flags.ptr()); at < count; ++at) {
      const nb::handle flag = item(flags, at);
      const nb::handle value = PyDict_GetItem(item(flag, 0).ptr(), item(flag, 1).ptr());
      if (!value.is(item(flag, 2))) return kUnusual;
    }
    int found = 0;
    nb::handle last;
    for (Py_ssize_t slot = 0, count = PyTuple_Size(tensors.ptr()); slot < count; ++slot) {
      const nb::handle tensor = item(tensors, slot), type = tensor.type();
      if (type.is(holder_type)) found |= kHeld;
      if (tensor.is_none() || type.is(holder_type)) continue;
      if (!type.is(tensor_type) && !type.is(parameter_type)) return kUnusual;
      if (call(is_unusual, tensor).is(Py_True)) return kUnusual;
      if ((found & kTracked) == 0 &&
          checked(PyObject_GetAttr(tensor.ptr(), tracked_attribute.ptr())).is(Py_True)) {
        found |= kTracked;
      }
      last = tensor;
    }
    if ((found & kTracked) != 0 && !call(is_tracking).is(Py_True)) found &= ~kTracked;
    return last.is_valid() && PyLong_CheckExact(call(size_of, last).ptr()) ? found : kUnusual;
  }

  nb::tuple probes, flags;
  nb::object tensor_type, parameter_type, holder_type, is_unusual, is_tracking, tracked_attribute,
      size_of;
};

}  // namespace

void bind_screen(nb::module_& module) {
  using Any = nb::object;
  nb::class_<Screen> screen(module, "Screen");
  screen.def(nb::init<nb::tuple, nb::tuple, Any, Any, Any, Any, Any, Any, Any>(), nb::arg("probes"),
             nb::arg("flags"), nb::arg("tensor_type"), nb::arg("parameter_type"),
             nb::arg("holder_type"), nb::arg("is_unusual"), nb::arg("is_tracking"),
             nb::arg("tracked_attribute"), nb::arg("size_of"));
  screen.def("scan", &Screen::scan);
  screen.attr("TRACKED") = Screen::kTracked;
  screen.attr("HELD") = Screen::kHeld;
  screen.attr("UNUSUAL") = Screen::kUnusual;
}

}  // namespace instride::python
