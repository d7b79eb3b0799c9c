// An adapter's checks before each call, which in Python would take a tenth of a small call's time.
#include <algorithm>
#include <vector>

#include "errors.hpp"
#include "module.hpp"

namespace instride::python {
namespace {

/// `Screen` in `_core.pyi`.
class Screen {
 public:
  static constexpr int kTracked = 1, kHeld = 2, kUnusual = 4;

  Screen(const nb::tuple& probes, const nb::tuple& flags, const nb::tuple& tensor_types,
         nb::object holder_type, nb::object is_unusual, nb::object is_tracking,
         nb::object is_tracked, nb::object size_of)
      : probes_(items(probes)),
        tensor_types_(items(tensor_types)),
        holder_type_(std::move(holder_type)),
        is_unusual_(std::move(is_unusual)),
        is_tracking_(std::move(is_tracking)),
        is_tracked_(std::move(is_tracked)),
        size_of_(std::move(size_of)) {
    for (const nb::handle flag : flags) flags_.push_back({flag[0], flag[1], flag[2]});
  }

  int scan(const nb::tuple& tensors) const {
    for (const nb::object& probe : probes_) {
      if (PyObject_IsTrue(probe().ptr()) != 0) return kUnusual;
    }
    for (const auto& [scope, name, usual] : flags_) {
      if (PyDict_GetItem(scope.ptr(), name.ptr()) != usual.ptr()) return kUnusual;
    }
    int found = 0;
    nb::handle last;
    bool tracks = is_tracking_().is(Py_True);
    for (Py_ssize_t slot = 0, count = PyTuple_Size(tensors.ptr()); slot < count; ++slot) {
      const nb::handle tensor = PyTuple_GetItem(tensors.ptr(), slot);
      if (tensor.is_none()) continue;
      const auto is_its_type = [&](nb::handle type) { return tensor.type().is(type); };
      if (is_its_type(holder_type_)) {
        found |= kHeld;
        continue;
      }
      if (std::ranges::none_of(tensor_types_, is_its_type) || is_unusual_(tensor).is(Py_True)) {
        return kUnusual;
      }
      if (tracks && is_tracked_(tensor).is(Py_True)) {
        found |= kTracked;
        tracks = false;
      }
      last = tensor;
    }
    return last.is_valid() && PyLong_CheckExact(size_of_(last).ptr()) ? found : kUnusual;
  }

 private:
  struct Flag {
    nb::object scope, name, usual;
  };

  static std::vector<nb::object> items(const nb::tuple& tuple) {
    std::vector<nb::object> found;
    for (const nb::handle item : tuple) found.push_back(nb::borrow(item));
    return found;
  }

  std::vector<nb::object> probes_, tensor_types_;
  std::vector<Flag> flags_;
  nb::object holder_type_, is_unusual_, is_tracking_, is_tracked_, size_of_;
};

}  // namespace

void bind_screen(nb::module_& module) {
  using Tuple = const nb::tuple&;
  nb::class_<Screen> screen(module, "Screen");
  screen.def(
      nb::init<Tuple, Tuple, Tuple, nb::object, nb::object, nb::object, nb::object, nb::object>(),
      nb::arg("probes"), nb::arg("flags"), nb::arg("tensor_types"), nb::arg("holder_type"),
      nb::arg("is_unusual"), nb::arg("is_tracking"), nb::arg("is_tracked"), nb::arg("size_of"));
  screen.def("scan", &Screen::scan);
  screen.attr("TRACKED") = Screen::kTracked;
  screen.attr("HELD") = Screen::kHeld;
  screen.attr("UNUSUAL") = Screen::kUnusual;
}

}  // namespace instride::python
