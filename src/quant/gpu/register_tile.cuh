// A thread's values in registers, and the encoders that their amax calls for.
#pragma once

#include "device/chunk.cuh"
#include "quant/gpu/convert.cuh"
#include "quant/gpu/thread_tile.hpp"

namespace instride::quant::gpu {

using namespace device;

template <class Element>
struct RegisterTile {
  using Chunk = device::Chunk<Element>;
  static constexpr int kWords = kVector * sizeof(Element) / 4;
  static constexpr DType kType = Chunk::kWide           ? DType::float32
                                 : kIsBFloat16<Element> ? DType::bfloat16
                                                        : DType::float16;

  std::uint32_t vectors[kVector][kWords] = {};

  INSTRIDE_DEVICE RegisterTile(const Problem& p, const Source& source) {
    const auto* data = static_cast<const Element*>(p.values.data);
    if (source.outer_count == 0 || source.inner_count == 0) return;
    if (source.inner_count == kVector && source.inner == 1 && source.inner_sources == nullptr &&
        is_aligned(data + source.first, source.outer * sizeof(Element), sizeof(Chunk))) {
      int indices[kVector];
#pragma unroll
      for (int vector = 0; vector < kVector; ++vector) {
        const bool gathered = source.outer_sources != nullptr && vector < source.outer_count;
        indices[vector] = gathered ? source.outer_sources[vector] : vector;
      }
#pragma unroll
      for (int vector = 0; vector < kVector; ++vector) {
        const Element* first = data + source.first + indices[vector] * source.outer;
        if (vector < source.outer_count) {
          fill(vectors[vector], [&](int start) { return Chunk::load(first + start); });
        }
      }
      return;
    }
    // Unrolled, this would need registers for 64 addresses. So vectors enter at the end, and move
    // up.
#pragma unroll 1
    for (int vector = 0; vector < kVector; ++vector) {
      const bool exists = vector < source.outer_count;
      const Element* first = data + source.vector(exists ? vector : 0);
#pragma unroll
      for (int i = 0; i < (kVector - 1) * kWords; ++i) {
        vectors[i / kWords][i % kWords] = vectors[i / kWords + 1][i % kWords];
      }
      fill(vectors[kVector - 1], [&](int start) {
        return Chunk::gather(exists ? source.inner_count - start : 0,
                             [&](int i) { return first + source.in_vector(start + i); });
      });
    }
  }

  template <class Load>
  static INSTRIDE_DEVICE void fill(std::uint32_t (&vector)[kWords], Load load) {
#pragma unroll
    for (int word = 0; word < kWords; word += 4) {
      const Chunk chunk = load(word / 4 * Chunk::kCount);
#pragma unroll
      for (int i = 0; i < 4; ++i) vector[word + i] = chunk.words[i];
    }
  }

  INSTRIDE_DEVICE float at(int vector, int i) const {
    return element(vectors[vector][i / kPerWord], i);
  }

  /// As `Encoder::scaled` takes it.
  template <class Encoder>
  INSTRIDE_DEVICE float clamped_at(int vector, int i) const {
    return element(clamped<Encoder, Element>(vectors[vector][i / kPerWord]), i);
  }

  /// The largest magnitude, or NaN if there is one.
  INSTRIDE_DEVICE float amax(int vector) const {
    if constexpr (Chunk::kWide) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kVector; ++i) largest = at_least(largest, fabsf(at(vector, i)));
      return largest;
    } else {
      using Pair = device::PairOf<Element>;
      const auto size = [&](int word) {
        const std::uint32_t bits = vectors[vector][word] & 0x7fff7fffU;
        return reinterpret_cast<const Pair&>(bits);
      };
      const Pair pair = __hmax2_nan(__hmax2_nan(size(0), size(1)), __hmax2_nan(size(2), size(3)));
      const float2 two = unpack<Element>(reinterpret_cast<const std::uint32_t&>(pair));
      return at_least(two.x, two.y);
    }
  }

  INSTRIDE_DEVICE float amax() const {
    float largest = 0;
#pragma unroll
    for (int vector = 0; vector < kVector; ++vector) largest = at_least(largest, amax(vector));
    return largest;
  }

  INSTRIDE_DEVICE float finite_amax() const {
    float largest = amax();
    if (largest <= FLT_MAX) return largest;
    largest = 0;
#pragma unroll
    for (int i = 0; i < kVector * kVector; ++i) {
      const float size = fabsf(at(i / kVector, i % kVector));
      if (size <= FLT_MAX) largest = fmaxf(largest, size);
    }
    return largest;
  }

 private:
  static constexpr int kPerWord = kVector / kWords;

  static INSTRIDE_DEVICE float element(std::uint32_t word, int i) {
    if constexpr (Chunk::kWide) {
      return __uint_as_float(word);
    } else {
      const float2 two = unpack<Element>(word);
      return i % 2 == 0 ? two.x : two.y;
    }
  }
};

