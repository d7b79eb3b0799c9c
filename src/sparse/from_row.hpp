// The rows of a tensor from one of them on, for work that goes a chunk of rows at a time.
#pragma once

#include "core/tensor.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {

inline Array from_row(Array array, int row) {
  if (array.present()) {
    array.data =
        static_cast<std::byte*>(array.data) + array.index(row) * element_bytes(array.dtype);
  }
  return array;
}

inline Integers from_row(Integers vector, int row) {
  if (vector.data != nullptr) {
    vector.data =
        static_cast<const std::byte*>(vector.data) + row * vector.stride * (vector.wide ? 8 : 4);
  }
  return vector;
}

}  // namespace instride::sparse
