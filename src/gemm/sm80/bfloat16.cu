#include "gemm/host/engines.hpp"
#include "gemm/host/run.hpp"
#include "gemm/sm80/main_loop.cuh"

namespace instride::gemm::sm80 {

Status run_bfloat16(const Program& program, const Launch& launch) {
  return run_on_gpu(program, {tiling, multiply<device::BFloat16>, false}, launch);
}

}  // namespace instride::gemm::sm80
