#include "gemm/sm80/dequant/dequantizer.cuh"

namespace instride::gemm::sm80 {

template Status multiply_quantized<device::Float16>(const Work&, const Gemm&, const Launch&);

}  // namespace instride::gemm::sm80