/// The largest of the threads' magnitudes. Every thread of the block calls this, once.
INSTRIDE_DEVICE float tile_amax(float own) {
  __shared__ unsigned of_warps[kThreads / 32];
  // Magnitudes are ordered as their bits are, with NaN above all.
  const unsigned of_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(own));
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kWholeWarp, of_warps[threadIdx.x % (kThreads / 32)]));
}

/// Lets a type that has a constructor lie in shared memory.
template <class T>
union Uninitialized {
  INSTRIDE_DEVICE Uninitialized() {}
  T value;
};

/// The encoder of the block that each of a thread tile's lines is in. Every thread of the block
/// makes one at once, and a barrier lies between that and the next.
template <class Encoder>
class BlockEncoders {
 public:
  template <class Element>
  INSTRIDE_DEVICE BlockEncoders(const Problem& p, const Tile& tile, const ThreadTile& thread_tile,
                                const RegisterTile<Element>& values, float tensor_scale)
      : tensor_scale_(tensor_scale) {
    if (kShared && p.squares) {
      share(thread_tile, tile_amax(values.amax()), values.kType);
      return;
    }
    const int bit = ThreadTile::lane_bit_along(p);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      float amax = values.amax(i);
      if (Encoder::kAllowsGroups && i >= tile.nan_line - thread_tile.line) amax = kInfinity;
      amax = at_least(amax, __shfl_xor_sync(kWholeWarp, amax, bit));
      if (kBlock >= kShuffled) amax = at_least(amax, __shfl_xor_sync(kWholeWarp, amax, 2 * bit));
      maxima_[i] = amax;
    }
    if constexpr (kShared) share(thread_tile, line_amax(thread_tile), values.kType);
  }

  INSTRIDE_DEVICE Encoder operator[](int line) const {
    return kShared ? shared_[line].value : Encoder(maxima_[line], tensor_scale_);
  }

  INSTRIDE_DEVICE bool any_extreme(DType dtype) const {
    if constexpr (kShared) {
      return any_shared_extreme_;
    } else {
      float largest = 0;
#pragma unroll
      for (const float amax : maxima_) largest = at_least(largest, amax);
      return Encoder(largest, tensor_scale_).is_extreme(dtype);
    }
  }

 private:
  static constexpr int kBlock = Encoder::kBlockElements, kShuffled = 32;
  static_assert(kBlock == 16 || kBlock == kShuffled || kBlock == kTile);
  /// A block is a whole line of the tile, and one thread does its divisions for all.
  static constexpr bool kShared = kBlock == kTile;

  /// Of line `threadIdx.x`, if the tile has it.
  INSTRIDE_DEVICE float line_amax(const ThreadTile& thread_tile) const {
    __shared__ __align__(16) float parts[kTile / kShuffled][kTile];
    if (thread_tile.own_position % kShuffled == 0) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        parts[thread_tile.own_position / kShuffled][thread_tile.own_line + i] = maxima_[i];
      }
    }
    __syncthreads();
    float amax = 0;
#pragma unroll
    for (const auto& part : parts) amax = at_least(amax, part[threadIdx.x % kTile]);
    return amax;
  }

  INSTRIDE_DEVICE void share(const ThreadTile& thread_tile, float amax, DType dtype) {
    __shared__ __align__(16) Uninitialized<Encoder> of_lines[kTile];
    bool is_extreme = false;
    if (threadIdx.x < kTile) {
      const Encoder own(amax, tensor_scale_);
      of_lines[threadIdx.x].value = own;
      is_extreme = own.is_extreme(dtype);
    }
    any_shared_extreme_ = __syncthreads_or(is_extreme) != 0;
    shared_ = of_lines + thread_tile.own_line;
  }

  float tensor_scale_;
  float maxima_[kVector];
  const Uninitialized<Encoder>* shared_ = nullptr;
  bool any_shared_extreme_ = false;
};

}  // namespace instride::quant::gpu
