#include "build_config.hpp"

#if INSTRIDE_WITH_CUDA
#include <dlfcn.h>

#include "core/driver.hpp"

namespace instride {

Status Driver::status(CUresult result, const char* action) const {
  if (result == CUDA_SUCCESS) return {};
  const char* reason = nullptr;
  error_string(result, &reason);
  return {Status::Code::device_error, std::string("CUDA failed to ") + action + ": " +
                                          (reason != nullptr ? reason : std::to_string(result))};
}

const Driver& driver() {
  static const Driver functions = [] {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    Driver d{};
    const auto find = [library]<class Function>(Function*& function, const char* symbol) {
      function = reinterpret_cast<Function*>(dlsym(library, symbol));
    };
    find(d.error_string, "cuGetErrorString");
    find(d.device, "cuDeviceGet");
    find(d.retain_primary_context, "cuDevicePrimaryCtxRetain");
    find(d.release_primary_context, "cuDevicePrimaryCtxRelease_v2");
    find(d.context_device, "cuCtxGetDevice");
    find(d.context_id, "cuCtxGetId");
    find(d.push_context, "cuCtxPushCurrent_v2");
    find(d.pop_context, "cuCtxPopCurrent_v2");
    find(d.encode_tensor_map, "cuTensorMapEncodeTiled");
    find(d.launch_kernel, "cuLaunchKernelEx");
    return d;
  }();
  return functions;
}

}  // namespace instride
#endif
