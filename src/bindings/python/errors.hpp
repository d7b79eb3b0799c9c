// Raises statuses as Python exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include "bindings/calls/failure.hpp"
#include "core/text.hpp"

namespace instride::python {

namespace nb = nanobind;

/// From now on a `calls::Failure` reaches Python as the exception for its status.
void translate_failures();

/// Raises a TypeError: "`name` must be `expected`, not (the type of `value`)".
[[noreturn]] void raise_wrong_type(const char* name, const std::string& expected, nb::handle value);

/// With its module, unless it is built in.
std::string name_of_type(nb::handle type);

}  // namespace instride::python
