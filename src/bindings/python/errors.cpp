#include "errors.hpp"

namespace instride::python {
namespace {

nb::object exception_type(Status::Code code) {
  switch (code) {
    case Status::Code::invalid_value:
      return nb::borrow(PyExc_ValueError);
    case Status::Code::invalid_type:
      return nb::borrow(PyExc_TypeError);
    case Status::Code::unsupported:
      return nb::module_::import_("instride._errors").attr("Unsupported");
    default:
      return nb::borrow(PyExc_RuntimeError);
  }
}

}  // namespace

void translate_failures() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const calls::Failure& failure) {
      PyErr_SetString(exception_type(failure.status().code()).ptr(), failure.what());
    }
  });
}

void raise_wrong_type(const char* name, const std::string& expected, nb::handle value) {
  calls::fail(invalid_type(name, " must be ", expected, ", not ", name_of_type(value.type())));
}

std::string name_of_type(nb::handle type) {
  const std::string module = nb::str(nb::getattr(type, "__module__", nb::str("builtins"))).c_str();
  return (module == "builtins" ? "" : module + ".") + nb::str(type.attr("__name__")).c_str();
}

}  // namespace instride::python
