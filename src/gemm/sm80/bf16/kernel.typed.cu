// `gemm_16bit` on sm80: the main loop, with both operands copied by cp.async.
#include "gemm/sm80/main_loop.cuh"

namespace instride::gemm::sm80 {

template <class T>
__global__ void __launch_bounds__(kThreads) gemm_kernel(const __grid_constant__ Work work) {
  multiply_tile<T>(work, [&](const Tile& tile, Accumulator<64>(&acc)[4]) {
    const Loader<T> a(a_tile_of(work, tile)), b(b_tile_of(work, tile));
    main_loop<T>(acc, work, tile, tile.first_k, a, b);
    return work.epilogue.alpha;
  });
}

template <DType Type>
Status launch_16bit(const KernelCall& call, const Launch& launch) {
  using T = ElementOf<Type>;
  return launch_kernel<gemm_kernel<T>>(grid_of<T>(call.work), call.work, launch);
}

template Launcher launch_16bit<kCompiledType>;

}  // namespace instride::gemm::sm80
