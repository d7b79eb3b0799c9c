// A head's probabilities sum to at most about 1, so it adds to any one entry of dkv no more than
//
//   |scale| * (sum |dout| * max |kv| + |delta|) * max |q| + max |dout|.
//
// The bound is T * H times this, with each factor at its largest over the heads that have a valid
// slot and the keys that one names.
#include "sparse/gpu/dkv_bound.cuh"

#include "device/launch.cuh"
#include "sparse/gpu/access.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

enum Factor { kDoutMean, kDout, kDelta, kQ, kKv };

struct Params {
  BackwardWork work;
  Maxima* maxima;
  bool* named;
};

struct Magnitudes {
  float largest = 0;
  float mean = 0;  ///< The lane's share. A sum could overflow.
};

template <class T>
INSTRIDE_DEVICE Magnitudes measure(const Array& array, int row, int head, int columns) {
  Magnitudes result;
  for (int column = 8 * lane_index(); column < columns; column += 8 * 32) {
    const Chunk<T> chunk = read_chunk<T>(array, row, head, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      result.largest = at_least(result.largest, fabsf(chunk[i]));
      result.mean = fmaf(fabsf(chunk[i]), 1.0f / kValueSize, result.mean);
    }
  }
  __syncwarp();
  return result;
}

/// A block for each row. It marks the row's keys, and its warps take the heads in turn.
template <class T>
__global__ void __launch_bounds__(kThreads) rows_kernel(const __grid_constant__ Params params) {
  const Attention& p = params.work.problem.forward;
  const int row = blockIdx.x;
  const int length = p.slots.length(row);
  for (unsigned slot = threadIdx.x; slot < length; slot += kThreads) {
    const int key = p.slots.key(row, slot, length);
    if (key >= 0 && !params.named[key]) params.named[key] = true;
  }
  __syncwarp();

  float largest[kQ + 1] = {};
  const auto raise = [&](Factor factor, float value) {
    largest[factor] = at_least(largest[factor], value);
  };
  for (int head = warp_index(); head < p.heads; head += kWarps) {
    if (isinf(*p.lse.at<const float>(row, head))) continue;
    const RowStatistics statistics = params.work.statistics[std::int64_t{row} * p.heads + head];
    const Magnitudes dout = measure<T>(params.work.problem.dout, row, head, kValueSize);
    raise(kDoutMean, warp_sum(dout.mean));
    raise(kDout, dout.largest);
    raise(kDelta, isnan(statistics.shift) ? statistics.shift : fabsf(statistics.delta));
    raise(kQ, measure<T>(p.q, row, head, p.head_size).largest);
  }
#pragma unroll
  for (int factor = 0; factor <= kQ; ++factor) params.maxima->warp_raise(factor, largest[factor]);
}

/// A warp for each key.
template <class T>
__global__ void __launch_bounds__(kThreads) keys_kernel(const __grid_constant__ Params params) {
  const Attention& p = params.work.problem.forward;
  const unsigned key = blockIdx.x * kWarps + warp_index();
  if (key >= p.slots.keys || !params.named[key]) return;
  params.maxima->warp_raise(kKv, measure<T>(p.kv, key, 0, p.head_size).largest);
}

__global__ void bound_kernel(const __grid_constant__ Params params) {
  const Attention& p = params.work.problem.forward;
  const auto largest = [&](Factor factor) { return double{params.maxima->values[factor]}; };
  const double ds = kValueSize * largest(kDoutMean) * largest(kKv) + largest(kDelta);
  params.maxima->set_bound((fabsf(p.scale) * ds * largest(kQ) + largest(kDout)) * p.rows * p.heads);
}

}  // namespace

Status bound_dkv(const BackwardWork& work, Maxima* maxima, bool* named, const Launch& launch) {
  const Attention& p = work.problem.forward;
  if (p.slots.keys == 0) return {};
  const Params params{work, maxima, named};
  return with_element_type(p.dtype, [&]<class T>() -> Status {
    INSTRIDE_TRY(launch_kernel<rows_kernel<T>>({dim3(p.rows), kThreads}, params, launch));
    const dim3 blocks(ceil_div<unsigned>(p.slots.keys, kWarps));
    INSTRIDE_TRY(launch_kernel<keys_kernel<T>>({blocks, kThreads}, params, launch));
    return launch_kernel<bound_kernel>({dim3(1), 1}, params, launch);
  });
}

}  // namespace instride::sparse
