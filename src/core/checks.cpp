#include "core/checks.hpp"

#include <cmath>

namespace instride {

Status check_finite(const char* name, std::optional<float> value) {
  if (!value || std::isfinite(*value)) return {};
  return invalid_value(name, " is ", *value, "; it must be finite in float32");
}

Status check_rank(Argument argument, int rank, const char* axes) {
  if (argument.tensor == nullptr || argument.tensor->rank == rank) return {};
  return invalid_value(argument.name, " has shape ", shape_of(*argument.tensor),
                       "; it must have rank ", rank, ", ", axes);
}

Status check_tensor(Argument argument, std::initializer_list<DType> dtypes,
                    std::initializer_list<std::int64_t> shape, const char* axes) {
  if (argument.tensor == nullptr) return {};
  INSTRIDE_TRY(check_dtype(argument, dtypes));
  return check_shape(argument, shape, axes);
}

Status check_gradient(Argument gradient, Argument primal, const char* axes,
                      std::optional<DType> wider) {
  if (gradient.tensor == nullptr) return {};
  if (primal.tensor == nullptr) return without_primal(gradient, primal);
  const DType dtype = primal.tensor->dtype;
  INSTRIDE_TRY(check_dtype(gradient, {dtype, wider.value_or(dtype)}));
  return check_shape(gradient, shape_of(*primal.tensor), axes);
}

}  // namespace instride
