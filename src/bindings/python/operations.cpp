#include "operations.hpp"

#include <instride/gemm.hpp>

#include "invocation.hpp"
#include "quant/formats/list.hpp"

namespace instride::python {
namespace {

using calls::Operation;
using Tuple = const nb::tuple&;

nb::object option_names(const Operation& operation) {
  calls::Names names;
  for (const calls::Option& option : operation.options) names.push_back(option.name);
  return to_tuple(names);
}

nb::object invoke(const Operation& operation, const Framework& framework, Tuple tensors,
                  Tuple options, Tuple wanted, nb::handle workspace, Purpose purpose) {
  if (tensors.size() != operation.outputs.size() + operation.inputs.size() ||
      options.size() != operation.options.size() ||
      (!wanted.empty() && wanted.size() != operation.outputs.size())) {
    throw nb::type_error("wrong number of packed arguments");
  }
  Invocation invocation(operation, framework, tensors, options, wanted, workspace, purpose);
  calls::Call call(operation, invocation);
  operation.body(call);
  return invocation.take_result();
}

template <Purpose kPurpose>
nb::object invoke_to(const Operation& operation, const Framework& framework, Tuple tensors,
                     Tuple options, Tuple wanted) {
  return invoke(operation, framework, tensors, options, wanted, nb::none(), kPurpose);
}

nb::object run_in(const Operation& operation, const Framework& framework, Tuple tensors,
                  Tuple options, nb::handle workspace) {
  return invoke(operation, framework, tensors, options, nb::tuple(), workspace, Purpose::run);
}

std::int64_t row_stride(const Framework& framework, nb::handle like, nb::handle columns) {
  const Tensor tensor = FrameworkCall(framework).view(like, "like");
  const std::optional<std::int64_t> length = columns.is_none() ? 0 : to_integer(columns);
  if (!length) raise_wrong_type("columns", "an integer or None", columns);
  const Result<std::int64_t> stride = preferred_row_stride(tensor.device, tensor.dtype, *length);
  if (!stride.ok()) calls::fail(stride.status());
  return *stride;
}

nb::dict describe_formats() {
  nb::dict formats;
  for (const quant::FormatInfo& format : quant::kFormats) {
    const auto [elements, bytes] = format.block;
    const int parts = quant::is_gguf(format.format) ? 1 : bytes;
    formats[format.name] = nb::make_tuple(elements, elements / parts, bytes / parts);
  }
  return formats;
}

}  // namespace

void bind_operations(nb::module_& module) {
  translate_failures();
  using Self = const Operation&;
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("outputs", [](Self self) { return to_tuple(self.outputs); })
      .def_prop_ro("inputs", [](Self self) { return to_tuple(self.inputs); })
      .def_prop_ro("options", &option_names)
      .def("run", &invoke_to<Purpose::run>)
      .def("run_in", &run_in, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("explain", &invoke_to<Purpose::explain>)
      .def("foresee", &invoke_to<Purpose::foresee>);
  nb::dict operations;
  for (const Operation& operation : calls::operations()) {
    operations[operation.name] = nb::cast(operation, nb::rv_policy::reference);
  }
  module.attr("OPERATIONS") = operations;
  module.attr("FORMATS") = describe_formats();
  module.def("preferred_row_stride", &row_stride);
}

}  // namespace instride::python
