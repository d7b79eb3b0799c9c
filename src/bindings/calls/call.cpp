#include "bindings/calls/call.hpp"

#include "bindings/calls/views.hpp"
#include "core/layout.hpp"

namespace instride::calls {

NewTensor NewTensor::compact(Tensor prototype) {
  prototype.data = nullptr;
  return {row_major(prototype)};
}

NewTensor NewTensor::typed(const Tensor& prototype) {
  NewTensor result = compact(prototype);
  result.any_type = true;
  return result;
}

NewTensor NewTensor::like(int slot, const Tensor& primal) {
  const bool dense = dense_count(primal).has_value();
  NewTensor result{dense ? primal : row_major(primal), slot, dense};
  result.prototype.data = nullptr;
  return result;
}

void Call::output(int slot, Tensor& tensor, const NewTensor& otherwise) {
  if (given(slot)) {
    tensor = view(caller_.argument(slot), slot, Access::write);
  } else {
    tensor = otherwise.prototype;
    pending_.at(slot) = {&tensor, otherwise.like_slot, otherwise.keeps_layout, otherwise.any_type};
  }
}

void Call::gradient(int slot, std::optional<Tensor>& tensor, int primal_slot,
                    const std::optional<Tensor>& primal, bool by_default) {
  if (primal && wants(slot, by_default)) {
    output(slot, tensor.emplace(), NewTensor::like(primal_slot, *primal));
  } else {
    tensor = optional_output(slot);
  }
}

std::optional<Tensor> Call::optional_output(int slot) {
  if (!given(slot)) return std::nullopt;
  return view(caller_.argument(slot), slot, Access::write);
}

}  // namespace instride::calls
