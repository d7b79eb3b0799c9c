// `gemm_dequant`: the dequantising kernel for formats whose scales are a tensor of their own.
#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90 {

template <DType Type>
Status launch_dequant(const KernelCall& call, const Launch& launch) {
  return dequant::launch_gemm<ElementOf<Type>, kScaledKernel>(call.work, call.gemm, launch);
}

template Launcher launch_dequant<kCompiledType>;

}  // namespace instride::gemm::sm90
