#include "factors.hpp"

#include "options.hpp"
#include "quant/validate.hpp"

namespace instride::python {
namespace {

/// The two classes, and the names of their members, which would otherwise be made at each use.
struct Known {
  nb::handle quantized_class, weight_class;
  nb::handle data, scales, tensor_scale, offsets, format, axis, length, scale_layout, dtype;
  nb::handle weight, forward, backward;
};

/// Made on first use, since the classes' module imports this one, and never released.
const Known& known() {
  static Known found;
  if (!found.quantized_class.is_valid()) {
    const nb::object module = nb::module_::import_("instride._quant");
    const auto type = [&](const char* name) { return nb::getattr(module, name).release(); };
    const auto word = [](const char* text) {
      PyObject* interned = PyUnicode_InternFromString(text);
      if (interned == nullptr) throw nb::python_error();
      return nb::handle(interned);
    };
    found = {type("Quantized"),    type("QuantizedWeight"), word("data"),   word("scales"),
             word("tensor_scale"), word("offsets"),         word("format"), word("_axis"),
             word("_length"),      word("scale_layout"),    word("dtype"),  word("weight"),
             word("forward"),      word("backward")};
  }
  return found;
}

bool is_a(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

/// With `Access::write`, its data and scales are noted as written.
Quantized read_quantized(Invocation& call, nb::handle object, const std::string& name,
                         Access access) {
  if (!is_a(object, known().quantized_class)) raise_wrong_type(name.c_str(), "a Quantized", object);
  Call& framework = call.framework_call();
  const auto buffer = [&](nb::handle member, const char* suffix, Access use, Elements elements) {
    const nb::object tensor = object.attr(member);
    if (tensor.is_none()) return std::optional<Tensor>();
    if (use == Access::write) call.will_write(tensor);
    return std::optional(
        framework.view(framework.keep(tensor), (name + suffix).c_str(), use, elements));
  };
  Quantized q = to_blocks(object.attr(known().format), object.attr(known().axis),
                          object.attr(known().length), object.attr(known().scale_layout));
  const std::optional<Tensor> data = buffer(known().data, ".data", access, Elements::codes);
  if (!data) raise_wrong_type((name + ".data").c_str(), "a tensor", nb::none());
  q.data = *data;
  q.scales = buffer(known().scales, ".scales", access, Elements::codes);
  q.tensor_scale = buffer(known().tensor_scale, ".tensor_scale", Access::read, Elements::numbers);
  q.offsets = buffer(known().offsets, ".offsets", Access::read, Elements::numbers);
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
  nb::object object = nb::borrow(call_.object(slot));
  const bool is_plain = call_.framework_call().is_tensor(object);
  const bool is_weight = !is_plain && is_a(object, known().weight_class);
  const int index = count_++;
  if (is_plain || (!is_weight && !is_a(object, known().quantized_class))) {
    const Tensor tensor = call_.input(slot);
    if (index == 0) device_ = tensor.device;
    if (!dtype_) dtype_ = tensor.dtype;
    return tensor;
  }
  if (is_weight) {
    const bool backward = depth == Depth::last && !object.attr(known().backward).is_none();
    object = nb::getattr(object, backward ? known().backward : known().forward);
  }
  const Quantized q = read_quantized(call_, object, call_.name_of(slot), Access::read);
  if (index == 0) device_ = q.data.device;
  call_.stand_in(slot, object.attr(known().data));
  quantized_.at(index) = object;
  return q;
}

void Factors::settle(std::optional<DType> otherwise) {
  if (!dtype_) dtype_ = otherwise;
  for (int index = 0; index < count_ && !dtype_; ++index) {
    const DType own =
        call_.framework_call().dtype(quantized_.at(index).attr(known().dtype), "dtype");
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
  const nb::handle object = call_.object(primal_slot);
  nb::object weight = nb::none();
  if (is_a(object, known().weight_class)) weight = object.attr(known().weight);
  if (weight.is_none()) return call_.output(slot, tensor.emplace(), {values(primal), primal_slot});
  const std::string name = std::string(call_.name_of(primal_slot)) + ".weight";
  const Tensor view = call_.framework_call().view(weight, name.c_str());
  call_.stand_in(primal_slot, weight);
  call_.output(slot, tensor.emplace(), NewTensor::like(primal_slot, view));
}

QuantizedCopies read_copies(Invocation& call, int slot) {
  if (!call.given(slot)) return {};
  const nb::handle pair = call.object(slot);
  const char* name = call.name_of(slot);
  check_pair(pair, name, "a pair (rows, columns)");
  const auto read = [&](int index, const char* suffix) -> std::optional<Quantized> {
    const nb::object entry = pair[index];
    if (entry.is_none()) return std::nullopt;
    return read_quantized(call, entry, std::string(name) + suffix, Access::write);
  };
  return {read(0, ".rows"), read(1, ".columns")};
}

}  // namespace instride::python
