// Turns the groups' offsets into what the schedules read: clamped ends, and counts of row tiles.
#include "device/launch.cuh"
#include "device/scan.cuh"
#include "gemm/gpu/steps.hpp"
#include "quant/gpu/batch.hpp"
#include "quant/gpu/group_ends.cuh"

namespace instride::gemm {
namespace {

using namespace device;

constexpr int kThreads = 256;

INSTRIDE_DEVICE void prepare_quantizers(const Tables& tables) {
  const Groups& groups = tables.groups;
  begin_after_previous_kernel();
  if (tables.maxima != nullptr && threadIdx.x < quant::gpu::kMostProblems) {
    tables.maxima[threadIdx.x] = 0;
  }
  if (tables.group_ends == nullptr) return;
  quant::gpu::block_fill_group_ends({groups.offsets, groups.count, tables.group_ends}, groups.rows);
}

/// A block for each product, or one if there is none. One more may follow, for the quantisers.
__global__ void __launch_bounds__(kThreads) tables_kernel(const __grid_constant__ Tables tables) {
  if (static_cast<int>(blockIdx.x) == greater(tables.count, 1)) return prepare_quantizers(tables);
  __shared__ BlockScan<Maximum>::Shared maxima;
  __shared__ BlockScan<Sum>::Shared sums;
  __shared__ int tiles_at[Heights::kCount], used_rows, tallest;
  const Groups& groups = tables.groups;
  const Tables::OfProduct& product = tables.products[blockIdx.x];
  if (threadIdx.x < Heights::kCount) tiles_at[threadIdx.x] = 0;
  if (threadIdx.x == 0) tallest = 0;
  begin_after_previous_kernel();
  if (threadIdx.x == 0 && product.counter != nullptr) *product.counter = 0;

  block_each_group(groups.offsets, groups.count, groups.rows, maxima, [&](int index, Range rows) {
    if (index < groups.count && blockIdx.x == 0) tables.ends[index] = rows.end;
    if (index == groups.count) used_rows = rows.begin;
#pragma unroll
    for (int i = 0; i < Heights::kCount; ++i) {
      const int own = index < groups.count && product.tile_ends != nullptr
                          ? ceil_div(rows.size(), Heights::at(product.tiling, i))
                          : 0;
      const int tiles = __reduce_add_sync(kWholeWarp, own);
      if (lane_index() == 0) atomicAdd(&tiles_at[i], tiles);
    }
  });
  if (product.tile_ends == nullptr) return;
  __syncthreads();

  const int height = Heights::cheapest(product.tiling, used_rows, tiles_at, product.column_tiles);
  BlockScan<Sum> scan(sums);
  block_each_group(groups.offsets, groups.count, groups.rows, maxima, [&](int index, Range rows) {
    const int tiles =
        index < groups.count || product.clears_rest ? ceil_div(rows.size(), height) : 0;
    const int end = scan(tiles).through;
    if (index <= groups.count) product.tile_ends[index] = end;
    if (index < groups.count && tiles > 0) {
      atomicMax(&tallest, Schedule::tallest(rows, tiles, product.unit));
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) product.tile_ends[groups.count + 1] = tallest;
}

}  // namespace

Status fill_tables(const Tables& tables, const Queue& queue) {
  const bool quantizes = tables.group_ends != nullptr || tables.maxima != nullptr;
  const int blocks = greater(tables.count, 1) + (quantizes ? 1 : 0);
  return launch_kernel<tables_kernel>({dim3(blocks), kThreads, 0, queue.overlaps}, tables,
                                      queue.launch);
}

}  // namespace instride::gemm
