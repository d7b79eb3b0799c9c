// The fixed point of a deterministic backward.
#pragma once

#include "sparse/gpu/backward.cuh"
#include "sparse/gpu/sums.cuh"

namespace instride::sparse {

/// The eight elements from `column` of one head of one row, in any layout.
template <class T>
INSTRIDE_DEVICE device::Chunk<T> read_chunk(const Array& array, int row, int head, int column) {
  const T* first = array.at<const T>(row, head, column);
  if (array.has_aligned_rows()) return device::Chunk<T>::load(first);
  return device::Chunk<T>::gather(8, [&](int i) { return first + i * array.column; });
}

/// Sets the bound of cleared `maxima`, once the statistics are there. `named` is scratch, a cleared
/// byte for each key. There are rows and heads.
Status bound_dkv(const BackwardWork& work, Maxima* maxima, bool* named, const Launch& launch);

}  // namespace instride::sparse
