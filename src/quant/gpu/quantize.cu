// The quantiser. A block takes a tile of 128 by 128, and each of its threads 8 by 8 of that.
//
// A thread loads its elements at once, and transposes them if need be so that each vector of 8 lies
// along a line. Each block's amax then comes from shuffles, and from shared memory if the block is
// as long as the tile. For a second copy of the same values, blocked the other way, it transposes
// them again. No thread leaves early: what lies outside the tensor is loaded as 0 and not stored.
//
// Each kernel is built for a batch of one problem with no sources, and for any batch.
#include "device/launch.cuh"
#include "quant/gpu/coalesced_stores.hpp"
#include "quant/gpu/register_tile.cuh"
#include "quant/launchers.hpp"

namespace instride::quant::gpu {
namespace {

/// As many as fit an SM without spilling.
template <class Element, int Capacity, int BlockElements = 0>
constexpr int kResidentBlocks = sizeof(Element) == 4                     ? 2
                                : BlockElements == kTile || Capacity > 1 ? 3
                                                                         : 4;

template <class Element, int Capacity>
INSTRIDE_DEVICE RegisterTile<Element> load_thread_tile(const Problem& p, const Tile& tile) {
  return {p, ThreadTile(p, tile, threadIdx.x).source(p, tile, Capacity > 1 ? p.sources : nullptr)};
}

/// For a tensor scale. It takes the tiles last to first, which leaves the quantiser's first ones in
/// L2.
template <class Element, int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element, Capacity>)
    amax_kernel(const __grid_constant__ Batch<Capacity> batch) {
  wait_for_previous_kernel();
  release_next_kernel();
  const auto own = batch.share(static_cast<int>(gridDim.x - 1 - blockIdx.x));
  const Problem& p = batch.problems[own.problem];
  const float amax =
      tile_amax(load_thread_tile<Element, Capacity>(p, p.tile(own.tile)).finite_amax());
  if (threadIdx.x == 0) atomicMax(batch.maxima + own.problem, __float_as_uint(amax));
}

/// The vectors of `values` lie along the problem's lines.
template <class Encoder, class Element>
INSTRIDE_DEVICE void quantize_tile(const Problem& p, const Tile& tile,
                                   const RegisterTile<Element>& values, float tensor_scale) {
  // Find each block's amax and scale.
  const BlockEncoders<Encoder> encoders(p, tile, ThreadTile(p, tile, threadIdx.x), values,
                                        tensor_scale);

  // Scale and cast.
  typename Encoder::Scale scales[kVector];
  std::uint64_t quants[kVector];
  const auto encode = [&]<bool MayBeExtreme>() INSTRIDE_INLINED {
#pragma unroll
    for (int line = 0; line < kVector; ++line) {
      float x[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        x[i] = MayBeExtreme ? values.template clamped_at<Encoder>(line, i) : values.at(line, i);
      }
      const Encoder encoder = encoders[line];
      scales[line] = encoder.scale;
      quants[line] = encode_vector<MayBeExtreme>(encoder, x);
    }
  };
  if (encoders.any_extreme(RegisterTile<Element>::kType)) [[unlikely]] {
    encode.template operator()<true>();
  } else {
    encode.template operator()<false>();
  }

  // Store.
  const ThreadTile thread_tile(p, tile, threadIdx.x);
  __shared__ SharedScales<Encoder> shared_scales;
  __shared__ SharedData shared_data;
  shared_scales.put(thread_tile, scales);
  // Only FP8 wgmma wants data across the values' own order, so the rest do without the memory.
  const bool stages = Encoder::kSuitsFp8Wgmma && SharedData::suits(p, tile);
  if (stages) {
    shared_data.put(p, thread_tile, quants);
  } else {
    store_data<Encoder::Element::kBits>(p, tile, thread_tile, quants);
  }
  __syncthreads();
  if (stages) shared_data.store(p, tile, threadIdx.x);
  shared_scales.store(p, tile, threadIdx.x);
}

template <class Element, int Capacity, class Encoder>
__global__ void __launch_bounds__(kThreads,
                                  kResidentBlocks<Element, Capacity, Encoder::kBlockElements>)
    quantize_kernel(const __grid_constant__ Batch<Capacity> batch) {
  wait_for_previous_kernel();
  release_next_kernel();

  // Load.
  const auto own = batch.share(static_cast<int>(blockIdx.x));
  const Problem& p = batch.problems[own.problem];
  const Tile tile = p.tile(own.tile);
  __shared__ Uninitialized<Tile> kept;  // It spares registers once the loads are on their way.
  if (threadIdx.x == 0) kept.value = tile;
  RegisterTile<Element> values = load_thread_tile<Element, Capacity>(p, tile);
  __syncthreads();

  // Quantise along the problem's lines.
  float tensor_scale = 1;
  if constexpr (Encoder::kHasTensorScale) {
    tensor_scale = Encoder::tensor_scale_for(__uint_as_float(batch.maxima[own.problem]));
    if (own.tile == 0 && threadIdx.x == 0) *p.tensor_scale.data = tensor_scale;
  }
  if (!p.lengthwise) transpose(values.vectors);
  quantize_tile<Encoder>(p, kept.value, values, tensor_scale);

  // Quantise across them, for the copy by rows.
  if constexpr (Capacity > 1 && Encoder::kAllowsGroups) {
    if (!batch.crossed[own.problem]) return;
    const Problem& rows = batch.problems[own.problem - 1];
    __shared__ Uninitialized<Tile> crossing;
    if (threadIdx.x == 0) crossing.value = rows.crossing(kept.value);
    transpose(values.vectors);
    __syncthreads();
    quantize_tile<Encoder>(rows, crossing.value, values, tensor_scale);
  }
}

template <class Element, int Capacity>
Status launch_batch(const Batch<Capacity>& batch, bool overlap_previous, const Launch& launch) {
  const Format format = batch.problems[0].format;
  const Grid grid{dim3(batch.blocks()), kThreads, 0, overlap_previous};
  if (has_tensor_scale(format)) {
    INSTRIDE_TRY((launch_kernel<amax_kernel<Element, Capacity>>(grid, batch, launch)));
  }
  return with_encoder(format, [&]<class Encoder>() {
    return launch_kernel<quantize_kernel<Element, Capacity, Encoder>>(grid, batch, launch);
  });
}

/// Only a 16-bit type has sources, or several problems in a launch.
Status quantize_in_one_format(std::span<const Problem* const> problems, unsigned* maxima,
                              bool overlap_previous, const Launch& launch) {
  const Problem& first = *problems[0];
  if (first.dtype == DType::float32) {
    return launch_batch<float, 1>({problems, maxima}, overlap_previous, launch);
  }
  return with_element_type(first.dtype, [&]<class Element>() {
    return problems.size() == 1 && first.sources == nullptr
               ? launch_batch<Element, 1>({problems, maxima}, overlap_previous, launch)
               : launch_batch<Element, kMaxProblems>({problems, maxima}, overlap_previous, launch);
  });
}

}  // namespace

Status quantize_together(std::span<const Problem* const> problems, unsigned* maxima,
                         bool overlap_previous, const Launch& launch) {
  for (std::size_t first = 0, end = 0; first < problems.size(); first = end) {
    while (end < problems.size() && problems[end]->format == problems[first]->format) ++end;
    INSTRIDE_TRY(quantize_in_one_format(problems.subspan(first, end - first),
                                        maxima != nullptr ? maxima + first : nullptr,
                                        overlap_previous, launch));
  }
  return {};
}

Status quantize(const Problem& problem, const Launch& launch) {
  auto* amax = static_cast<unsigned*>(launch.workspace);
  if (problem.grouped) INSTRIDE_TRY(clear_scales(problem, launch, /*finds_ends=*/true));
  if (has_tensor_scale(problem.format)) INSTRIDE_TRY(clear_maxima(amax, 1, launch));
  const Problem* const problems[] = {&problem};
  return quantize_together(problems, amax, false, launch);
}

}  // namespace instride::quant::gpu
