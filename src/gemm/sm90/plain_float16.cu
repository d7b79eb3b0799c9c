#include "gemm/sm90/bf16/kernel.cuh"

namespace instride::gemm::sm90::plain {

template Status multiply<Float16>(const Work&, const Product&, const Launch&);

}  // namespace instride::gemm::sm90::plain
