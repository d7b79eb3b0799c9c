#include "gemm/engines.hpp"
#include "gemm/gpu/run.hpp"
#include "gemm/sm90/kernel.cuh"

namespace instride::gemm::sm90 {

Status run_float16(const Program& program, const Launch& launch) {
  return run_on_gpu(program, {tiling(launch.device), multiply<device::Float16>, true}, launch);
}

}  // namespace instride::gemm::sm90
