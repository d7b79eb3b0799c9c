// The quantisers. A block takes a tile of 128 by 128, and each of its threads a patch (patch.hpp).
//
// A thread loads its patch at once, and turns it so that each run of 8 lies along a line. The
// blocks' maxima then come from shuffles, and for fp8_block from shared memory. No thread leaves
// early: what lies outside the tensor is loaded as 0 and not stored.
#include "device/chunk.cuh"
#include "device/launch.cuh"
#include "quant/gpu/patch.hpp"
#include "quant/gpu/steps.hpp"

namespace instride::quant::gpu {
namespace {

using namespace device;

struct Params {
  Problem problem;
  unsigned* maximum;  ///< The bits of the tensor's largest magnitude, for nvfp4.
};

/// As many as fit a multiprocessor without spilling.
template <class Element, class Codec = void>
constexpr int kResidentBlocks = sizeof(Element) == 4              ? 2
                                : std::is_same_v<Codec, Fp8Block> ? 3
                                                                  : 4;

template <class Element>
struct Values {
  using Piece = Chunk<Element>;
  static constexpr int kWords = kRun * sizeof(Element) / 4;

  std::uint32_t runs[kRun][kWords] = {};

  INSTRIDE_DEVICE Values(const Problem& p, const Source& source) {
    const Element* first = static_cast<const Element*>(p.values.data) + source.first;
    if (source.outer_count == kRun && source.inner_count == kRun && source.inner == 1 &&
        is_aligned(first, source.outer * sizeof(Element), sizeof(Piece))) {
#pragma unroll
      for (int run = 0; run < kRun; ++run) {
        fill(runs[run], [&](int start) { return Piece::load(first + run * source.outer + start); });
      }
      return;
    }
    // Unrolled, this would need registers for 64 addresses. So runs enter at the end, and move up.
#pragma unroll 1
    for (int run = 0; run < kRun; ++run, first += source.outer) {
#pragma unroll
      for (int i = 0; i < (kRun - 1) * kWords; ++i) {
        runs[i / kWords][i % kWords] = runs[i / kWords + 1][i % kWords];
      }
      fill(runs[kRun - 1], [&](int start) {
        return Piece::gather(run < source.outer_count ? source.inner_count - start : 0,
                             [&](int i) { return first + (start + i) * source.inner; });
      });
    }
  }

  template <class Load>
  static INSTRIDE_DEVICE void fill(std::uint32_t (&run)[kWords], Load load) {
#pragma unroll
    for (int word = 0; word < kWords; word += 4) {
      const Piece piece = load(word / 4 * Piece::kCount);
#pragma unroll
      for (int i = 0; i < 4; ++i) run[word + i] = piece.words[i];
    }
  }

  INSTRIDE_DEVICE float at(int run, int i) const {
    if constexpr (Piece::kWide) {
      return __uint_as_float(runs[run][i]);
    } else {
      const float2 two = unpack<Element>(runs[run][i / 2]);
      return i % 2 == 0 ? two.x : two.y;
    }
  }

  /// The largest magnitude that is not NaN, or 0.
  INSTRIDE_DEVICE float maximum(int run) const {
    float largest = 0;
    if constexpr (Piece::kWide) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) largest = fmaxf(largest, fabsf(at(run, i)));
    } else {
      using Pair = std::conditional_t<kIsBFloat16<Element>, __nv_bfloat162, __half2>;
      const auto size = [&](int word) {
        const std::uint32_t bits = runs[run][word] & 0x7fff7fffU;
        return reinterpret_cast<const Pair&>(bits);
      };
      const Pair pair = __hmax2(__hmax2(size(0), size(1)), __hmax2(size(2), size(3)));
      const float2 two = unpack<Element>(reinterpret_cast<const std::uint32_t&>(pair));
      largest = fmaxf(fmaxf(largest, two.x), two.y);
    }
    return largest;
  }

  /// Of the whole tile. Every thread of the block calls this, once.
  INSTRIDE_DEVICE float tile_maximum() const {
    __shared__ unsigned of_warps[kThreads / 32];
    float own = 0;
#pragma unroll
    for (int run = 0; run < kRun; ++run) own = fmaxf(own, maximum(run));
    // Magnitudes are ordered as their bits are.
    const unsigned of_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(own));
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(kWholeWarp, of_warps[threadIdx.x % (kThreads / 32)]));
  }
};

