#include "sparse/gpu/sums.cuh"

#include "device/launch.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kThreads = 256;
constexpr int kSlice = 16;

struct Params {
  KeySums sums;
  Array target;
  std::int64_t slices = 0;
};

/// A thread for each slice of a row.
template <class T>
__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ Params params) {
  const KeySums& sums = params.sums;
  const std::int64_t slice = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (slice >= params.slices) return;
  float stored[kSlice];
  if (sums.steps_per_unit == nullptr) {
#pragma unroll
    for (int i = 0; i < kSlice; i += 4) {
      const auto chunk = Chunk<float>::load(static_cast<float*>(sums.data) + kSlice * slice + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) stored[i + j] = chunk[j];
    }
  } else {
    const float step = *sums.steps_per_unit == 0 ? 0 : 1 / *sums.steps_per_unit;
#pragma unroll
    for (int i = 0; i < kSlice; i += 2) {
      const longlong2 two = static_cast<const longlong2*>(sums.data)[(kSlice * slice + i) / 2];
      stored[i] = __ll2float_rn(two.x) * step;
      stored[i + 1] = __ll2float_rn(two.y) * step;
    }
  }

  const int slices_per_row = sums.columns / kSlice;
  const auto key = static_cast<int>(slice / slices_per_row);
  const auto first_column = static_cast<int>(slice % slices_per_row) * kSlice;
#pragma unroll
  for (int first = 0; first < kSlice; first += 8) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = stored[place_by_thread(first + i)];
    const Array& target = params.target;
    Chunk<T>::round(values).store_global(target.at<T>(key, 0, first_column + first), target.column,
                                         target.has_aligned_rows());
  }
}

struct Chunks {
  uint4* first;
  std::size_t count;
};

__global__ void __launch_bounds__(kThreads) clear_kernel(const Chunks chunks) {
  const std::size_t own = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (own < chunks.count) chunks.first[own] = {};
}

}  // namespace

Status SumsSpace::clear(const Launch& launch, std::size_t more_bytes) const {
  const Chunks chunks{static_cast<uint4*>(launch.workspace),
                      (bytes() + more_bytes) / sizeof(uint4)};
  const dim3 blocks(ceil_div<std::size_t>(chunks.count, kThreads));
  return launch_kernel<clear_kernel>({blocks, kThreads}, chunks, launch);
}

Status SumsSpace::round_into(const Array& target, const Launch& launch) const {
  const Params params{sums(launch), target, std::int64_t{keys} * (columns / kSlice)};
  if (params.slices == 0) return {};
  const Grid grid{dim3(ceil_div<std::int64_t>(params.slices, kThreads)), kThreads};
  return with_element_type(target.dtype, [&]<class T>() {
    return launch_kernel<round_kernel<T>>(grid, params, launch);
  });
}

}  // namespace instride::sparse
