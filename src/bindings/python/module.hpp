// The parts of the extension module, which `_core.pyi` describes.
#pragma once

#include <nanobind/nanobind.h>

namespace instride::python {

void bind_framework(nanobind::module_& module);
void bind_operations(nanobind::module_& module);
void bind_screen(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

}  // namespace instride::python
