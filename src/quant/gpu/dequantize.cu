// A block for each tile, with neighbouring threads on neighbouring elements of the result.
#include "device/launch.cuh"
#include "quant/decode.hpp"
#include "quant/gpu/steps.hpp"

namespace instride::quant::gpu {
namespace {

using namespace device;

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) dequantize_kernel(const __grid_constant__ Problem p) {
  const Tile tile = p.tile(static_cast<int>(blockIdx.x));
  const Range inner = p.lengthwise ? tile.positions : tile.lines;
  const Range outer = p.lengthwise ? tile.lines : tile.positions;
  const int i = inner.begin + static_cast<int>(threadIdx.x % kTile);
  if (i >= inner.end) return;
#pragma unroll 1
  for (int o = outer.begin + threadIdx.x / kTile; o < outer.end; o += kThreads / kTile) {
    const int line = p.lengthwise ? o : i, position = p.lengthwise ? i : o;
    const float value = dequantized(p, tile, line, position);
    const std::int64_t index = p.value_index(tile.stretch, line, position);
    if (p.dtype == DType::bfloat16) {
      static_cast<BFloat16*>(p.values.data)[index] = __float2bfloat16_rn(value);
    } else if (p.dtype == DType::float16) {
      static_cast<Float16*>(p.values.data)[index] = __float2half_rn(value);
    } else {
      static_cast<float*>(p.values.data)[index] = value;
    }
  }
}

}  // namespace

/// A call with no tile has no output, and never comes here.
Status dequantize(const Problem& problem, const Launch& launch) {
  if (problem.grouped) INSTRIDE_TRY(find_group_ends(problem, launch));
  return launch_kernel<dequantize_kernel>({dim3(problem.tiles), kThreads}, problem, launch);
}

}  // namespace instride::quant::gpu
