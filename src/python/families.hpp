// Each family's entry points in the extension.
#pragma once

#include <nanobind/nanobind.h>

namespace instride::python {

void bind_attention(nanobind::module_& module);
void bind_cache(nanobind::module_& module);
void bind_products(nanobind::module_& module);
void bind_quant(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);

}  // namespace instride::python
