#include "bindings/calls/factors.hpp"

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
  const std::optional<Tensor> data = buffer(parts.data, ".data", access, Elements::codes);
  if (!data) fail_wrong_type(caller, (name + ".data").c_str(), "a tensor", parts.data);
  q.data = *data;
  q.scales = buffer(parts.scales, ".scales", access, Elements::codes);
  q.tensor_scale = buffer(parts.tensor_scale, ".tensor_scale", Access::read, Elements::numbers);
  q.offsets = buffer(parts.offsets, ".offsets", Access::read, Elements::numbers);
  return q;
}

}  // namespace

Tensor values_of(const Quantized& q, DType dtype) {
  Tensor values = q.data;
  values.dtype = dtype;
  if (values.rank >= 2) {
    const bool in_range = q.length >= 0 && q.length <= quant::kMaxSize;
    values.shape[values.rank + quant::along_axis(q)] = in_range ? q.length : 0;
  }
  return NewTensor::compact(values).prototype;
}

Factor Factors::read(int slot, Depth depth) {
  Caller& caller = call_.caller();
  const std::optional<Value> quantized = caller.quantized_factor(slot, depth);
  const int index = count_++;
  if (!quantized) {
    const Tensor tensor = call_.input(slot);
    if (index == 0) device_ = tensor.device;
    if (!dtype_) dtype_ = tensor.dtype;
    return tensor;
  }
  const QuantizedParts parts = caller.parts(*quantized, call_.name_of(slot), Access::read);
  const Quantized q = read_quantized(caller, parts, call_.name_of(slot), Access::read);
  if (index == 0) device_ = q.data.device;
  dtypes_.at(index) = parts.dtype;
  return q;
}

void Factors::settle(std::optional<DType> otherwise) {
  if (!dtype_) dtype_ = otherwise;
  for (int index = 0; index < count_ && !dtype_; ++index) {
    const DType own = to_dtype(call_.caller(), dtypes_.at(index), "dtype");
    if (own != DType::float32) dtype_ = own;
  }
  if (!dtype_) dtype_ = device_.kind == Device::Kind::cpu ? DType::float32 : DType::bfloat16;
}

Tensor Factors::values(const Factor& factor) const {
  const auto* q = std::get_if<Quantized>(&factor);
  return q != nullptr ? values_of(*q, dtype()) : std::get<Tensor>(factor);
}

void Factors::gradient(int slot, std::optional<Tensor>& tensor, int primal_slot,
                       const Factor& primal) {
  if (const auto* plain = std::get_if<Tensor>(&primal)) {
    return call_.gradient(slot, tensor, primal_slot, *plain, true);
  }
  if (!call_.wants(slot, true)) return;
  const Value weight = call_.caller().weight_behind(primal_slot);
  if (!weight) return call_.output(slot, tensor.emplace(), {values(primal), primal_slot});
  const std::string name = std::string(call_.name_of(primal_slot)) + ".weight";
  const Tensor view = call_.caller().view(weight, name.c_str(), Access::read, Elements::numbers);
  call_.output(slot, tensor.emplace(), NewTensor::like(primal_slot, view));
}

QuantizedCopies read_copies(Call& call, int slot) {
  if (!call.given(slot)) return {};
  Caller& caller = call.caller();
  const Pair pair =
      caller.pair(caller.argument(slot), call.name_of(slot), "a pair (rows, columns)");
  const auto read = [&](Value entry, const char* suffix) -> std::optional<Quantized> {
    if (!entry) return std::nullopt;
    const std::string name = std::string(call.name_of(slot)) + suffix;
    return read_quantized(caller, caller.parts(entry, name.c_str(), Access::write), name,
                          Access::write);
  };
  return {read(pair[0], ".rows"), read(pair[1], ".columns")};
}

}  // namespace instride::calls
