#include "core/tensor.hpp"

#include <cstdlib>

namespace instride {
namespace {

bool span_is_within_limit(const Tensor& tensor) {
  const std::int64_t limit = kMaxSpanBytes / element_bytes(tensor.dtype);
  std::int64_t span = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &reach) ||
        reach > limit || reach < -limit) {
      return false;
    }
    span += std::abs(reach);
  }
  return span <= limit;
}

}  // namespace

Tensor Tensor::compact(const void* data, DType dtype, Device device,
                       std::initializer_list<std::int64_t> shape) {
  // A rank or a size past its limit is kept as it is, for the operation to refuse.
  Tensor tensor{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::uint64_t stride = 1;
  for (int axis = std::min(tensor.rank, kMaxRank) - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape.begin()[axis];
    tensor.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(tensor.shape[axis]);
  }
  return tensor;
}

Status check_view(Argument argument, Device device) {
  if (argument.tensor == nullptr) return {};
  const Tensor& tensor = *argument.tensor;
  const char* name = argument.name;
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) {
    return invalid_value(name, " has rank ", tensor.rank, "; a rank lies between 0 and ",
                         Tensor::kMaxRank);
  }
  const int bytes = element_bytes(tensor.dtype);
  if (bytes == 0) {
    return invalid_type(name, " has dtype ", static_cast<int>(tensor.dtype), ", which is no DType");
  }
  if (tensor.device != device) {
    return invalid_value(name, " is on ", tensor.device, "; every tensor must be on the call's ",
                         "device, ", device);
  }
  for (const std::int64_t size : shape_of(tensor)) {
    if (size < 0) {
      return invalid_value(name, " has shape ", shape_of(tensor), "; no size may be negative");
    }
  }
  if (is_empty(tensor)) return {};
  if (!span_is_within_limit(tensor)) {
    return invalid_value(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
                         "; a tensor may span at most ", kMaxSpanBytes, " bytes");
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(tensor.data) & (bytes - 1U)) {
    return invalid_value(name, " is misaligned: its address is ", excess, " past a multiple of ",
                         bytes, ", the size of one ", tensor.dtype);
  }
  return {};
}

Status check_has_data(Argument argument) {
  const Tensor* tensor = argument.tensor;
  if (tensor == nullptr || tensor->data != nullptr || is_empty(*tensor)) return {};
  return invalid_value(
      argument.name, " has shape ", shape_of(*tensor),
      " and null data, as when its storage was freed; only an empty tensor may have none");
}

Status check_dtype(Argument argument, std::initializer_list<DType> allowed) {
  if (argument.tensor == nullptr) return {};
  const DType dtype = argument.tensor->dtype;
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return {};
  std::vector<DType> distinct(allowed);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  return invalid_type(argument.name, " has dtype ", dtype, "; it must be ",
                      listed(distinct, " or "));
}

Status check_floating(const char* name, DType dtype) {
  if (dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float32) return {};
  return invalid_type(name, " has dtype ", dtype, "; it must be bfloat16, float16 or float32");
}

Status check_shape(Argument argument, Sizes expected, const char* axes) {
  if (argument.tensor == nullptr) return {};
  const Sizes shape = shape_of(*argument.tensor);
  if (std::equal(shape.begin(), shape.end(), expected.begin(), expected.end())) return {};
  return invalid_value(argument.name, " has shape ", shape, "; it must be ", axes, " = ", expected);
}

Status check_broadcast(Argument argument, Sizes target, const char* axes) {
  if (argument.tensor == nullptr) return {};
  const Sizes shape = shape_of(*argument.tensor);
  const auto fits = [](std::int64_t size, std::int64_t full) { return size == 1 || size == full; };
  if (shape.size() <= target.size() &&
      std::equal(shape.rbegin(), shape.rend(), target.rbegin(), fits)) {
    return {};
  }
  return invalid_value(argument.name, " has shape ", shape, "; it must broadcast to ", axes, " = ",
                       target);
}

Status check_workspace(Workspace workspace, std::size_t needed_bytes) {
  if (workspace.bytes < needed_bytes) {
    return invalid_value("workspace has ", workspace.bytes, " bytes; this call needs ",
                         needed_bytes);
  }
  if (workspace.bytes == 0) return {};
  if (workspace.data == nullptr) {
    return invalid_value("workspace has ", workspace.bytes, " bytes and null data");
  }
  if (workspace.bytes > kMaxSpanBytes) {
    return invalid_value("workspace has ", workspace.bytes, " bytes; the limit is ", kMaxSpanBytes);
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(workspace.data) % kWorkspaceAlignment) {
    return invalid_value("workspace is misaligned: its address is ", excess, " past a multiple of ",
                         kWorkspaceAlignment);
  }
  return {};
}

Tensor view_of(Workspace workspace) {
  return Tensor::compact(workspace.data, DType::boolean, {},
                         {static_cast<std::int64_t>(workspace.bytes)});
}

}  // namespace instride
