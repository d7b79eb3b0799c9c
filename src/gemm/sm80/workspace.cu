#include "gemm/host/engines.hpp"
#include "gemm/host/run.hpp"
#include "gemm/sm80/tiling.hpp"

namespace instride::gemm::sm80 {

std::size_t workspace_bytes(const Program& program, const DeviceFacts& device) {
  return gpu_workspace_bytes(program, tiling, device);
}

}  // namespace instride::gemm::sm80
