// Turns the groups' offsets into what the schedules read: ends, faults and counts of row tiles.
#include "device/launch.cuh"
#include "device/scan.cuh"
#include "gemm/common/access.cuh"
#include "gemm/common/auxiliary_kernels.hpp"
#include "quant/elements.hpp"
#include "quant/gpu/batch.hpp"
#include "quant/gpu/group_ends.cuh"

namespace instride::gemm {
namespace {

using quant::Group;
using quant::gpu::block_each_group;

constexpr int kThreads = 256;

INSTRIDE_DEVICE void prepare_quantizers(const Tables& tables) {
  const Groups& groups = tables.groups;
  begin_after_previous_kernel();
  if (tables.maxima != nullptr && threadIdx.x < quant::gpu::kMaxProblems) {
    tables.maxima[threadIdx.x] = 0;
  }
  if (tables.group_ends == nullptr) return;
  quant::gpu::block_fill_group_ends({groups.offsets, groups.count, tables.group_ends}, groups.rows);
}

/// A faulty group's scale is never read, so here an offset only has to stay within the rows.
INSTRIDE_DEVICE void find_prob_scale(const Tables& tables, int group) {
  __shared__ unsigned of_block;
  const Groups& groups = tables.groups;
  if (threadIdx.x == 0) of_block = 0;
  begin_after_previous_kernel();
  __syncthreads();
  const int begin = quant::offset_before(groups.offsets, group, groups.rows);
  const int end = groups.offsets.read_clamped(group, 0, groups.rows);
  float largest = 0;
#pragma unroll 8
  for (int row = begin + static_cast<int>(threadIdx.x); row < end; row += kThreads) {
    largest = fmaxf(largest, fabsf(read_entry<Float16>(tables.probs, 0, row, 0)));
  }
  atomicMax(&of_block, __float_as_uint(largest));
  __syncthreads();
  if (threadIdx.x == 0)
    tables.prob_scales[group] = quant::E8M0::encode_up(__uint_as_float(of_block));
}

INSTRIDE_PORTABLE int first_block_of_scales(const Tables& tables) {
  const bool quantizes = tables.group_ends != nullptr || tables.maxima != nullptr;
  return max(tables.count, 1) + (quantizes ? 1 : 0);
}

/// A block for each GEMM, or one if there is none. One more may follow for the quantisers, and then
/// one for each of the `prob_scales`.
__global__ void __launch_bounds__(kThreads) tables_kernel(const __grid_constant__ Tables tables) {
  if (const int group = static_cast<int>(blockIdx.x) - first_block_of_scales(tables); group >= 0) {
    return find_prob_scale(tables, group);
  }
  if (static_cast<int>(blockIdx.x) == max(tables.count, 1)) return prepare_quantizers(tables);
  __shared__ BlockScan<Maximum>::Shared maxima;
  __shared__ BlockScan<Sum>::Shared sums;
  __shared__ int tiles_at[Heights::kCount], used_rows, tallest;
  const Groups& groups = tables.groups;
  const Tables::OfGemm& gemm = tables.gemms[blockIdx.x];
  if (threadIdx.x < Heights::kCount) tiles_at[threadIdx.x] = 0;
  if (threadIdx.x == 0) tallest = 0;
  begin_after_previous_kernel();
  if (threadIdx.x == 0 && gemm.counter != nullptr) *gemm.counter = 0;

  block_each_group(groups.offsets, groups.count, groups.rows, maxima, [&](int index, Group group) {
    const Range rows = group.owned;
    if (index < groups.count && blockIdx.x == 0) tables.ends[index] = rows.end;
    if (index <= groups.count && blockIdx.x == 0) tables.faulty[index] = group.faulty;
    if (index == groups.count) used_rows = rows.begin;
#pragma unroll 1
    for (int i = 0; i < Heights::kCount; ++i) {
      const int own = index < groups.count && gemm.tile_ends != nullptr
                          ? ceil_div(rows.size(), Heights::at(gemm.tiling, i))
                          : 0;
      const int tiles = __reduce_add_sync(kWholeWarp, own);
      if (lane_index() == 0) atomicAdd(&tiles_at[i], tiles);
    }
  });
  if (gemm.tile_ends == nullptr) return;
  __syncthreads();

  const int height = Heights::cheapest(gemm.tiling, used_rows, tiles_at, gemm.column_tiles);
  BlockScan<Sum> scan(sums);
  block_each_group(groups.offsets, groups.count, groups.rows, maxima, [&](int index, Group group) {
    const Range rows = group.owned;
    const int tiles = index < groups.count || gemm.clears_rest ? ceil_div(rows.size(), height) : 0;
    const int end = scan(tiles).through;
    if (index <= groups.count) gemm.tile_ends[index] = end;
    if (index < groups.count && tiles > 0) {
      atomicMax(&tallest, Schedule::tallest(rows, tiles, gemm.unit));
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) gemm.tile_ends[groups.count + 1] = tallest;
}

}  // namespace

Status fill_tables(const Tables& tables, const Queue& queue) {
  const int blocks =
      first_block_of_scales(tables) + (tables.prob_scales != nullptr ? tables.groups.count : 0);
  return launch_kernel<tables_kernel>({dim3(blocks), kThreads, 0, queue.overlaps}, tables,
                                      queue.launch);
}

}  // namespace instride::gemm
