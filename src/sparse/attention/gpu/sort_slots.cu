#include "device/launch.cuh"
#include "sparse/attention/gpu/backward_workspace.hpp"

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
__global__ void __launch_bounds__(32 * kWarps) order_kernel(const __grid_constant__ Params params) {
  __shared__ int of_warps[kWarps][kBuckets];
  const int warp = warp_index(), lane = lane_index(), row = blockIdx.x * kWarps + warp;
  if (row >= params.rows) return;
  const int length = params.slots.length(row);
  const int turn = row / params.wave_rows % 2 * (kBuckets - 1);
  const auto each_key = [&](auto visit) {
    constexpr int kAtOnce = 8;
    for (int first = 0; first < length; first += 32 * kAtOnce) {
      int keys[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        keys[i] = params.slots.key(row, first + 32 * i + lane, length);
#pragma unroll
      for (const int key : keys) visit(key, key < 0 ? -1 : params.bucket_keys.divide(key) ^ turn);
    }
    __syncwarp();
  };

  int* places = of_warps[warp];
  places[lane] = 0;
  __syncwarp();
  each_key([&](int key, int bucket) {
    if (key >= 0) atomicAdd(places + bucket, 1);
  });
  int before = 0;
  for (int bucket = 0; bucket < lane; ++bucket) before += places[bucket];
  int* ordered = params.keys + std::int64_t{row} * params.slots.count;
  if (lane == kBuckets - 1) {
    // A row that had slots keeps one, through which a NaN in its statistics reaches dq.
    const int valid = before + places[lane];
    if (valid == 0) ordered[0] = Slots::kSkipped;
    params.lengths[row] = max(valid, min(length, 1));
  }
  __syncwarp();
  places[lane] = before;
  __syncwarp();

  each_key([&](int key, int bucket) {
    const unsigned peers = __match_any_sync(kWholeWarp, bucket);
    const int rank = __popc(peers & ((1U << lane) - 1));
    if (key >= 0) ordered[places[bucket] + rank] = key;
    __syncwarp();
    if (key >= 0 && rank == 0) places[bucket] += __popc(peers);
    __syncwarp();
  });
}

}  // namespace

OrderedSlots::OrderedSlots(const Attention& p, const SumsSpace& sums, const DeviceFacts& device)
    : count_(p.slots.count), passes_l2_(sums.bytes() > static_cast<std::size_t>(device.l2_bytes)) {
  const int wave = device.sm_count;
  if (2 * sums.bytes() <= static_cast<std::size_t>(device.l2_bytes) || count_ == 0) return;
  const std::int64_t room = std::int64_t{sums.keys} * sums.columns / sizeof(int) / (count_ + 1);
  // Each launch ends with multiprocessors idle, so it takes whole waves, and several.
  if (room >= p.rows) {
    rows_ = p.rows;
  } else if (room >= 2 * wave) {
    rows_ = static_cast<int>(room) / wave * wave;
  }
}

Status OrderedSlots::order(Attention& p, int wave_rows, void* scratch, const Launch& launch) const {
  auto* lengths = static_cast<int*>(scratch);
  const Params params{p.slots,
                      p.rows,
                      wave_rows > 0 ? wave_rows : p.rows,
                      Divisor(ceil_div(p.slots.keys, kBuckets)),
                      lengths + rows_,
                      lengths};
  p.slots.indices = {params.keys, DType::int32, count_};
  p.slots.lengths = {lengths, 1};
  return launch_kernel<order_kernel>({dim3(ceil_div(p.rows, kWarps)), 32 * kWarps}, params, launch);
}

}  // namespace instride::sparse
