#include "bindings/calls/factors.hpp"
#include "quant/host/validate.hpp"

namespace instride::calls {
namespace {

// The options of both operations begin with these.
enum OptionSlot : std::uint8_t { kFormat, kAxis, kLength, kScaleLayout, kOptionCount };

Quantized describe(const Call& call) {
  const Options& options = call.options();
  return to_blocks(call.caller(), options[kFormat], options[kAxis], options[kLength],
                   options[kScaleLayout]);
}

void quantize(Call& call) {
  enum Slot : std::uint8_t { kData, kScales, kTensorScale, kX, kOffsets };
  constexpr int kEngine = kOptionCount;
  QuantizeTensors t{call.input(kX), describe(call)};
  Quantized& out = t.out;
  if (!call.options()[kLength] && t.x.rank >= 2) {
    out.length = t.x.shape[t.x.rank + quant::along_axis(out)];
  }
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
  const QuantDescription description{t.x.device, t.x.dtype, call.options().engine(kEngine)};
  call.serve<QuantizePlan>(description, t);
}

void dequantize(Call& call) {
  enum Slot : std::uint8_t { kOut, kData, kScales, kTensorScale, kOffsets };
  enum LastOption : std::uint8_t { kDtype = kOptionCount, kEngine };
  DequantizeTensors t{describe(call), {}};
  Quantized& x = t.x;
  x.data = call.input(kData);
  call.optional_input(kScales, x.scales);
  call.optional_input(kTensorScale, x.tensor_scale);
  call.optional_input(kOffsets, x.offsets);

  const std::optional<DType> dtype = call.options().optional_dtype(kDtype);
  const Tensor values = values_of(x, dtype.value_or(DType::float32));
  call.output(kOut, t.out, NewTensor::typed(values));
  if (dtype && t.out.dtype != values.dtype) {
    fail(invalid_type("out has dtype ", t.out.dtype, ", but dtype is ", values.dtype));
  }
  const QuantDescription description{x.data.device, t.out.dtype, call.options().engine(kEngine)};
  call.serve<DequantizePlan>(description, t);
}

}  // namespace

std::vector<Operation> quant_operations() {
  using Kind = Option::Kind;
  const std::vector<Option> options{{"format", Kind::format},
                                    {"axis", Kind::choice, kAxes},
                                    {"length", Kind::optional_integer},
                                    {"scale_layout", Kind::choice, kScaleLayouts}};
  const Names buffers{"data", "scales", "tensor_scale"};
  constexpr std::uint32_t kDataAndScales = 0b11;
  return {{.name = "quantize",
           .body = quantize,
           .outputs = buffers,
           .inputs = {"x", "offsets"},
           .options = joined(options, {kEngineOption}),
           .coded_slots = kDataAndScales},
          {.name = "dequantize",
           .body = dequantize,
           .outputs = {"out"},
           .inputs = joined(buffers, {"offsets"}),
           .options = joined(options, {{"dtype", Kind::optional_dtype}, kEngineOption}),
           .coded_slots = kDataAndScales << 1U}};
}

}  // namespace instride::calls
