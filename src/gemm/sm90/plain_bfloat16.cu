#include "gemm/sm90/bf16/kernel.cuh"

namespace instride::gemm::sm90::bf16 {

template Status multiply<BFloat16>(const Work&, const Gemm&, const Launch&);

}  // namespace instride::gemm::sm90::bf16
