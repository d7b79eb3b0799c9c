// The operations' entry points in the extension.
#pragma once

#include <nanobind/nanobind.h>

namespace instride::python {

/// `Operation`, `OPERATIONS`, `FORMATS` and `preferred_row_stride`.
void bind_operations(nanobind::module_& module);

}  // namespace instride::python
