// Running totals over a block's threads.
#pragma once

#include "core/portable.hpp"
#include "device/numeric.cuh"

namespace instride::device {

struct Sum {
  INSTRIDE_DEVICE int operator()(int a, int b) const { return a + b; }
};

struct Maximum {
  INSTRIDE_DEVICE int operator()(int a, int b) const { return max(a, b); }
};

/// Scans numbers that are not negative, one block's worth after another. Every thread of the block
/// makes each call.
template <class Combine>
class BlockScan {
 public:
  struct Shared {
    int warp_totals[32];
  };

  /// Without and with the thread's own number.
  struct Totals {
    int before, through;
  };

  INSTRIDE_DEVICE explicit BlockScan(Shared& shared) : shared_(shared) {}

  INSTRIDE_DEVICE Totals operator()(int value) {
    const Combine combine;
    const int lane = lane_index();
    const unsigned warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const Totals own = warp_scan(value);
    __syncthreads();
    if (lane == 31) shared_.warp_totals[warp] = own.through;
    __syncthreads();
    const Totals all = warp_scan(lane < warps ? shared_.warp_totals[lane] : 0);
    const int earlier = combine(total_, __shfl_sync(kWholeWarp, all.before, warp));
    total_ = combine(total_, __shfl_sync(kWholeWarp, all.through, 31));
    return {combine(earlier, own.before), combine(earlier, own.through)};
  }

  /// Over one warp's lanes alone.
  static INSTRIDE_DEVICE Totals warp_scan(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(kWholeWarp, value, distance);
      if (lane_index() >= distance) value = Combine{}(other, value);
    }
    const int before = __shfl_up_sync(kWholeWarp, value, 1);
    return {lane_index() == 0 ? 0 : before, value};
  }

 private:
  Shared& shared_;
  int total_ = 0;
};

}  // namespace instride::device
