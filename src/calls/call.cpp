#include "calls/call.hpp"

#include <algorithm>

#include "calls/views.hpp"

namespace instride::calls {
namespace {

bool is_dense(const Tensor& tensor) {
  std::array<std::pair<std::int64_t, std::int64_t>, Tensor::kMaxRank> axes;
  int count = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
    if (tensor.shape[axis] > 1) axes[count++] = {tensor.strides[axis], tensor.shape[axis]};
  }
  const auto end = axes.begin() + count;
  std::int64_t extent = 1;
  // Each extent is larger than the last, so no axis is found twice.
  for (int found = 0; found < count; ++found) {
    const auto next =
        std::find_if(axes.begin(), end, [&](const auto& axis) { return axis.first == extent; });
    if (next == end || __builtin_mul_overflow(extent, next->second, &extent)) return false;
  }
  return true;
}

}  // namespace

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
  const bool dense = is_dense(primal);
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
