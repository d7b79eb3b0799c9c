#include "bindings/calls/operands.hpp"

#include "quant/host/validate.hpp"

namespace instride::calls {
namespace {

Quantized read_quantized(Caller& caller, const QuantizedParts& parts, const std::string& name,
                         Access access) {
  const auto buffer = [&](Value tensor, const char* suffix, Access use, Elements elements) {
    if (!tensor) return std::optional<Tensor>();
    return std::optional(caller.view(tensor, (name + suffix).c_str(), use, elements));
  };
  Quantized q = to_blocks(caller, parts.format, parts.axis, parts.length, parts.scale_layout);
  const std::optional<Tensor> data = buffer(parts.data, ".data", access, Elements::quantized);
  if (!data) fail_wrong_type(caller, (name + ".data").c_str(), "a tensor", parts.data);
  q.data = *data;
  q.scales = buffer(parts.scales, ".scales", access, Elements::quantized);
  q.tensor_scale = buffer(parts.tensor_scale, ".tensor_scale", Access::read, Elements::numbers);
  q.offsets = buffer(parts.offsets, ".offsets", Access::read, Elements::numbers);
  q.zeros = buffer(parts.zeros, ".zeros", Access::read, Elements::quantized);
  q.group_size = to_optional_integer(caller, parts.group_size, "group_size").value_or(0);
  return q;
}

/// A view with the shape of the values. A bad rank or length is left for the plan to report.
Tensor values_of(const Quantized& q) {
  Tensor values = q.data;
  if (values.rank >= 2) {
    const bool in_range = q.length >= 0 && q.length <= quant::kMaxSize;
    values.shape[values.rank + quant::along_axis(q)] = in_range ? q.length : 0;
    values.shape[values.rank + quant::across_axis(q)] = quant::count_lines(q);
  }
  return values;
}

}  // namespace

Factor Operands::read(Name name, KAxis k_axis) {
  Caller& caller = call_.caller();
  const std::optional<Value> whole = caller.quantized_operand(call_.slot_of(name), k_axis);
  if (!whole) {
    const Tensor& tensor = call_.input(name);
    if (!device_) device_ = tensor.device;
    if (!dtype_) dtype_ = tensor.dtype;
    return tensor;
  }
  const QuantizedParts parts = caller.parts(*whole, name.text, Access::read);
  const Quantized q = read_quantized(caller, parts, name.text, Access::read);
  if (!device_) device_ = q.data.device;
  quantized_.at(count_++) = {name, parts.dtype, values_of(q)};
  return q;
}

void Operands::settle(std::optional<DType> otherwise) {
  if (!dtype_) dtype_ = otherwise;
  for (int index = 0; index < count_ && !dtype_; ++index) {
    const DType own = to_dtype(call_.caller(), quantized_.at(index).dtype, "dtype");
    if (own != DType::float32) dtype_ = own;
  }
  if (!dtype_) dtype_ = device().kind == Device::Kind::cpu ? DType::float32 : DType::bfloat16;
  for (auto& [name, own, values] : std::span(quantized_).first(count_)) {
    values.dtype = dtype();
    call_.stand_for(name, values, /*lends_layout=*/false);
  }
}

void Operands::gradient(Name name, std::optional<Tensor>& tensor, Name primal) {
  Caller& caller = call_.caller();
  const bool is_needed = call_.argument(name) || caller.wants(call_.slot_of(name), true);
  if (is_needed && count_ > 0) {
    if (const Value weight = caller.weight_behind(call_.slot_of(primal))) {
      const std::string label = std::string(primal.text) + ".weight";
      call_.stand_for(primal, caller.view(weight, label.c_str(), Access::read, Elements::numbers),
                      /*lends_layout=*/true);
    }
  }
  call_.optional_output(name, tensor, /*by_default=*/true);
}

QuantizedCopies read_copies(Call& call, Name name) {
  const Value given = call.argument(name);
  if (!given) return {};
  Caller& caller = call.caller();
  const Pair pair = caller.pair(given, name.text, "a pair (rows, columns)");
  const auto read = [&](Value entry, const char* suffix) -> std::optional<Quantized> {
    if (!entry) return std::nullopt;
    const std::string label = std::string(name.text) + suffix;
    return read_quantized(caller, caller.parts(entry, label.c_str(), Access::write), label,
                          Access::write);
  };
  return {read(pair[0], ".rows"), read(pair[1], ".columns")};
}

}  // namespace instride::calls
