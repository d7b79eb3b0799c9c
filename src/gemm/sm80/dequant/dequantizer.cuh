// The kernel for quantised factors, which expands them into the squares that plain ones are copied
// to. Each thread loads its patch (patch.hpp) before a step's products, and expands it after them.
#pragma once

#include "gemm/sm80/dequant/thread_tile.hpp"
#include "gemm/sm80/main_loop.cuh"
#include "quant/gpu/expand.cuh"

namespace instride::gemm::sm80 {

/// As a `Loader`, for an operand that may be quantised.
template <class T>
class Expander {
 public:
  INSTRIDE_DEVICE Expander(const Coded& coded, const Side& side) : coded_(coded), side_(side) {
    if (coded.present) stretch_ = Patch::stretch_of(coded, side.tile);
  }

  INSTRIDE_DEVICE void start(Tile64<T> (&squares)[2], int depth) {
    if (!coded_.present) {
      // Made anew for each step, as its addresses would take the registers of `fetched_`.
      Side side = side_;
      side.line_end = unhoisted(side.line_end);
      return Loader<T>(side).start(squares, depth);
    }
    const Patch patch = own_patch(depth);
    if (!patch.is_whole()) return;
    if (!quant::is_gguf(coded_.problem.format)) return patch.fetch(fetched_);
    const int own_byte = Patch::chunk_of(threadIdx.x) * coded_.blocks.bytes / 8;
#pragma unroll
    for (int row = 0; row < kRun; ++row) prefetch_to_l2(patch.block(row).first + own_byte);
  }

  INSTRIDE_DEVICE void finish(Tile64<T> (&squares)[2], int depth) const {
    if (!coded_.present) return;
    const Patch patch = own_patch(depth);
    const Target target{squares[Patch::square_of(threadIdx.x)], unhoisted(threadIdx.x)};
    if (patch.is_whole()) {
      quant::with_decoder(coded_.problem.format, [&]<class Decoder>() {
        if constexpr (quant::is_gguf(Decoder::kFormat)) {
          decode<Decoder>(patch, target);
        } else {
          coded_.lengthwise ? expand<Decoder, true>(target) : expand<Decoder, false>(target);
        }
      });
    } else {
#pragma unroll 1
      for (int i = 0; i < patch.rows() * kRun; ++i) {
        reinterpret_cast<T*>(&target[i / kRun])[i % kRun] = T{patch.value(i / kRun, i % kRun)};
      }
    }
#pragma unroll 1
    for (int row = patch.rows(); row < kRun; ++row) target[row] = {};
  }

  /// What the sums have yet to be divided by.
  INSTRIDE_DEVICE float divisor() const {
    const quant::Problem& p = coded_.problem;
    return coded_.present && p.format == Format::nvfp4 ? *p.tensor_scale : 1;
  }

 private:
  /// The thread's chunks in the rows of its patch.
  struct Target {
    Tile64<T>& square;
    unsigned thread;

    INSTRIDE_DEVICE Chunk<T>& operator[](int row) const {
      const int offset = square.offset(Patch::row_of(thread) + row, Patch::chunk_of(thread));
      return *reinterpret_cast<Chunk<T>*>(square.bytes + offset);
    }
  };

  INSTRIDE_DEVICE Patch own_patch(int depth) const {
    return {coded_, stretch_, side_, depth, unhoisted(threadIdx.x)};
  }

  template <class Codec, bool Lengthwise>
  INSTRIDE_DEVICE void expand(const Target& target) const {
    using Scale = quant::PairScale<T, Codec>;
    const auto scale = [&](int i) { return fetched_.scale<typename Codec::Scale>(i); };
#pragma unroll
    for (int row = 0; row < kRun; ++row) {
      const std::uint64_t codes = fetched_.codes<Scale::kBits, Lengthwise>(row);
      Chunk<T> chunk;
#pragma unroll
      for (int word = 0; word < 4 / Scale::kPairs; ++word) {
        std::uint32_t pairs[Scale::kPairs];
        Scale::unscaled(static_cast<std::uint32_t>(codes >> 32 * word), pairs);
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
  template <class Decoder>
  INSTRIDE_DEVICE void decode(const Patch& patch, const Target& target) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < patch.rows(); first += kAtOnce) {
      Chunk<T> chunks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float values[kRun];
        patch.decode<Decoder>(patch.block(first + i), values);
        chunks[i] = Chunk<T>::round(values);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) target[first + i] = chunks[i];
    }
  }

  const Coded& coded_;
  const Side side_;
  quant::Stretch stretch_;
  Fetched fetched_;
};

/// Its steps are flush with a group's start, as the blocks are.
template <class T>
__global__ void __launch_bounds__(kThreads)
    expanding_kernel(const __grid_constant__ CodedWork work) {
  multiply_tile<T>(work, [&](const Tile& tile, Accumulator<64>(&sums)[4]) {
    Expander<T> a(work.a_codes, side_a(work, tile)), b(work.b_codes, side_b(work, tile));
    add_steps<T>(sums, work, tile, max(tile.first_depth, 0), a, b);
    return work.finish.alpha / a.divisor() / b.divisor();
  });
}

template <class T>
Status multiply_quantized(const Work& work, const Product& product, const Launch& launch) {
  return launch_kernel<expanding_kernel<T>>(grid_of<T>(work), CodedWork(work, product), launch);
}

}  // namespace instride::gemm::sm80
