#include "factors.hpp"
#include "families.hpp"
#include "operation.hpp"
#include "options.hpp"
#include "quant/formats.hpp"

namespace instride::python {
namespace {

// The options of both operations begin with these.
enum Option : std::uint8_t { kFormat, kAxis, kLength, kScaleLayout, kOptionCount };

Quantized describe(const Invocation& call) {
  return to_blocks(call.option(kFormat), call.option(kAxis), call.option(kLength),
                   call.option(kScaleLayout));
}

nb::object quantize(Invocation& call) {
  enum Slot : std::uint8_t { kData, kScales, kTensorScale, kX, kOffsets };
  constexpr int kEngine = kOptionCount;
  QuantizeTensors t{call.input(kX), describe(call)};
  Quantized& out = t.out;
  call.optional_input(kOffsets, out.offsets);
  if (call.given(kData) && call.given(kScales)) {
    call.output(kData, out.data, {});
    out.scales = call.optional_output(kScales);
    out.tensor_scale = call.optional_output(kTensorScale);
  } else {
    const Result<Quantized> like =
        quantized_like(t.x, out.format, out.axis, out.scale_layout, out.offsets);
    call.check(like.status());
    call.output(kData, out.data, NewTensor::typed(like->data));
    if (const std::optional<Tensor>& scales = like->scales) {
      call.output(kScales, out.scales.emplace(), NewTensor::typed(*scales));
    }
    if (const std::optional<Tensor>& scale = like->tensor_scale) {
      call.output(kTensorScale, out.tensor_scale.emplace(), NewTensor::typed(*scale));
    }
  }
  const QuantDescription description{t.x.device, t.x.dtype, to_engine(call.option(kEngine))};
  return call.serve<QuantizePlan>(description, t);
}

nb::object dequantize(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kData, kScales, kTensorScale, kOffsets };
  enum LastOption : std::uint8_t { kDtype = kOptionCount, kEngine };
  DequantizeTensors t{describe(call), {}};
  Quantized& x = t.x;
  x.data = call.input(kData);
  call.optional_input(kScales, x.scales);
  call.optional_input(kTensorScale, x.tensor_scale);
  call.optional_input(kOffsets, x.offsets);

  const nb::handle dtype = call.option(kDtype);
  const Tensor values =
      values_of(x, dtype.is_none() ? DType::float32 : call.framework_call().dtype(dtype, "dtype"));
  call.output(kOut, t.out, NewTensor::typed(values));
  if (!dtype.is_none() && t.out.dtype != values.dtype) {
    raise_status({Status::Code::invalid_type, std::string("out has dtype ") + name(t.out.dtype) +
                                                  ", but dtype is " + name(values.dtype)});
  }
  const QuantDescription description{x.data.device, t.out.dtype, to_engine(call.option(kEngine))};
  return call.serve<DequantizePlan>(description, t);
}

nb::dict describe_formats() {
  nb::dict formats;
  for (int index = 0; index < quant::kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    const auto [elements, bytes] = quant::blocks_of(format);
    const int pieces = quant::is_gguf(format) ? 1 : bytes;
    formats[name(format)] = nb::make_tuple(elements, elements / pieces, bytes / pieces);
  }
  return formats;
}

}  // namespace

void bind_quant(nb::module_& module) {
  const Names options{"format", "axis", "length", "scale_layout"};
  const Names buffers{"data", "scales", "tensor_scale"};
  constexpr std::uint32_t kDataAndScales = 0b11;
  bind_operation(module, {.name = "quantize",
                          .body = quantize,
                          .outputs = buffers,
                          .inputs = {"x", "offsets"},
                          .options = joined(options, {"engine"}),
                          .coded_slots = kDataAndScales});
  bind_operation(module, {.name = "dequantize",
                          .body = dequantize,
                          .outputs = {"out"},
                          .inputs = joined(buffers, {"offsets"}),
                          .options = joined(options, {"dtype", "engine"}),
                          .coded_slots = kDataAndScales << 1U});
  module.attr("FORMATS") = describe_formats();
}

}  // namespace instride::python
