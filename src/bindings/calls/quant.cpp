#include <numeric>

#include "bindings/calls/call.hpp"
#include "quant/host/validate.hpp"
#include "quant/scales.hpp"

namespace instride::calls {
namespace {

Quantized describe(const Call& call) {
  const Options& options = call.options();
  return to_blocks(call.caller(), options["format"], options["axis"], options["length"],
                   options["scale_layout"]);
}

void quantize(Call& call) {
  QuantizeTensors t{call.input("x"), describe(call)};
  Quantized& out = t.out;
  if (!call.options()["length"] && t.x.rank >= 2) {
    out.length = t.x.shape[t.x.rank + quant::along_axis(out)];
  }
  call.optional_input("offsets", out.offsets);
  bool has_tensor_scale = static_cast<bool>(call.argument("tensor_scale"));
  if (!call.argument("data") || !call.argument("scales")) {
    call.check(quantized_like(t.x, out.format, out.axis, out.scale_layout, out.offsets).status());
    has_tensor_scale = quant::has_tensor_scale(out.format);
  }
  call.output("data", out.data, Elements::quantized);
  call.output("scales", out.scales.emplace(), Elements::quantized);
  if (has_tensor_scale) call.output("tensor_scale", out.tensor_scale.emplace());
  const QuantDescription description{t.x.device, t.x.dtype, call.options().engine("engine")};
  call.serve<QuantizePlan>(description, t);
}

void dequantize(Call& call) {
  DequantizeTensors t{describe(call), {}};
  Quantized& x = t.x;
  x.data = call.input("data", Elements::quantized);
  call.optional_input("scales", x.scales, Elements::quantized);
  call.optional_input("tensor_scale", x.tensor_scale);
  call.optional_input("offsets", x.offsets);
  call.optional_input("zeros", x.zeros, Elements::quantized);
  x.group_size = call.options().optional_integer("group_size").value_or(0);
  call.output("out", t.out);
  const QuantDescription description{x.data.device, t.out.dtype, call.options().engine("engine")};
  call.serve<DequantizePlan>(description, t);
}

/// The axis along which blocks run, and the other one.
int along(const Shapes& in) { return in.word("axis") == "column" ? -2 : -1; }
int across(const Shapes& in) { return along(in) == -1 ? -2 : -1; }

Format format_of(const Shapes& in) { return format_named(in.word("format")).value_or(Format{}); }

NewTensor new_data(const Shapes& in) {
  const quant::BlockShape block = quant::info_of(format_of(in)).block;
  const int unit = std::gcd(block.elements, block.bytes), axis = along(in);
  const Size bytes = (in["x"][axis] * (block.bytes / unit)).ceil_div(block.elements / unit);
  return {in["x"].with(axis, bytes), DType::uint8};
}

NewTensor new_scales(const Shapes& in) {
  const Format format = format_of(in);
  const Shape x = in["x"];
  const Size length = x[along(in)], lines = x[across(in)];
  const int block = quant::info_of(format).block.elements;
  // The runs of `step` elements that a line can need, if each group starts a new one.
  const auto runs = [&](int step) {
    return in.has("offsets") ? length / step + in["offsets"][0] : length.ceil_div(step);
  };
  if (in.word("scale_layout") == "packed") {
    const Size tiles = lines.ceil_div(quant::kPackedLines) * runs(block * quant::kPackedBlocks);
    return {{x[-3] * tiles * quant::kPackedBytes}, DType::uint8};
  }
  return {x.with(along(in), runs(block))
              .with(across(in), in.word("axis") == "both" ? lines.ceil_div(block) : lines),
          quant::has_float_scales(format) ? DType::float32 : DType::uint8};
}

NewTensor new_tensor_scale(const Shapes& /*in*/) { return {{}, DType::float32}; }

NewTensor new_values(const Shapes& in) {
  const Size lines = in["data"][across(in)] * (quant::info_of(format_of(in)).packs_lines ? 8 : 1);
  return {in["data"].with(along(in), in.integer("length")).with(across(in), lines), DType::float32};
}

}  // namespace

std::vector<Operation> quant_operations() {
  using Kind = Option::Kind;
  const std::vector<Option> options{{"format", Kind::format},
                                    {"axis", Kind::choice, kAxes},
                                    {"length", Kind::optional_integer},
                                    {"scale_layout", Kind::choice, kScaleLayouts}};
  return {{"quantize",
           quantize,
           {{"data", new_data}, {"scales", new_scales}, {"tensor_scale", new_tensor_scale}},
           {"x", "offsets"},
           joined(options, {kEngineOption})},
          {"dequantize",
           dequantize,
           {{.name = "out", .compact = new_values, .dtype_option = Name("dtype")}},
           {"data", "scales", "tensor_scale", "offsets", "zeros"},
           joined(options, {{"dtype", Kind::optional_dtype},
                            kEngineOption,
                            {"group_size", Kind::optional_integer}})}};
}

}  // namespace instride::calls
