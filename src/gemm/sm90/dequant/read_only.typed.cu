// `gemm_dequant_int` and `gemm_dequant_gguf`: the dequantising kernels for formats that can only be
// read.
#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90 {

template <DType Type>
Status launch_dequant_read_only(const KernelCall& call, const Launch& launch) {
  return quant::with_format(call.gemm.b_quant->problem.format, [&]<class Traits>() {
    // No format that can be made comes here, and their kernel is compiled elsewhere.
    constexpr int kKernel = Traits::kCanQuantize ? kIntegerKernel : dequant::kKernelOf<Traits>;
    return dequant::launch_gemm<ElementOf<Type>, kKernel>(call.work, call.gemm, launch);
  });
}

template Launcher launch_dequant_read_only<kCompiledType>;

}  // namespace instride::gemm::sm90
