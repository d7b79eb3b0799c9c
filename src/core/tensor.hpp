// Facts about a tensor view, and the checks that every operation makes on its arguments.
#pragma once

#include <algorithm>
#include <instride/core.hpp>

#include "core/text.hpp"

namespace instride {

/// No tensor spans more bytes, so sums of a few offsets fit an int64.
inline constexpr std::int64_t kMaxSpanBytes = std::int64_t{1} << 56;

inline constexpr std::size_t kWorkspaceAlignment = 16;

/// 0 for a value that is no DType.
constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8:
      return 1;
    case DType::bfloat16:
    case DType::float16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      return 8;
  }
  return 0;
}

inline Sizes shape_of(const Tensor& tensor) { return Sizes(tensor.shape).first(tensor.rank); }
inline Sizes strides_of(const Tensor& tensor) { return Sizes(tensor.strides).first(tensor.rank); }

inline bool is_empty(const Tensor& tensor) {
  const Sizes shape = shape_of(tensor);
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

/// The size of an axis counted from the last, which is -1. As in broadcasting, an axis before the
/// first has size 1.
inline std::int64_t size_at(const Tensor& tensor, int axis) {
  return tensor.rank + axis < 0 ? 1 : tensor.shape[tensor.rank + axis];
}

/// The stride of that axis, or 0 when it has no second element to reach.
inline std::int64_t stride_at(const Tensor& tensor, int axis) {
  return size_at(tensor, axis) <= 1 ? 0 : tensor.strides[tensor.rank + axis];
}

/// Engines take null for absent. A tensor that has no memory gets this address, which is aligned
/// for every engine and never touched, so that it counts in the choice of engine and the workspace.
inline void* stand_in() {
  alignas(128) static std::int64_t nothing = 0;
  return &nothing;
}

inline void* data_of(const Tensor& tensor) {
  return tensor.data != nullptr ? tensor.data : stand_in();
}

/// A tensor under the name that its caller knows it by. It is null when optional and absent.
struct Argument {
  Argument(const char* name, const Tensor* tensor) : name(name), tensor(tensor) {}
  Argument(const char* name, const Tensor& tensor) : name(name), tensor(&tensor) {}
  Argument(const char* name, const std::optional<Tensor>& tensor)
      : name(name), tensor(tensor ? &*tensor : nullptr) {}

  const char* name;
  const Tensor* tensor;
};

// Each check passes on an absent argument.

/// That the view is well formed and on `device`. Every other function here relies on it.
Status check_view(Argument argument, Device device);

/// That a view with elements has memory behind it.
Status check_has_data(Argument argument);

Status check_dtype(Argument argument, std::initializer_list<DType> allowed);

/// That operations compute in `dtype`, the type of the tensor `name`.
Status check_floating(const char* name, DType dtype);

/// The error for a gradient that is given without the tensor that it is the gradient of.
inline Status without_primal(Argument gradient, Argument primal) {
  return invalid_value(gradient.name, " is given without ", primal.name);
}

/// `things` is what is counted, as in "rows".
inline Status check_count(const char* name, std::int64_t count, const char* things,
                          std::int64_t limit) {
  if (count <= limit) return {};
  return unsupported(name, " has ", count, " ", things, "; the limit is ", limit);
}

/// `axes` says what the sizes mean, as in "(batch, heads)".
Status check_shape(Argument argument, Sizes expected, const char* axes);

inline Status check_shape(Argument argument, std::initializer_list<std::int64_t> expected,
                          const char* axes) {
  return check_shape(argument, Sizes(expected.begin(), expected.size()), axes);
}

/// That the argument broadcasts to `target`.
Status check_broadcast(Argument argument, Sizes target, const char* axes);

Status check_workspace(Workspace workspace, std::size_t needed_bytes);

/// The workspace as a vector of bytes, for overlap checks.
Tensor view_of(Workspace workspace);

}  // namespace instride
