// The parts of the extension module, which `_core.pyi` describes.
#pragma once

#include <nanobind/nanobind.h>

#include "bindings/calls/operation.hpp"

namespace instride::python {

void bind_framework(nanobind::module_& module);
void bind_operations(nanobind::module_& module);
void bind_screen(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

/// `Operation.new_output`.
nanobind::object traced_output(const calls::Operation& operation, int slot,
                               const nanobind::tuple& tensors, const nanobind::tuple& options);

}  // namespace instride::python
