#include "sparse/gpu/key_grad_passes.cuh"

#include "device/launch.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kThreads = 256;
constexpr int kSlice = 16;

struct Params {
  KeyGrads key_grads;
  Strided<2> target;
  std::int64_t slices = 0;
};

/// Backward's postprocess: a thread rounds each slice of a row.
template <class T>
__global__ void __launch_bounds__(kThreads)
    postprocess_kernel(const __grid_constant__ Params params) {
  const KeyGrads& key_grads = params.key_grads;
  const std::int64_t slice = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (slice >= params.slices) return;
  const int slices_per_row = key_grads.columns / kSlice;
  const auto key = static_cast<int>(slice / slices_per_row);
  const auto first_column = static_cast<int>(slice % slices_per_row) * kSlice;
  float totals[kSlice];
  if (key_grads.mode == KeyGrads::Mode::float32) {
    Chunk<float> stored[kSlice / 4];
#pragma unroll
    for (int i = 0; i < kSlice / 4; ++i) {
      stored[i] = Chunk<float>::load(static_cast<float*>(key_grads.data) + kSlice * slice + 4 * i);
    }
#pragma unroll
    for (int i = 0; i < kSlice; ++i) {
      totals[i] = stored[place_by_thread(i) / 4][place_by_thread(i) % 4];
    }
  } else {
    const KeyBound bound = key_grads.bounds[key];
    longlong2 stored[kSlice / 2];
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) {
      stored[i] = static_cast<const longlong2*>(key_grads.data)[kSlice / 2 * slice + i];
    }
#pragma unroll
    for (int i = 0; i < kSlice; ++i) {
      const int place = KeyGrads::integer_place(i);
      totals[i] = bound.value_of(place % 2 == 0 ? stored[place / 2].x : stored[place / 2].y);
    }
  }

#pragma unroll
  for (int first = 0; first < kSlice; first += 8) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = totals[first + i];
    const Strided<2>& target = params.target;
    Chunk<T>::round(values).store_global(target.at<T>(key, first_column + first), target.stride[1],
                                         target.has_aligned_rows(2));
  }
}

__global__ void __launch_bounds__(kThreads) clear_kernel(const Clearing clearing) {
  clearing.grid_clear();
}

}  // namespace

Status KeyGradPasses::clear(const Launch& launch) const {
  const Clearing all = clearing(launch);
  if (all.chunks == 0) return {};
  const dim3 blocks(ceil_div<std::size_t>(all.chunks, kThreads));
  return launch_kernel<clear_kernel>({blocks, kThreads}, all, launch);
}

Status KeyGradPasses::round_into(const Strided<2>& target, const Launch& launch) const {
  const Params params{key_grads(launch), target, std::int64_t{keys} * (columns / kSlice)};
  if (params.slices == 0) return {};
  const Grid grid{dim3(ceil_div<std::int64_t>(params.slices, kThreads)), kThreads};
  return with_element_type(target.dtype, [&]<class T>() {
    return launch_kernel<postprocess_kernel<T>>(grid, params, launch);
  });
}

}  // namespace instride::sparse
