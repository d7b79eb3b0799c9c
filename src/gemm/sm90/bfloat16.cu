#include "gemm/engines.hpp"
#include "gemm/gpu/run.hpp"
#include "gemm/sm90/kernel.cuh"

namespace instride::gemm::sm90 {

Status run_bfloat16(const Program& program, const Launch& launch) {
  return run_on_gpu(program, {tiling(launch.device), multiply<device::BFloat16>, true}, launch);
}

}  // namespace instride::gemm::sm90
