#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90::dequant {

template Status multiply<BFloat16, true>(const Work&, const Gemm&, const Launch&);

}  // namespace instride::gemm::sm90::dequant
