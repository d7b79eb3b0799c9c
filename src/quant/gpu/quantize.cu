// The quantisers. A block takes a tile of 128 by 128, and each of its threads a patch (patch.hpp).
//
// A thread loads its patch at once, and turns it so that each run of 8 lies along a line. The
// blocks' maxima then come from shuffles, and for fp8_block from shared memory. For a second copy
// of the same values it turns the patch again. No thread leaves early: what lies outside the tensor
// is loaded as 0 and not stored.
//
// Each kernel is built for a batch of one problem with no sources, and for any batch.
#include "device/launch.cuh"
#include "quant/gpu/coalesced_stores.hpp"
#include "quant/gpu/launchers.hpp"
#include "quant/gpu/register_tile.cuh"

namespace instride::quant::gpu {
namespace {

/// As many as fit a multiprocessor without spilling.
template <class Element, int Capacity, class Encoder = void>
constexpr int kResidentBlocks = sizeof(Element) == 4                                ? 2
                                : std::is_same_v<Encoder, Fp8Block> || Capacity > 1 ? 3
                                                                                    : 4;

template <class Element, int Capacity>
INSTRIDE_DEVICE RegisterTile<Element> load_thread_tile(const Problem& p, const Tile& tile) {
  return {p, ThreadTile(p, tile, threadIdx.x).source(p, tile, Capacity > 1 ? p.sources : nullptr)};
}

/// It takes the tiles last to first, which leaves the quantiser's first ones in L2.
template <class Element, int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element, Capacity>)
    maximum_kernel(const __grid_constant__ Batch<Capacity> batch) {
  wait_for_previous_kernel();
  release_next_kernel();
  const auto own = batch.share(static_cast<int>(gridDim.x - 1 - blockIdx.x));
  const Problem& p = batch.problems[own.problem];
  const float maximum =
      tile_maximum(load_thread_tile<Element, Capacity>(p, p.tile(own.tile)).finite_maximum());
  if (threadIdx.x == 0) atomicMax(batch.maxima + own.problem, __float_as_uint(maximum));
}

/// The runs of `values` lie along the problem's lines.
template <class Encoder, class Element>
INSTRIDE_DEVICE void quantize_tile(const Problem& p, const Tile& tile,
                                   const RegisterTile<Element>& values, float tensor_scale) {
  const BlockEncoders<Encoder> encoders(p, tile, ThreadTile(p, tile, threadIdx.x), values,
                                        tensor_scale);
  typename Encoder::Scale scales[kVector];
  std::uint64_t quants[kVector];
#pragma unroll
  for (int line = 0; line < kVector; ++line) {
    float x[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) x[i] = values.template clamped_at<Encoder>(line, i);
    const Encoder encoder = encoders[line];
    scales[line] = encoder.scale;
    quants[line] = encode_vector(encoder, x);
  }
  const ThreadTile patch(p, tile, threadIdx.x);
  __shared__ SharedScales<Encoder> shared_scales;
  __shared__ SharedData shared_data;
  shared_scales.put(patch, scales);
  // The other formats are fastest in the values' own order, so do without the memory.
  const bool stages = Encoder::kFormat == Format::fp8_block && SharedData::suits(p, tile);
  if (stages) {
    shared_data.put(p, patch, quants);
  } else {
    store_data<Encoder::Element::kBits>(p, tile, patch, quants);
  }
  __syncthreads();
  if (stages) shared_data.store(p, tile, threadIdx.x);
  shared_scales.store(p, tile, threadIdx.x);
}

template <class Element, int Capacity, class Encoder>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element, Capacity, Encoder>)
    quantize_kernel(const __grid_constant__ Batch<Capacity> batch) {
  wait_for_previous_kernel();
  release_next_kernel();
  const auto own = batch.share(static_cast<int>(blockIdx.x));
  const Problem& p = batch.problems[own.problem];
  const Tile tile = p.tile(own.tile);
  __shared__ Uninitialized<Tile> kept;  // It spares registers once the loads are on their way.
  if (threadIdx.x == 0) kept.value = tile;
  RegisterTile<Element> values = load_thread_tile<Element, Capacity>(p, tile);
  __syncthreads();
  float tensor_scale = 1;
  if constexpr (Encoder::kFormat == Format::nvfp4) {
    tensor_scale = Encoder::tensor_scale_for(__uint_as_float(batch.maxima[own.problem]));
    if (own.tile == 0 && threadIdx.x == 0) *p.tensor_scale = tensor_scale;
  }
  if (!p.lengthwise) transpose(values.runs);
  quantize_tile<Encoder>(p, kept.value, values, tensor_scale);
  if constexpr (Capacity > 1 && Encoder::Element::kBits == 8) {
    if (!batch.crossed[own.problem]) return;
    const Problem& rows = batch.problems[own.problem - 1];
    __shared__ Uninitialized<Tile> crossing;
    if (threadIdx.x == 0) crossing.value = rows.crossing(kept.value);
    transpose(values.runs);
    __syncthreads();
    quantize_tile<Encoder>(rows, crossing.value, values, tensor_scale);
  }
}

template <class Element, int Capacity>
Status launch_batch(const Batch<Capacity>& batch, bool overlap_previous, const Launch& launch) {
  const Format format = batch.problems[0].format;
  const Grid grid{dim3(batch.blocks()), kThreads, 0, overlap_previous};
  if (format == Format::nvfp4) {
    INSTRIDE_TRY((launch_kernel<maximum_kernel<Element, Capacity>>(grid, batch, launch)));
  }
  return with_encoder(format, [&]<class Encoder>() {
    return launch_kernel<quantize_kernel<Element, Capacity, Encoder>>(grid, batch, launch);
  });
}

/// Only a 16-bit type has sources or company.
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
  auto* maximum = static_cast<unsigned*>(launch.workspace);
  if (problem.grouped) {
    INSTRIDE_TRY(find_group_ends(problem, launch));
    INSTRIDE_TRY(clear_scales(problem, launch));
  }
  if (problem.format == Format::nvfp4) INSTRIDE_TRY(clear_maxima(maximum, 1, launch));
  const Problem* const problems[] = {&problem};
  return quantize_together(problems, maximum, false, launch);
}

}  // namespace instride::quant::gpu
