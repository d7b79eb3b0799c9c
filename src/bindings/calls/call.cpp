#include "bindings/calls/call.hpp"

#include "bindings/calls/views.hpp"
#include "core/layout.hpp"

namespace instride::calls {

const Tensor& Call::read(int slot, Elements elements) {
  const Value value = caller_.argument(slot);
  return inputs_.at(slot).emplace(caller_.view(value, name_of(slot), Access::read, elements));
}

void Call::optional_input(Name name, std::optional<Tensor>& tensor, Elements elements) {
  const int slot = slot_of(name);
  if (caller_.argument(slot)) tensor = read(slot, elements);
}

void Call::stand_for(Name input, const Tensor& tensor, bool lends_layout) {
  const int slot = slot_of(input);
  inputs_.at(slot) = tensor;
  without_layout_[slot] = !lends_layout;
}

void Call::output(Name name, Tensor& tensor, Elements elements) {
  const int slot = position_of(name, operation_.outputs);
  const Output& declared = operation_.outputs[slot];
  const std::optional<DType> asked =
      declared.dtype_option ? options_.optional_dtype(*declared.dtype_option) : std::nullopt;
  if (const Value value = caller_.argument(slot)) {
    tensor = caller_.view(value, name.text, Access::write, elements);
    if (asked && tensor.dtype != *asked) {
      fail(invalid_type(name.text, " has dtype ", tensor.dtype, ", but ",
                        declared.dtype_option->text, " is ", *asked));
    }
    return;
  }

  const bool is_gradient = declared.like && has(*declared.like);
  const int like_slot = is_gradient ? slot_of(*declared.like) : operation_.output_count();
  const Tensor& like = inputs_.at(like_slot).value();
  const bool keeps_layout = is_gradient && !without_layout_[like_slot] && dense_count(like);
  tensor = like;
  tensor.data = nullptr;
  if (!is_gradient) {
    const auto [shape, dtype] = declared.compact(*this);
    tensor = {.dtype = dtype.value_or(like.dtype), .device = like.device, .rank = shape.rank()};
    for (int axis = 0; axis < shape.rank(); ++axis) tensor.shape[axis] = shape[axis].value();
  }
  if (!keeps_layout) tensor = row_major(tensor);
  tensor.dtype = asked.value_or(tensor.dtype);
  const bool is_usual = tensor.dtype == like.dtype || tensor.dtype == DType::float32;
  pending_.at(slot) = {&tensor, like_slot, keeps_layout, !is_usual || tensor.rank == 0, elements};
}

void Call::optional_output(Name name, std::optional<Tensor>& tensor, bool by_default) {
  const int slot = position_of(name, operation_.outputs);
  const Output& declared = operation_.outputs[slot];
  const bool can_be_made = declared.compact != nullptr || (declared.like && has(*declared.like));
  if (caller_.argument(slot) || (can_be_made && caller_.wants(slot, by_default))) {
    output(name, tensor.emplace());
  }
}

Shape Call::operator[](Name input) const {
  Shape shape;
  for (const std::int64_t size : shape_of(inputs_.at(slot_of(input)).value()))
    shape.push_back(size);
  return shape;
}

}  // namespace instride::calls
