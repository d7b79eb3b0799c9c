// The few functions of the CUDA driver that its runtime has no equivalent of, or only a slower one.
#pragma once

#include <cuda.h>

#include <instride/core.hpp>

namespace instride {

struct Driver {
  decltype(cuGetErrorString)* error_string;
  decltype(cuDeviceGet)* device;
  decltype(cuDevicePrimaryCtxRetain)* retain_primary_context;
  decltype(cuDevicePrimaryCtxRelease)* release_primary_context;
  decltype(cuCtxGetDevice)* context_device;
  decltype(cuCtxGetId)* context_id;
  decltype(cuCtxPushCurrent)* push_context;
  decltype(cuCtxPopCurrent)* pop_context;
  decltype(cuTensorMapEncodeTiled)* encode_tensor_map;
  decltype(cuLaunchKernelEx)* launch_kernel;

  /// As `cuda_status`.
  Status status(CUresult result, const char* action) const;
};

/// Looked up on first use, so that the library loads where there is no driver. Only for use once
/// the runtime has found a GPU.
const Driver& driver();

}  // namespace instride
