// The CUDA runtime as the host code uses it. This header is the same in a build without CUDA.
#pragma once

#include <instride/core.hpp>

#include "core/launch.hpp"

namespace instride {

/// Asks the driver once in a process, and never for the CPU, whose facts are all 0.
Result<DeviceFacts> facts_of(Device device);

/// Makes `device` the thread's current CUDA device for a scope. Does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  const Status& status() const { return status_; }

 private:
  Status status_;
  std::optional<int> displaced_;
};

/// Queues a copy within `device`. On the CPU it is done at once.
Status copy_bytes(Device device, void* target, const void* source, std::size_t bytes,
                  Stream stream);

/// Names a scope in a profiler's timeline, through NVTX.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace instride
