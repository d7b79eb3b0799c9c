#include "gemm/sm90/bf16/kernel.cuh"

namespace instride::gemm::sm90::plain {

template Status multiply<BFloat16>(const Work&, const Product&, const Launch&);

}  // namespace instride::gemm::sm90::plain
