// A chunk of a head in global memory: one access where it is aligned and whole.
#pragma once

#include "cache/common/problem.hpp"
#include "device/chunk.cuh"

namespace instride::cache::gpu {

/// The address of each element from column `first` on. A loop would otherwise keep them all.
template <class T>
INSTRIDE_DEVICE auto addresses(T* head, const Array& array, int first) {
  const std::int64_t stride = device::unhoisted(array.stride[kColumn]);
  return [start = head + first * stride, stride](int i) { return start + i * stride; };
}

/// From column `first`, a multiple of the chunk's count. Columns from `size` on are 0.
/// `Aligned` promises that every chunk is aligned and whole.
template <class T, bool Aligned = false>
INSTRIDE_DEVICE device::Chunk<T> load_chunk(const Array& array, HeadRow at, int first, int size) {
  using Chunk = device::Chunk<T>;
  const T* start = at.in<const T>(array);
  if (Aligned || (array.aligned && first + Chunk::kCount <= size))
    return Chunk::load(start + first);
  return Chunk::gather(size - first, addresses(start, array, first));
}

template <class T, bool Aligned = false>
INSTRIDE_DEVICE void store_chunk(const device::Chunk<T>& chunk, const Array& array, HeadRow at,
                                 int first, int size) {
  T* start = at.in<T>(array);
  if (Aligned || (array.aligned && first + device::Chunk<T>::kCount <= size)) {
    chunk.store_global_if(true, start + first);
  } else {
    chunk.scatter(size - first, addresses(start, array, first));
  }
}

}  // namespace instride::cache::gpu
