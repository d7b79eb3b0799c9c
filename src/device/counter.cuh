// Counters through which the blocks of one Hopper kernel hand each other work and results.
#pragma once

#include "device/numeric.cuh"

namespace instride::device {

/// Orders no other access.
INSTRIDE_DEVICE int read_counter(const int* counter) {
  return *static_cast<const volatile int*>(counter);
}

/// What those who counted wrote before is then visible.
INSTRIDE_DEVICE int acquire_counter(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

/// Adds one, and gives the whole warp the count before that.
INSTRIDE_DEVICE int warp_claim(int* counter) {
  return __shfl_sync(kWholeWarp, lane_index() == 0 ? atomicAdd(counter, 1) : 0, 0);
}

/// Adds one, after the writes to global memory that this thread has made or has waited for.
INSTRIDE_DEVICE void count_after_writes(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// The same once for a warp, whose writes TMA may then add to.
INSTRIDE_DEVICE void warp_count_after_writes(int* counter) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
  __syncwarp();
  if (lane_index() == 0) count_after_writes(counter);
  __syncwarp();
}

}  // namespace instride::device
