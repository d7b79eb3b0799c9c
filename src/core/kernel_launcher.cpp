#include "build_config.hpp"

#if INSTRIDE_WITH_CUDA
#include "core/cuda_status.hpp"
#include "core/driver.hpp"
#include "core/kernel_launcher.hpp"

namespace instride::device {

Status KernelLauncher::launch(const void* kernel, const Grid& grid, const void* params,
                              const Launch& launch) {
  std::atomic<std::uint64_t>& last = set_up_[launch.device.index % std::size(set_up_)];
  std::uint64_t state = last.load();
  if (state / 2 != launch.context_id + 1) {
    cudaFuncAttributes built{};
    cudaKernel_t handle = nullptr;
    INSTRIDE_TRY(cuda_status(cudaFuncGetAttributes(&built, kernel), "load a kernel"));
    INSTRIDE_TRY(cuda_status(cudaGetKernel(&handle, kernel), "load a kernel"));
    INSTRIDE_TRY(
        cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         grid.most_shared_bytes),
                    "reserve shared memory"));
    handle_ = handle;
    // Code built for Ampere has no means to wait, also when it runs on a later GPU.
    last = state = 2 * (launch.context_id + 1) + (built.ptxVersion >= 90 ? 1 : 0);
  }
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.overlap_previous && state % 2 == 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const CUlaunchConfig config{grid.blocks.x,
                              grid.blocks.y,
                              grid.blocks.z,
                              static_cast<unsigned>(grid.threads),
                              1,
                              1,
                              static_cast<unsigned>(grid.shared_bytes),
                              launch.stream,
                              attributes,
                              count};
  void* arguments[] = {const_cast<void*>(params)};
  return driver().status(
      driver().launch_kernel(&config, static_cast<CUfunction>(handle_.load()), arguments, nullptr),
      "launch a kernel");
}

}  // namespace instride::device
#endif
