#include "gemm/sm90/dequant/kernel.cuh"

namespace instride::gemm::sm90::expanding {

template Status multiply<Float16, true>(const Work&, const Product&, const Launch&);

}  // namespace instride::gemm::sm90::expanding
