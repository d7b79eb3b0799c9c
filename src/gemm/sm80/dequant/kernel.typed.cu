// `gemm_dequant` on sm80: the main loop, with one or both operands dequantised on their way to
// shared memory.
#include "gemm/sm80/dequant/dequantizer.cuh"

namespace instride::gemm::sm80 {

/// Its steps are flush with a group's start, as the blocks are.
template <class T>
__global__ void __launch_bounds__(kThreads)
    gemm_dequant_kernel(const __grid_constant__ DequantWork work) {
  multiply_tile<T>(work, [&](const Tile& tile, Accumulator<64>(&acc)[4]) INSTRIDE_INLINED {
    Dequantizer<T> a(work.a_quant, a_tile_of(work, tile)), b(work.b_quant, b_tile_of(work, tile));
    main_loop<T>(acc, work, tile, max(tile.first_k, 0), a, b);
    return b.scaled(a.scaled(work.epilogue.alpha));
  });
}

template <DType Type>
Status launch_dequant(const KernelCall& call, const Launch& launch) {
  using T = ElementOf<Type>;
  return launch_kernel<gemm_dequant_kernel<T>>(grid_of<T>(call.work),
                                               DequantWork(call.work, call.gemm), launch);
}

template Launcher launch_dequant<kCompiledType>;

}  // namespace instride::gemm::sm80
