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

/// A signal from one thread to one other, in a workspace that no kernel has cleared. It is raised
/// by a 64-bit pattern made from its address, and lowered before the kernel ends, so no memory
/// holds that pattern at any other time.
class Flag {
 public:
  /// After the writes that this thread has made or has waited for.
  INSTRIDE_DEVICE void raise() {
    asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(&word_), "l"(pattern()) : "memory");
  }

  /// The raiser must be in a block of a lower number, which the GPU has already started.
  INSTRIDE_DEVICE void wait_and_lower() {
    std::uint64_t seen;
    do {
      asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(&word_) : "memory");
    } while (seen != pattern());
    word_ = 0;
  }

 private:
  INSTRIDE_DEVICE std::uint64_t pattern() const {
    return reinterpret_cast<std::uintptr_t>(&word_) ^ 0xc6a4'93f1'5bd2'e87dULL;
  }

  std::uint64_t word_;
};

}  // namespace instride::device
