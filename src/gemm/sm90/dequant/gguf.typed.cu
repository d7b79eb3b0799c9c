// `gemm_dequant_gguf`: the dequantising kernel for GGUF's formats.
#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90 {

template <DType Type>
Status launch_dequant_gguf(const KernelCall& call, const Launch& launch) {
  return dequant::launch_gemm<ElementOf<Type>, true>(call.work, call.gemm, launch);
}

template Launcher launch_dequant_gguf<kCompiledType>;

}  // namespace instride::gemm::sm90
