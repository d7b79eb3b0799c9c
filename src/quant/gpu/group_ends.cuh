// Turns offsets into the groups' ends, by all of one block's threads.
#pragma once

#include "device/scan.cuh"
#include "quant/problem.hpp"

namespace instride::quant::gpu {

/// Calls `use(index, group)` for each of `count` groups and then for the rest of `length`, equally
/// often in every thread of the block. Indices past the rest own nothing.
template <class Use>
INSTRIDE_DEVICE void block_each_group(const Integers& offsets, int count, int length,
                                      device::BlockScan<device::Maximum>::Shared& shared, Use use) {
  device::BlockScan<device::Maximum> ends(shared), faults(shared);
  bool any_bad = false;  // The same in every thread. Good offsets need no scan.
  for (int first = 0; first <= count; first += static_cast<int>(blockDim.x)) {
    const int index = first + static_cast<int>(threadIdx.x);
    const int begin = index > count ? length : offset_before(offsets, index, length);
    const int end = index < count ? checked_offset(offsets, index, length) : length;
    Group group{{begin, end}};
    any_bad = __syncthreads_or(any_bad || end < 0) != 0;
    if (any_bad) [[unlikely]] {
      const auto bad = faults(end < 0 ? 1 : 0);
      const int last_good = ends(bad.before != 0 ? 0 : begin).through;
      if (bad.through != 0) {
        group = {{index <= count ? last_good : length, index < count ? last_good : length}, true};
      }
    }
    use(index, group);
  }
}

/// `length` is that of the axis that the groups divide.
INSTRIDE_DEVICE void block_fill_group_ends(const Groups& groups, int length) {
  using namespace device;
  __shared__ BlockScan<Maximum>::Shared maxima;
  __shared__ BlockScan<Sum>::Shared block_sums, tile_sums;
  BlockScan<Sum> blocks(block_sums), tiles(tile_sums);
  block_each_group(groups.offsets, groups.count, length, maxima, [&](int index, Group group) {
    const Range own = group.owned;
    const GroupEnd end{own.end, blocks(ceil_div(own.size(), GroupEnd::kBlock)).through,
                       tiles(ceil_div(own.size(), kTile)).through, group.faulty};
    if (index <= groups.count) groups.ends[index] = end;
  });
}

}  // namespace instride::quant::gpu
