// Dequantises an operand into the panels that plain ones are copied to. Each thread loads its
// `ThreadTile` before a step's MMA, and dequantises it afterwards.
#pragma once

#include "gemm/sm80/dequant/thread_tile.hpp"
#include "gemm/sm80/main_loop.cuh"
#include "quant/gpu/convert.cuh"

namespace instride::gemm::sm80 {

/// As a `Loader`, for an operand that may be quantised.
template <class T>
class Dequantizer {
 public:
  INSTRIDE_DEVICE Dequantizer(const DequantSource& source, const OperandTile& side)
      : source_(source), side_(side) {
    if (source.present) segment_ = ThreadTile::segment_of(source, side.tile);
  }

  INSTRIDE_DEVICE void start(Tile64<T> (&panels)[2], int k) {
    if (!source_.present) {
      // Made anew for each step, as its addresses would take the registers of `fetched_`.
      OperandTile side = side_;
      side.line_end = unhoisted(side.line_end);
      return Loader<T>(side).start(panels, k);
    }
    const ThreadTile thread_tile = own_tile(k);
    if (!thread_tile.is_whole()) return;
    if (!quant::is_gguf(source_.problem.format)) return thread_tile.fetch(fetched_);
    const int own_byte = ThreadTile::chunk_of(threadIdx.x) * source_.block.bytes / 8;
#pragma unroll
    for (int row = 0; row < kVector; ++row) prefetch_to_l2(thread_tile.block(row) + own_byte);
  }

  INSTRIDE_DEVICE void finish(Tile64<T> (&panels)[2], int k) const {
    if (!source_.present) return;
    const ThreadTile thread_tile = own_tile(k);
    const Target target{panels[ThreadTile::panel_of(threadIdx.x)], unhoisted(threadIdx.x)};
    if (thread_tile.is_whole()) {
      quant::with_format(source_.problem.format, [&]<class Traits>() INSTRIDE_INLINED {
        if constexpr (Traits::kIsGguf) {
          dequantize_gguf<Traits>(thread_tile, target);
        } else if constexpr (!Traits::kIsInt4) {
          source_.lengthwise ? dequantize<Traits, true>(target) : dequantize<Traits, false>(target);
        }
      });
    } else {
      by_elements(source_, segment_, side_.operand, side_.tile,
                  {side_.first_line, side_.second_line, side_.line_end, side_.k_end}, k, target);
    }
#pragma unroll 1
    for (int row = thread_tile.rows(); row < kVector; ++row) target[row] = {};
  }

  /// What multiplies the accumulators, under the tensor scale that the values lack.
  INSTRIDE_DEVICE float scaled(float factor) const {
    const quant::TensorScale& scale = source_.problem.tensor_scale;
    return scale.has_halves() ? factor : scale.applied_to(factor, segment_.matrix, 0);
  }

 private:
  /// The thread's chunks in the rows of its thread tile.
  struct Target {
    Tile64<T>& panel;
    unsigned thread;

    INSTRIDE_DEVICE Chunk<T>& operator[](int row) const {
      const int offset =
          panel.offset(ThreadTile::row_of(thread) + row, ThreadTile::chunk_of(thread));
      return *reinterpret_cast<Chunk<T>*>(panel.bytes + offset);
    }
  };

  /// Not inlined, since it has every format and four callers. It refers to none of their registers.
  static __device__ __noinline__ void by_elements(const DequantSource& source,
                                                  quant::Segment segment, const Operand& operand,
                                                  Tile tile, int4 bounds, int k, Target target) {
    const OperandTile side{operand, tile, bounds.x, bounds.y, bounds.z, bounds.w};
    const ThreadTile thread_tile(source, segment, side, k, target.thread);
#pragma unroll 1
    for (int i = 0; i < thread_tile.rows() * kVector; ++i) {
      reinterpret_cast<T*>(&target[i / kVector])[i % kVector] =
          T{thread_tile.value(i / kVector, i % kVector)};
    }
  }

  INSTRIDE_DEVICE ThreadTile own_tile(int k) const {
    return {source_, segment_, side_, k, unhoisted(threadIdx.x)};
  }

  template <class Traits, bool Lengthwise>
  INSTRIDE_DEVICE void dequantize(const Target& target) const {
    using Scale = quant::PairScale<T, Traits>;
    const auto scale = [&](int i) { return fetched_.scale<typename Traits::Scale>(i); };
#pragma unroll
    for (int row = 0; row < kVector; ++row) {
      const std::uint64_t quants = fetched_.quants<Scale::kBits, Lengthwise>(row);
      Chunk<T> chunk;
#pragma unroll
      for (int word = 0; word < 4 / Scale::kPairs; ++word) {
        std::uint32_t pairs[Scale::kPairs];
        Scale::unscaled(static_cast<std::uint32_t>(quants >> 32 * word), pairs);
#pragma unroll
        for (int i = 0; i < Scale::kPairs; ++i) {
          const int pair = word * Scale::kPairs + i;
          chunk.words[pair] = Scale(scale(Lengthwise ? row : 2 * pair),
                                    scale(Lengthwise ? row : 2 * pair + 1))(pairs[i]);
        }
      }
      target[row] = chunk;
    }
  }

  /// Four rows at a time, so that their loads are in flight together.
  template <class Traits>
  INSTRIDE_DEVICE void dequantize_gguf(const ThreadTile& thread_tile, const Target& target) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < thread_tile.rows(); first += kAtOnce) {
      Chunk<T> chunks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float values[kVector];
        thread_tile.dequantize_gguf<Traits>(thread_tile.block(first + i), values);
        chunks[i] = Chunk<T>::round(values);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) target[first + i] = chunks[i];
    }
  }

  const DequantSource& source_;
  const OperandTile side_;
  quant::Segment segment_;
  Fetched fetched_;
};

}  // namespace instride::gemm::sm80
