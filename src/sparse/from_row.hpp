// The rows of a tensor from one of them on, for work that goes a chunk of rows at a time.
#pragma once

#include "core/tensor.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {

template <int Rank>
Strided<Rank> from_row(Strided<Rank> view, int row) {
  if (view.present()) {
    view.data = static_cast<std::byte*>(view.data) + view.offset(row) * element_bytes(view.dtype);
  }
  return view;
}

inline Integers from_row(Integers vector, int row) {
  if (vector.data != nullptr) {
    vector.data =
        static_cast<const std::byte*>(vector.data) + row * vector.stride * (vector.wide ? 8 : 4);
  }
  return vector;
}

}  // namespace instride::sparse
