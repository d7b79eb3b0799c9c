// Dequantises a from its slabs into a stage in 16 bits, 64 of K at a time.
#pragma once

#include "device/chunk.cuh"
#include "gemm/sm90/quantized_operand.cuh"
#include "quant/gpu/convert.cuh"

namespace instride::gemm::sm90 {

/// Dequantises half of a step of two slabs. A warp makes 32 rows of one panel: 32 lines, or 32 of K
/// if the slabs are stored `Across` that, which only 8-bit ones are.
template <class T, class Traits, bool Across>
class ADequantizer {
 public:
  static constexpr int kWarpBytes = 32 * kPanelRowBytes;

  /// The thread's quants for eight chunks, and their scales.
  struct Loaded {
    std::uint32_t quants[8][Traits::Element::kBits / 4];
    std::uint32_t scales[Across ? 8 : 1];
  };

  INSTRIDE_DEVICE ADequantizer(unsigned warp, unsigned lane) : warp_(warp % 4), lane_(lane) {}

  INSTRIDE_DEVICE Loaded load(const unsigned char* slabs, const StepScales& scales,
                              unsigned half) const {
    Loaded loaded;
    if constexpr (Across) {
      // A thread has 8 lines, in every fourth row.
      const unsigned first = warp_ / 2 * kQuantizedStepK + 64 * half + warp_ % 2 * 32;
#pragma unroll
      for (unsigned i = 0; i < 8; ++i) {
        const unsigned row = 4 * i + lane_ / 8, swizzled = lane_ % 8 ^ (2 * i % 4 + lane_ / 16) * 2;
        const uint2 two =
            *reinterpret_cast<const uint2*>(slabs + (first + row) * kSlabLines + 8 * swizzled);
        loaded.quants[i][0] = two.x;
        loaded.quants[i][1] = two.y;
      }
      const std::uint32_t* words = scales.words[0] + warp_ / 2 * kSlabLines + lane_ % 8 * 8;
      const Chunk<T> fours[2] = {Chunk<T>::load(words), Chunk<T>::load(words + 4)};
#pragma unroll
      for (int i = 0; i < 8; ++i) loaded.scales[i] = fours[i / 4].words[i % 4];
    } else {
      // A thread has a line.
      constexpr unsigned kRowBytes = 16 * Scale::kBits, kChunks = Scale::kBits / 2;
      const unsigned line = 32 * warp_ + lane_;
      const unsigned own = line * kRowBytes + 16 * (Scale::kBits == 8 ? lane_ % 8 : lane_ / 2 % 4);
#pragma unroll
      for (unsigned i = 0; i < kChunks; ++i) {
        const auto [words] = Chunk<T>::load(slabs + (own ^ 16 * kChunks * half ^ 16 * i));
#pragma unroll
        for (unsigned j = 0; j < 4; ++j) loaded.quants[(4 * i + j) / kWords][j % kWords] = words[j];
      }
      loaded.scales[0] = scales.words[Traits::kBlockElements == 16 ? half : 0][line];
    }
    return loaded;
  }

  INSTRIDE_DEVICE void dequantize(const Loaded& loaded, unsigned char* rows, unsigned half) const {
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) {
      std::uint32_t pairs[kWords][Scale::kPairs];
#pragma unroll
      for (int j = 0; j < kWords; ++j) Scale::unscaled(loaded.quants[i][j], pairs[j]);
      const auto word = [&](int pair) {
        return scale_of(loaded, half, i, pair)(pairs[pair / Scale::kPairs][pair % Scale::kPairs]);
      };
      const unsigned row = Across ? 4 * i + lane_ / 8 : lane_, chunk = Across ? lane_ % 8 : i;
      const unsigned swizzle = Across ? 4 * i % 8 + lane_ / 8 : lane_ % 8;
      *reinterpret_cast<uint4*>(rows + row * kPanelRowBytes + (chunk ^ swizzle) * 16) = {
          word(0), word(1), word(2), word(3)};
    }
  }

 private:
  using Scale = quant::PairScale<T, Traits>;
  static constexpr int kWords = Scale::kBits / 4;
  static_assert(!Across || Traits::kBlockElements >= 32,
                "a thread loads one word of scales a line");

  INSTRIDE_DEVICE Scale scale_of(const Loaded& loaded, unsigned half, unsigned chunk,
                                 int pair) const {
    const unsigned byte =
        Traits::kBlockElements == 16 ? chunk / 2 : 2 * half + (Across ? warp_ % 2 : chunk / 4);
    const auto of = [&](std::uint32_t word) -> typename Traits::Scale {
      if constexpr (Traits::kScaleBytes == 4) return __uint_as_float(word);
      return __byte_perm(word, 0, 0x4440 + byte);
    };
    return {of(loaded.scales[Across ? 2 * pair : 0]), of(loaded.scales[Across ? 2 * pair + 1 : 0])};
  }

  const unsigned warp_, lane_;
};

}  // namespace instride::gemm::sm90
