// What the extension module offers to the adapter for JAX.
#pragma once

#include <nanobind/nanobind.h>

namespace instride::xla {

void bind_xla(nanobind::module_& module);

}  // namespace instride::xla
