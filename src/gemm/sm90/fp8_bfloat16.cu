#include "gemm/sm90/fp8/kernel.cuh"

namespace instride::gemm::sm90::fp8 {

template Status multiply<BFloat16>(const Work&, const Gemm&, const Launch&);

}  // namespace instride::gemm::sm90::fp8
