// The dequantiser. A block takes a tile, with neighbouring threads on neighbouring parts of `out`.
//
// Its two paths share a kernel. Compiled alone, the loops over chunks are a tenth longer and spill.
#include "device/chunk.cuh"
#include "device/launch.cuh"
#include "quant/dequantize.hpp"
#include "quant/gpu/thread_tile.hpp"
#include "quant/launchers.hpp"

namespace instride::quant::gpu {
namespace {

using namespace device;

/// Any layout, an element at a time.
template <class Element>
INSTRIDE_DEVICE void by_elements(const Problem& p, const Tile& tile) {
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

/// A 16-byte chunk of a line at a time, whose elements share their scales.
template <class Element, class Traits>
INSTRIDE_DEVICE void by_chunks(const Problem& p, const Tile& tile) {
  constexpr int kCount = Chunk<Element>::kCount, kAcross = kTile / kCount;
  const int position = tile.positions.begin + threadIdx.x % kAcross * kCount;
  if (position >= tile.positions.end) return;
#pragma unroll 1
  for (int line = tile.lines.begin + threadIdx.x / kAcross; line < tile.lines.end;
       line += kThreads / kAcross) {
    typename Chunk<Element>::Values values;
    dequantize_in_block<Traits>({p, tile.segment, line, position}, kCount, values);
    Chunk<Element>::round(values).store_global_if(
        true,
        static_cast<Element*>(p.values.data) + p.values.index(tile.segment.matrix, line, position));
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 4)
    dequantize_kernel(const __grid_constant__ Problem p) {
  const Tile tile = p.tile(static_cast<int>(blockIdx.x));
  const Lines& values = p.values;
  if (p.grouped || values.along != 1 || p.data.along != 1 ||
      p.length % Chunk<Element>::kCount != 0 ||
      !is_aligned(values.data, (values.line | values.stack) * sizeof(Element), 16)) {
    return by_elements<Element>(p, tile);
  }
  with_format(p.format, [&]<class Traits>() { by_chunks<Element, Traits>(p, tile); });
}

}  // namespace

/// A call with no tile has no output, and never comes here.
Status dequantize(const Problem& problem, const Launch& launch) {
  if (problem.grouped) INSTRIDE_TRY(find_group_ends(problem, launch));
  const auto launch_for = [&]<class Element>() {
    return launch_kernel<dequantize_kernel<Element>>({dim3(problem.tiles), kThreads}, problem,
                                                     launch);
  };
  return problem.dtype == DType::float32 ? launch_for.operator()<float>()
                                         : with_element_type(problem.dtype, launch_for);
}

}  // namespace instride::quant::gpu
