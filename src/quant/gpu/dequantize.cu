// The dequantisers. A block takes a tile, with neighbouring threads on neighbouring parts of `out`.
#include "device/chunk.cuh"
#include "quant/dequantize.hpp"
#include "quant/gpu/launch.cuh"
#include "quant/gpu/launchers.hpp"
#include "quant/gpu/thread_tile.hpp"

namespace instride::quant::gpu {
namespace {

using namespace device;

/// Any layout, an element at a time.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    dequantize_strided_kernel(const __grid_constant__ Problem p) {
  const Tile tile = p.tile(static_cast<int>(blockIdx.x));
  const Range inner = p.lengthwise ? tile.positions : tile.lines;
  const Range outer = p.lengthwise ? tile.lines : tile.positions;
  const int i = inner.begin + static_cast<int>(threadIdx.x % kTile);
  if (i >= inner.end) return;
#pragma unroll 1
  for (int o = outer.begin + threadIdx.x / kTile; o < outer.end; o += kThreads / kTile) {
    const int line = p.lengthwise ? o : i, position = p.lengthwise ? i : o;
    static_cast<Element*>(p.values.data)[p.value_index(tile.segment, line, position)] =
        static_cast<Element>(dequantized(p, tile, line, position));
  }
}

/// A 16-byte chunk of a line at a time, whose elements share their scale.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    dequantize_vectorized_kernel(const __grid_constant__ Problem p) {
  constexpr int kCount = Chunk<Element>::kCount, kAcross = kTile / kCount;
  const Tile tile = p.tile(static_cast<int>(blockIdx.x));
  const int position = tile.positions.begin + threadIdx.x % kAcross * kCount;
  if (position >= tile.positions.end) return;
  with_format(p.format, [&]<class Traits>() {
#pragma unroll 1
    for (int line = tile.lines.begin + threadIdx.x / kAcross; line < tile.lines.end;
         line += kThreads / kAcross) {
      typename Chunk<Element>::Values values;
      dequantize_in_block<Traits>({p, tile.segment, line, position}, values);
      if constexpr (Traits::kHasTensorScale) {
        for (float& value : values) value /= *p.tensor_scale;
      }
      Chunk<Element>::round(values).store_global_if(
          true, static_cast<Element*>(p.values.data) +
                    p.values.index(tile.segment.matrix, line, position));
    }
  });
}

}  // namespace

// A call with no tile has no output, and never comes to these.

Status dequantize_strided(const Problem& problem, const Launch& launch) {
  if (problem.grouped) INSTRIDE_TRY(find_group_ends(problem, launch));
  return with_value_type(problem.dtype, [&]<class Element>() {
    return launch_kernel<dequantize_strided_kernel<Element>>({dim3(problem.tiles), kThreads},
                                                             problem, launch);
  });
}

Status dequantize_vectorized(const Problem& problem, const Launch& launch) {
  return with_value_type(problem.dtype, [&]<class Element>() {
    return launch_kernel<dequantize_vectorized_kernel<Element>>({dim3(problem.tiles), kThreads},
                                                                problem, launch);
  });
}

}  // namespace instride::quant::gpu
