// Launches a CUDA kernel, and sets it up once in each context.
#pragma once

#include <vector_types.h>

#include <atomic>

#include "core/launch.hpp"

namespace instride::device {

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  /// If built for Hopper or later: start once the previous kernel has called `release_next_kernel`.
  /// The kernel must then call `wait_for_previous_kernel`, also if it needs none of that kernel's
  /// results.
  bool overlap_previous = false;
  int cluster = 1;  ///< Hopper and later: the blocks along x that run together.
  int most_shared_bytes = shared_bytes;  ///< Of any launch of this kernel on this device.
};

/// There is one for each kernel.
class KernelLauncher {
 public:
  /// `params` is the kernel's one argument.
  Status launch(const void* kernel, const Grid& grid, const void* params, const Launch& launch);

 private:
  /// For each device, the context in which the kernel was last set up, and in bit 0 whether it can
  /// overlap.
  std::atomic<std::uint64_t> set_up_[64] = {};
  std::atomic<void*> handle_ = nullptr;  ///< The driver's, which holds in every context.
};

}  // namespace instride::device
