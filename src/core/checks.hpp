// Checks that several families build from those of tensor.hpp. Each passes on an absent argument.
#pragma once

#include "core/tensor.hpp"

namespace instride {

Status check_finite(const char* name, std::optional<float> value);

// In these, `axes` is as in `check_shape`.

Status check_rank(Argument argument, int rank, const char* axes);

/// Its type, and then its shape.
Status check_tensor(Argument argument, std::initializer_list<DType> dtypes,
                    std::initializer_list<std::int64_t> shape, const char* axes);

/// That `gradient` has the shape of `primal`, which is known to be valid, and its type or `wider`.
Status check_gradient(Argument gradient, Argument primal, const char* axes,
                      std::optional<DType> wider = {});

}  // namespace instride
