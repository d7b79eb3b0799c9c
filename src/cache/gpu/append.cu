// Appends to a KV cache. A warp takes a slice of one new row of the keys or the values, and each of
// its threads a few 16-byte chunks of the cache.
#include "cache/common/arithmetic.hpp"
#include "cache/gpu/access.cuh"
#include "device/launch.cuh"
#include "quant/encode.hpp"

namespace instride::cache::gpu {
namespace {

using namespace device;

constexpr int kWarps = 4;
constexpr int kMaxSlices = 65535;  // A grid's limit.

template <class T>
struct CopiedChunk {
  static constexpr int kColumns = Chunk<T>::kCount;
  static constexpr int kPerThread = 4;

  Chunk<T> chunk;

  INSTRIDE_DEVICE void load(const Transfer& t, HeadRow at, int first) {
    chunk = load_chunk<T>(t.source, at, first, t.size);
  }

  INSTRIDE_DEVICE void store(const Transfer& t, HeadRow at, int first, std::uint32_t set_bits) {
#pragma unroll
    for (std::uint32_t& word : chunk.words) word |= set_bits;
    store_chunk(chunk, t.cache, at, first, t.size);
  }
};

template <class T>
struct QuantizedChunk {
  static constexpr int kColumns = 16;
  static constexpr int kCount = Chunk<T>::kCount;
  static constexpr int kChunks = kColumns / kCount;
  static constexpr int kPerThread = 4 / kChunks;

  Chunk<T> chunks[kChunks];
  float scale;

  INSTRIDE_DEVICE void load(const Transfer& t, HeadRow at, int first) {
    scale = t.scale.of(at.head);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = load_chunk<T>(t.source, at, first + i * kCount, t.size);
    }
  }

  INSTRIDE_DEVICE void store(const Transfer& t, HeadRow at, int first, std::uint32_t set_bits) {
    std::uint32_t words[4] = {};
    const auto encode = [&](auto pair) INSTRIDE_INLINED {
#pragma unroll
      for (int i = 0; i < kColumns; i += 2) {
        const Chunk<T>& chunk = chunks[i / kCount];
        const std::uint32_t two = pair(chunk[i % kCount], chunk[i % kCount + 1]);
        words[i / 4] = i % 4 == 0 ? two : words[i / 4] | two << 16;
      }
    };
    // A `Divider` gives the same bits far sooner, or else NaN.
    const quant::Divider by_scale(scale >= 0x1p-64F && scale <= 0x1p64F ? scale : NAN);
    encode([&](float a, float b) { return quant::E4M3::encode_pair(by_scale(a), by_scale(b)); });
    std::uint32_t nans = 0;
#pragma unroll
    for (const std::uint32_t word : words) nans |= (word & 0x7f7f7f7f) + 0x01010101;
    if ((nans & 0x80808080) != 0) [[unlikely]] {
      for (Chunk<T>& chunk : chunks) {
        for (std::uint32_t& word : chunk.words)
          word = unhoisted(word);  // Keeps no floats for this.
      }
      encode([&](float a, float b) { return quantize_pair(a, b, scale); });
    }
#pragma unroll
    for (std::uint32_t& word : words) word |= set_bits;
    auto* start = at.in<std::uint8_t>(t.cache);
    if (t.cache.aligned && first + kColumns <= t.size) {
      store_chunk_if(true, reinterpret_cast<uint4*>(start + first), words);
      return;
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const auto e4m3 = static_cast<std::uint8_t>(words[i / 4] >> i % 4 * 8);
      if (first + i < t.size) start[(first + i) * t.cache.stride[kColumn]] = e4m3;
    }
  }
};

struct Params {
  Append problem;
  Divisor head_chunks[2];
  int row_chunks[2];
};

/// The grid's axes are rows, slices, and keys or values.
template <class CacheChunk>
__global__ void __launch_bounds__(kWarps * 32, 10)
    append_kernel(const __grid_constant__ Params params) {
  constexpr int kSlice = 32 * CacheChunk::kPerThread;
  const Append& p = params.problem;
  const int row = blockIdx.x * kWarps + threadIdx.x / 32;
  if (row >= p.rows) return;
  const Append::Move move = p.move(row);
  if (!move.kept) return;
  const std::uint32_t set_bits = p.is_spoiled(move.sequence) ? ~0u : 0u;  // NaN in every type.

  const Transfer& transfer = p.transfers[blockIdx.z];
  const Divisor head_chunks = params.head_chunks[blockIdx.z];
  const int count = params.row_chunks[blockIdx.z];
#pragma unroll 1
  for (int own = blockIdx.y * kSlice + lane_index(); own < count; own += gridDim.y * kSlice) {
    const auto for_each_chunk = [&](auto work) INSTRIDE_INLINED {
#pragma unroll
      for (int i = 0; i < CacheChunk::kPerThread; ++i) {
        const int number = own + 32 * i;
        const int head = head_chunks.divide(number);
        if (number < count)
          work(i, head, (number - head * head_chunks.value()) * CacheChunk::kColumns);
      }
    };
    CacheChunk chunks[CacheChunk::kPerThread];
    for_each_chunk([&](int i, int head, int first) INSTRIDE_INLINED {
      chunks[i].load(transfer, {move.from.outer, move.from.row, head}, first);
    });
    for_each_chunk([&](int i, int head, int first) INSTRIDE_INLINED {
      chunks[i].store(transfer, {move.to.outer, move.to.row, head}, first, set_bits);
    });
  }
}

template <class CacheChunk>
Status launch_append(const Append& p, const Launch& launch) {
  Params params{p, {}, {}};
  int slices = 1;
  for (int i = 0; i < 2; ++i) {
    const int chunks = ceil_div(p.transfers[i].size, CacheChunk::kColumns);
    params.head_chunks[i] = Divisor(max(chunks, 1));
    params.row_chunks[i] = p.heads * chunks;
    slices = clamp(ceil_div(params.row_chunks[i], 32 * CacheChunk::kPerThread), slices, kMaxSlices);
  }
  const Grid grid{dim3(ceil_div(p.rows, kWarps), slices, 2), kWarps * 32};
  return launch_kernel<append_kernel<CacheChunk>>(grid, params, launch);
}

}  // namespace

Status append_copy(const Append& problem, const Launch& launch) {
  // A copy moves bits, so one kernel serves both 16-bit types.
  return problem.transfers[0].source.is_float32()
             ? launch_append<CopiedChunk<float>>(problem, launch)
             : launch_append<CopiedChunk<BFloat16>>(problem, launch);
}

Status append_e4m3(const Append& problem, const Launch& launch) {
  const DType dtype = problem.transfers[0].source.dtype;
  if (dtype == DType::float32) return launch_append<QuantizedChunk<float>>(problem, launch);
  return with_element_type(
      dtype, [&]<class T>() { return launch_append<QuantizedChunk<T>>(problem, launch); });
}

}  // namespace instride::cache::gpu
