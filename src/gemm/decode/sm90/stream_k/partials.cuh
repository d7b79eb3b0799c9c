// How the blocks that share a tile add up their accumulators: through the workspace, or in a
// cluster. Both keep them as the threads hold them, four for each eight rows, and add in a fixed
// order.
#pragma once

#include "device/counter.cuh"
#include "device/wgmma.cuh"
#include "gemm/decode/sm90/stream_k/params.cuh"

namespace instride::gemm::stream_k {

template <int Rows>
INSTRIDE_DEVICE float4 four_of(const Accumulator<Rows>& sums, int index) {
  const float* four = sums.values + 4 * index;
  return {four[0], four[1], four[2], four[3]};
}

template <int Rows>
INSTRIDE_DEVICE void add_four(Accumulator<Rows>& sums, int index, float4 more) {
  const float4 own = four_of(sums, index);
  sums.set_four(index, {own.x + more.x, own.y + more.y, own.z + more.z, own.w + more.w});
}

/// A warp's accumulators in its block's part of the workspace. Rows that the tile lacks stay out.
template <int MostRows>
class Partials {
 public:
  INSTRIDE_DEVICE Partials(const Params& p, int rows)
      : block_bytes_(partial_bytes(p.row_tiles.height)), left_(rows - 2 * (lane_index() % 4)) {
    const int warp = consumer_index() / 32;
    unsigned char* own = p.partials + std::size_t{blockIdx.x} * block_bytes_;
    flag_ = own + sizeof(Flag) * warp;
    fours_ = own + kFlagBytes + 16 * (32 * warp + lane_index() % 4 * 8 + lane_index() / 4);
  }

  INSTRIDE_DEVICE void pass_on(const Accumulator<MostRows>& sums) const {
#pragma unroll
    for (int j = 0; j < kFours; ++j) {
      if (8 * j < left_) __stcg(at(0, j), four_of(sums, j));
    }
    __syncwarp();
    if (lane_index() == 0) reinterpret_cast<Flag*>(flag_)->raise();
  }

  /// Of the blocks just before this one.
  INSTRIDE_DEVICE void add(Accumulator<MostRows>& sums, int partners) const {
    for (int back = 1 + lane_index(); back <= partners; back += 32) {
      reinterpret_cast<Flag*>(flag_ - back * block_bytes_)->wait_and_lower();
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 1; first <= partners; first += kLoads / kFours) {
      float4 fours[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int back = first + i / kFours;
        if (back <= partners && i % kFours * 8 < left_) fours[i] = __ldcg(at(back, i % kFours));
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) add_four(sums, i % kFours, fours[i]);
    }
  }

 private:
  static constexpr int kFours = MostRows / 8, kLoads = 8;

  INSTRIDE_DEVICE float4* at(int back, int j) const {
    return reinterpret_cast<float4*>(fours_ - back * block_bytes_) + j * kConsumerThreads;
  }

  const int block_bytes_, left_;
  unsigned char *flag_, *fours_;
};

/// The blocks of a cluster leave their accumulators over their stages, and share out the rows.
/// Returns this block's, whose totals are then the first in `sums`. A `cluster_wait` must follow
/// before the block ends.
template <int MostRows>
INSTRIDE_DEVICE Range add_in_cluster(Accumulator<MostRows>& sums, const Params& p, int rows,
                                     int rank) {
  float4* fours = reinterpret_cast<float4*>(stage_at(p, 0)) + consumer_index();
  named_sync<kConsumerThreads>();
#pragma unroll
  for (int j = 0; j < MostRows / 8; ++j) {
    if (8 * j < rows) fours[j * kConsumerThreads] = four_of(sums, j);
  }
  cluster_sync();
  const int count = ceil_div<unsigned>(rows, 8 * p.splits), first = rank * count;
  sums = {};
#pragma unroll 2
  for (int block = 0; block < p.splits; ++block) {
#pragma unroll
    for (int j = 0; j < MostRows / 16; ++j) {
      if (j < count && 8 * (first + j) < rows) {
        add_four(sums, j, load_from_block(block, fours[(first + j) * kConsumerThreads]));
      }
    }
  }
  // The loads have returned once their sums exist.
  pin(sums);
  cluster_arrive();
  return {8 * first, min(8 * (first + count), rows)};
}

}  // namespace instride::gemm::stream_k
