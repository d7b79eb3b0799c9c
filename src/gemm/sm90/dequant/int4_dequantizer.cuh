// As b_dequantizer.cuh, for the int4 formats.
#pragma once

#include "gemm/sm90/dequant/b_dequantizer.cuh"
#include "quant/gpu/quant_map.cuh"

namespace instride::gemm::sm90 {

/// Has the members and the lines of a `BDequantizer`. A slab that is stored `Across` K has rows of
/// 64 words, or of 8 if a word has eight lines. Neither is swizzled.
template <class T, class Traits, bool Across>
class Int4Dequantizer {
 public:
  using Result = Fragment<T, 32>;
  static constexpr Format kFormat = Traits::kFormat;
  static constexpr unsigned kQuarters = kQuantizedStepK / 64;

  INSTRIDE_DEVICE Int4Dequantizer(unsigned warp, unsigned lane) : warp_(warp % 8), lane_(lane) {}

  INSTRIDE_DEVICE void begin_step(const unsigned char* stage, unsigned /*step*/) { stage_ = stage; }

  template <unsigned Half>
  INSTRIDE_DEVICE Result dequantize(unsigned quarter) const {
    const unsigned run = quarter % kQuarters * 2 + Half;
    const auto* scales = reinterpret_cast<const std::uint32_t*>(stage_ + 2 * kSlabBytes);
    Result result;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const std::uint32_t both = scales[run * kBlockColumns + line(second)];
      const auto map =
          quant::QuantMap<>::with_zero(__uint_as_float(both & ~kZeroBits), both & kZeroBits);
      std::uint32_t pairs[4];
      if constexpr (Traits::kPacksLines) {
        of_packed_lines(run, second, map, pairs);
      } else {
        quant::pairs_of_int4<T>(own_bytes(run, second), map, pairs);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) result.slices[i / 2][i % 2 * 2 + second] = pairs[i];
    }
    return result;
  }

 private:
  static constexpr unsigned kSlabBytes = kSlabLines * pitch_of(kFormat);

  /// Of the block's 128.
  INSTRIDE_DEVICE unsigned line(int second) const {
    return 16 * warp_ + (Across ? lane_ / 4 * 2 + second : lane_ / 4 + 8 * second);
  }

  /// The thread's byte of each of a line's four words in a run of 32.
  INSTRIDE_DEVICE std::uint32_t own_bytes(unsigned run, int second) const {
    Chunk<T> chunk;
    if constexpr (Across) {
      const auto* pairs = reinterpret_cast<const uint2*>(stage_ + warp_ / 4 * kSlabBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 two = pairs[(4 * run + i) * kSlabLines / 2 + warp_ % 4 * 8 + lane_ / 4];
        chunk.words[i] = second == 0 ? two.x : two.y;
      }
    } else {
      chunk = Chunk<T>::load(stage_ + line(second) * 64 + (lane_ / 8 ^ run) * 16);
    }
    const unsigned picks = lane_ % 4 * 0x11 + 0x40;
    return __byte_perm(__byte_perm(chunk.words[0], chunk.words[1], picks),
                       __byte_perm(chunk.words[2], chunk.words[3], picks), 0x5410);
  }

  /// The thread's two lines lie in one word, 16 bits apart.
  INSTRIDE_DEVICE void of_packed_lines(unsigned run, int second, quant::QuantMap<> map,
                                       std::uint32_t (&pairs)[4]) const {
    const auto* words = reinterpret_cast<const std::uint32_t*>(stage_ + warp_ / 4 * kSlabBytes) +
                        (32 * run + lane_ % 4 * 2) * 8 + warp_ % 4 * 2 + lane_ / 16;
    const auto value = [&](int k) {
      return map(words[8 * k] >> lane_ / 4 % 4 * 4 & 0x000f000f, 2 * second);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(value(8 * i), value(8 * i + 1));
  }

  const unsigned warp_, lane_;
  const unsigned char* stage_ = nullptr;
};

}  // namespace instride::gemm::sm90
