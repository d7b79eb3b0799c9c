// Puts rows' slots in the order of their keys, roughly.
//
// Where the accumulators of dkv outgrow L2, nearly every atomic goes to memory and back. Blocks
// that all sweep the keys in one direction add to the same part of dkv at the same time. Each wave
// of blocks turns back from where the last one ended.
#include "device/launch.cuh"
#include "sparse/attention/gpu/backward.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kWarps = 4, kBuckets = 32;

struct Params {
  Slots slots;
  int rows, wave_rows;
  Divisor bucket_keys;
  int *keys, *lengths;
};

/// A warp for each row, and a lane for each bucket of a stable counting sort.
__global__ void __launch_bounds__(32 * kWarps)
    sort_slots_kernel(const __grid_constant__ Params params) {
  __shared__ int of_warps[kWarps][kBuckets];
  const int warp = warp_index(), lane = lane_index(), row = blockIdx.x * kWarps + warp;
  if (row >= params.rows) return;
  const int length = params.slots.length(row);
  const int reversal = row / params.wave_rows % 2 * (kBuckets - 1);
  const auto each_key = [&](auto visit) {
    constexpr int kAtOnce = 8;
    for (int first = 0; first < length; first += 32 * kAtOnce) {
      int keys[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        keys[i] = params.slots.key(row, first + 32 * i + lane, length);
#pragma unroll
      for (const int key : keys)
        visit(key, key < 0 ? -1 : params.bucket_keys.divide(key) ^ reversal);
    }
    __syncwarp();
  };

  // Count each bucket's keys, and find where it starts.
  int* places = of_warps[warp];
  places[lane] = 0;
  __syncwarp();
  each_key([&](int key, int bucket) {
    if (key >= 0) atomicAdd(places + bucket, 1);
  });
  int before = 0;
  for (int bucket = 0; bucket < lane; ++bucket) before += places[bucket];
  int* sorted = params.keys + std::int64_t{row} * params.slots.count;
  if (lane == kBuckets - 1) {
    // A row that had slots keeps one, through which a NaN in its LSE reaches dq.
    const int valid = before + places[lane];
    if (valid == 0) sorted[0] = Slots::kSkipped;
    params.lengths[row] = max(valid, min(length, 1));
  }
  __syncwarp();
  places[lane] = before;
  __syncwarp();

  // Scatter.
  each_key([&](int key, int bucket) {
    const unsigned peers = __match_any_sync(kWholeWarp, bucket);
    const int rank = __popc(peers & ((1U << lane) - 1));
    if (key >= 0) sorted[places[bucket] + rank] = key;
    __syncwarp();
    if (key >= 0 && rank == 0) places[bucket] += __popc(peers);
    __syncwarp();
  });
}

}  // namespace

Status sort_slots(Attention& p, int wave_rows, const BackwardWorkspace& space,
                  const Launch& launch) {
  int *lengths = space.sorted, *keys = lengths + space.sorted_rows;
  const Divisor bucket_keys(ceil_div(p.slots.keys, kBuckets));
  const Params params{p.slots,     p.rows, wave_rows > 0 ? wave_rows : p.rows,
                      bucket_keys, keys,   lengths};
  p.slots.indices = {keys, DType::int32, {p.slots.count, 1}};
  p.slots.lengths = {lengths, 1};
  return launch_kernel<sort_slots_kernel>({dim3(ceil_div(p.rows, kWarps)), 32 * kWarps}, params,
                                          launch);
}

}  // namespace instride::sparse