/// Of the block that each of the patch's lines is in. Every thread of the block calls this, once.
template <int Block, class Element>
INSTRIDE_DEVICE void find_maxima(const Problem& p, const Patch& patch,
                                 const Values<Element>& values, float (&maxima)[kRun]) {
  constexpr int kShuffled = 32;
  if (Block == kTile && p.squares) {
    const float maximum = values.tile_maximum();
#pragma unroll
    for (int i = 0; i < kRun; ++i) maxima[i] = maximum;
    return;
  }
  const int bit = Patch::lane_bit_along(p);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    float maximum = values.maximum(i);
    maximum = fmaxf(maximum, __shfl_xor_sync(kWholeWarp, maximum, bit));
    if (Block >= kShuffled) maximum = fmaxf(maximum, __shfl_xor_sync(kWholeWarp, maximum, 2 * bit));
    maxima[i] = maximum;
  }
  if constexpr (Block > kShuffled) {
    __shared__ __align__(16) float parts[kTile / kShuffled][kTile];
    if (patch.own_position % kShuffled == 0) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        parts[patch.own_position / kShuffled][patch.own_line + i] = maxima[i];
      }
    }
    __syncthreads();
#pragma unroll
    for (const auto& part : parts) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) maxima[i] = fmaxf(maxima[i], part[patch.own_line + i]);
    }
  }
}

__global__ void clear_maximum_kernel(unsigned* maximum) { *maximum = 0; }

/// It takes the tiles last to first, which leaves the quantiser's first ones in L2.
template <class Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element>)
    maximum_kernel(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const Tile tile = p.tile(static_cast<int>(gridDim.x - 1 - blockIdx.x));
  const Values<Element> values(p, Patch(p, tile, threadIdx.x).source(p, tile));
  const float maximum = values.tile_maximum();
  if (threadIdx.x == 0) atomicMax(params.maximum, __float_as_uint(maximum));
}

template <class Element, class Codec>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element, Codec>)
    quantize_kernel(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const Tile tile = p.tile(static_cast<int>(blockIdx.x));
  const Patch patch(p, tile, threadIdx.x);
  Values<Element> values(p, patch.source(p, tile));
  float tensor_scale = 1;
  if constexpr (Codec::kFormat == Format::nvfp4) {
    tensor_scale = Codec::tensor_scale_for(__uint_as_float(*params.maximum));
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.tensor_scale = tensor_scale;
  }
  if (!p.lengthwise) transpose(values.runs);

  float maxima[kRun];
  find_maxima<blocks_of(Codec::kFormat).elements>(p, patch, values, maxima);
  typename Codec::Scale scales[kRun];
  std::uint64_t codes[kRun];
#pragma unroll
  for (int line = 0; line < kRun; ++line) {
    float x[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = values.at(line, i);
    const Codec codec(maxima[line], tensor_scale);
    scales[line] = codec.scale;
    codes[line] = encode_run(codec, x);
  }
  __shared__ TileScales<Codec> tile_scales;
  tile_scales.put(patch, scales);
  store_codes<Codec::Element::kBits>(p, tile, patch, codes);
  __syncthreads();
  tile_scales.store(p, tile, threadIdx.x);
}

template <class Element>
Status quantize_from(const Problem& problem, const Launch& launch) {
  const Params params{problem, static_cast<unsigned*>(launch.workspace)};
  // An empty tensor still has a tensor scale.
  const Grid grid{dim3(greater(problem.tiles, 1)), kThreads};
  if (problem.format == Format::nvfp4) {
    INSTRIDE_TRY(launch_kernel<clear_maximum_kernel>({dim3(1), 1}, params.maximum, launch));
    INSTRIDE_TRY(launch_kernel<maximum_kernel<Element>>(grid, params, launch));
  }
  return with_codec(problem.format, [&]<class Codec>() {
    return launch_kernel<quantize_kernel<Element, Codec>>(grid, params, launch);
  });
}

}  // namespace

Status quantize(const Problem& problem, const Launch& launch) {
  if (problem.grouped) {
    INSTRIDE_TRY(find_group_ends(problem, launch));
    INSTRIDE_TRY(clear_scales(problem, launch));
  }
  if (problem.dtype == DType::float32) return quantize_from<float>(problem, launch);
  return with_element_type(
      problem.dtype, [&]<class Element>() { return quantize_from<Element>(problem, launch); });
}

}  // namespace instride::quant::gpu
