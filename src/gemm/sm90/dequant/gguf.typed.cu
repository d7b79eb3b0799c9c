// `gemm_dequant_gguf`: the dequantising kernels for GGUF's formats.
#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90 {

template <DType Type>
Status launch_dequant_gguf(const KernelCall& call, const Launch& launch) {
  return quant::with_format(call.gemm.b_quant->problem.format, [&]<class Traits>() {
    // No other format comes here, and kernel 0 is compiled elsewhere.
    constexpr int kKernel = Traits::kIsGguf ? dequant::kKernelOf<Traits> : 1;
    return dequant::launch_gemm<ElementOf<Type>, kKernel>(call.work, call.gemm, launch);
  });
}

template Launcher launch_dequant_gguf<kCompiledType>;

}  // namespace instride::gemm::sm90
