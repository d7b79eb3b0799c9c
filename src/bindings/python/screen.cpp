// Looks over a call's tensors for an adapter. In Python that loop costs a twentieth of a small
// call.
#include "errors.hpp"
#include "module.hpp"

namespace instride::python {
namespace {

/// `Screen` in `_core.pyi`.
struct Screen {
  static constexpr int kTracked = 1, kHeld = 2, kUnusual = 4;

  int operator()(const nb::tuple& tensors, bool tracks) const {
    int found = 0;
    for (const nb::handle tensor : tensors) {
      if (tensor.is_none()) continue;
      const nb::handle type = tensor.type();
      if (type.is(holder_type)) {
        found |= kHeld;
      } else if (!(type.is(tensor_type) || type.is(parameter_type)) || holds(is_unusual, tensor)) {
        return kUnusual;
      } else if (tracks && holds(is_tracked, tensor)) {
        found |= kTracked;
        tracks = false;
      }
    }
    return found;
  }

  static bool holds(nb::handle test, nb::handle tensor) { return test(tensor).is(Py_True); }

  nb::object tensor_type, parameter_type, holder_type, is_unusual, is_tracked;
};

}  // namespace

void bind_screen(nb::module_& module) {
  nb::class_<Screen> screen(module, "Screen");
  screen
      .def(nb::init<nb::object, nb::object, nb::object, nb::object, nb::object>(),
           nb::arg("tensor_type"), nb::arg("parameter_type"), nb::arg("holder_type"),
           nb::arg("is_unusual"), nb::arg("is_tracked"))
      .def("scan", &Screen::operator());
  screen.attr("TRACKED") = Screen::kTracked;
  screen.attr("HELD") = Screen::kHeld;
  screen.attr("UNUSUAL") = Screen::kUnusual;
}

}  // namespace instride::python
