// Evaluates the table's shapes for a tracer, whose sizes may be symbols.
#pragma once

#include "bindings/calls/operation.hpp"
#include "errors.hpp"

namespace instride::python {

/// `Operation.new_output` in `_core.pyi`.
nb::object traced_output(const calls::Operation& operation, int slot, const nb::tuple& tensors,
                         const nb::tuple& options);

}  // namespace instride::python
