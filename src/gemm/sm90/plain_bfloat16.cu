#include "gemm/sm90/plain_kernel.cuh"

namespace instride::gemm::sm90::plain {

template Status multiply<BFloat16>(const Work&, const Product&, const Launch&);

}  // namespace instride::gemm::sm90::plain
