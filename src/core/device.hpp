// The CUDA runtime as the host code uses it. This header is the same in a build without CUDA.
#pragma once

#include <instride/core.hpp>

#include "core/launch.hpp"

namespace instride {

/// Asks the driver once in a process, and never for the CPU, whose facts are all 0.
Result<DeviceFacts> facts_of(Device device);

/// Why no GPU can be used, if none can.
Status gpu_status();

/// Gives the thread a CUDA context on `device` for a scope: its current one if that is on `device`,
/// green or not, and else the device's primary one. Does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  const Status& status() const { return status_; }
  /// Differs from that of every other context that the process has had.
  std::uint64_t context_id() const { return context_id_; }

 private:
  Status enter(int index);

  Status status_;
  std::uint64_t context_id_ = 0;
  std::optional<int> borrowed_;  ///< The device whose primary context was pushed.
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
