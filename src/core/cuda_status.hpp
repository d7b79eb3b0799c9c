// Turns CUDA runtime errors into statuses.
#pragma once

#include <cuda_runtime_api.h>

#include <instride/core.hpp>

namespace instride {

/// `action` completes "CUDA failed to ...". A reported error is cleared, so the next call works.
inline Status cuda_status(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();
  return {Status::Code::device_error,
          std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(error)};
}

}  // namespace instride
