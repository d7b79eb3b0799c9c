// What an engine is told about where to run.
#pragma once

#include <instride/core.hpp>

#include "core/try.hpp"

namespace instride {

struct DeviceFacts {
  int index = 0;
  int compute_capability = 0;  ///< 90 for 9.0.
  int sm_count = 0;
  int l2_bytes = 0;
  int shared_bytes = 0;  ///< Of an SM. Each block takes 1 KB of it beside its own.
};

/// For a GPU engine `device` is already the current device.
struct Launch {
  DeviceFacts device;
  void* workspace = nullptr;
  Stream stream = nullptr;
  std::uint64_t context_id = 0;   ///< Of the current CUDA context.
  DType dtype = DType::bfloat16;  ///< The plan's.
};

}  // namespace instride
