// The table of operations, as the extension offers it.
#include <instride/gemm.hpp>

#include "invocation.hpp"
#include "module.hpp"
#include "quant/formats/list.hpp"

namespace instride::python {
namespace {

using calls::Operation;
using Tuple = const nb::tuple&;

nb::object text_or_none(const std::optional<calls::Name>& name) {
  return name ? nb::object(nb::str(name->text)) : nb::none();
}

nb::object describe_output(const calls::Output& output) {
  return nb::make_tuple(output.name.text, text_or_none(output.like),
                        text_or_none(output.dtype_option));
}

nb::object describe_option(const calls::Option& option) {
  const auto row = [&](const char* kind, const auto& fallback) {
    return nb::make_tuple(option.name.text, kind, fallback);
  };
  using enum calls::Option::Kind;
  // clang-format off
  switch (option.kind) {
    case flag: return row("flag", false);
    case real: return row("real", option.fallback);
    case optional_real: return row("optional_real", nb::none());
    case optional_integer: return row("optional_integer", nb::none());
    case count: return row("count", nb::none());
    case choice: return row("word", option.words.front());
    case format: return row("word", nb::none());
    case engine: case optional_format: return row("optional_word", nb::none());
    case optional_dtype: return row("optional_dtype", nb::none());
    case window: return row("window", nb::make_tuple(nb::none(), nb::none()));
    case seed: return row("seed", nb::none());
  }
  // clang-format on
  return nb::none();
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
    const int parts = format.is_gguf ? 1 : bytes;
    nb::dict facts;
    facts["elements"] = format.is_int4 ? (format.packs_lines ? 1 : 8) : elements / parts;
    facts["size"] = bytes / parts;
    facts["lines"] = format.packs_lines ? 8 : 1;
    facts["is_gguf"] = format.is_gguf;
    facts["has_tensor_scale"] = format.has_tensor_scale;
    facts["has_float_scales"] = quant::has_float_scales(format.format);
    facts["can_quantize"] = format.can_quantize;
    facts["allows_squares"] = format.allows_squares;
    facts["allows_groups"] = format.allows_groups;
    formats[format.name] = facts;
  }
  return formats;
}

}  // namespace

void bind_operations(nb::module_& module) {
  translate_failures();
  using Self = const Operation&;
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("outputs", [](Self self) { return to_tuple(self.outputs, describe_output); })
      .def_prop_ro("inputs", [](Self self) { return to_tuple(self.inputs, &calls::Name::text); })
      .def_prop_ro("options", [](Self self) { return to_tuple(self.options, describe_option); })
      .def("new_output", &traced_output)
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
