#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90::dequant {

template Status multiply<Float16, false>(const Work&, const Gemm&, const Launch&);

}  // namespace instride::gemm::sm90::dequant
