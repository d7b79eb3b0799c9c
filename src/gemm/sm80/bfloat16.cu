#include "gemm/engines.hpp"
#include "gemm/gpu/run.hpp"
#include "gemm/sm80/kernel.cuh"

namespace instride::gemm::sm80 {

Status run_bfloat16(const Program& program, const Launch& launch) {
  return run_on_gpu(program, {tiling, multiply<device::BFloat16>, false}, launch);
}

}  // namespace instride::gemm::sm80
