// The wgmma of one step of K in Hopper's 16-bit GEMM kernels.
#pragma once

#include "device/wgmma.cuh"

namespace instride::gemm::sm90 {

/// Starts two MMAs, slice by slice: d[i] = a[i] * b[i], or adds that, in the first `N0` and `N1`
/// columns. Each b is a run of Tile64 with that much of N in all, and each a is a Tile64 or a
/// Fragment. It takes `Slices` of K, from the start of a and from slice `First` of b.
template <int N0, int N1, bool MMajorA, bool NMajorB, class T, int First = 0, int Slices = 4,
          class A, int Columns>
INSTRIDE_DEVICE void start_k_step(device::Accumulator<Columns> (&d)[2], const A* const (&a)[2],
                                  const device::Tile64<T>* const (&b)[2], bool add) {
  using namespace device;
  // In a cluster an address also holds its block's rank, where a descriptor has the panels'
  // distance.
  const std::uint32_t rank_bits = NMajorB ? b[0]->address() >> 18 << 14 : 0;
  wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < Slices; ++slice) {
    const auto issue = [&]<int Index, int Width>() {
      auto& columns = d[Index].template first_columns<Width>();
      auto right = operand_of<(NMajorB ? Major::mn : Major::k)>(*b[Index]);
      right.descriptor -= rank_bits;
      if constexpr (std::is_same_v<A, Tile64<T>>) {
        const auto left = operand_of<(MMajorA ? Major::mn : Major::k)>(*a[Index]);
        wgmma<1>(columns, left, right, add || slice > 0, slice, First + slice);
      } else {
        wgmma<1>(columns, *a[Index], right, add || slice > 0, slice, First + slice);
      }
    };
    issue.template operator()<0, N0>();
    if constexpr (N1 > 0) issue.template operator()<1, N1>();
  }
  wgmma_commit();
}

}  // namespace instride::gemm::sm90
