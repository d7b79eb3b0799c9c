// Turns offsets into the groups' ends, by all of one block's threads.
#pragma once

#include "device/scan.cuh"
#include "quant/problem.hpp"

namespace instride::quant::gpu {

/// `length` is that of the axis that the groups divide.
INSTRIDE_DEVICE void block_fill_group_ends(const Groups& groups, int length) {
  using namespace device;
  __shared__ BlockScan<Maximum>::Shared maxima;
  __shared__ BlockScan<Sum>::Shared block_sums, tile_sums;
  BlockScan<Sum> blocks(block_sums), tiles(tile_sums);
  block_each_group(groups.offsets, groups.count, length, maxima, [&](int index, Range own) {
    const GroupEnd end{own.end, blocks(ceil_div(own.size(), GroupEnd::kBlock)).through,
                       tiles(ceil_div(own.size(), kTile)).through};
    if (index <= groups.count) groups.ends[index] = end;
  });
}

}  // namespace instride::quant::gpu
