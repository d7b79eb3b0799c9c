// A chunk of a line in global memory: one access where it is aligned and whole.
#pragma once

#include "cache/problem.hpp"
#include "device/chunk.cuh"

namespace instride::cache::gpu {

/// From column `first`, a multiple of the chunk's count. Columns from `size` on are 0.
template <class T>
INSTRIDE_DEVICE device::Chunk<T> load_chunk(const Array& array, Line line, int first, int size) {
  using Chunk = device::Chunk<T>;
  const T* start = line.in<const T>(array);
  if (array.aligned && first + Chunk::kCount <= size) return Chunk::load(start + first);
  return Chunk::gather(size - first, [&](int i) { return start + (first + i) * array.column; });
}

template <class T>
INSTRIDE_DEVICE void store_chunk(const device::Chunk<T>& chunk, const Array& array, Line line,
                                 int first, int size) {
  T* start = line.in<T>(array);
  if (array.aligned && first + device::Chunk<T>::kCount <= size) {
    chunk.store_global_if(true, start + first);
  } else {
    chunk.scatter(size - first, [&](int i) { return start + (first + i) * array.column; });
  }
}

}  // namespace instride::cache::gpu
