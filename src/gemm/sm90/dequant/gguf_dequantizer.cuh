// As b_dequantizer.cuh, for GGUF's blocks, which hold their own scales.
#pragma once

#include "gemm/sm90/dequant/b_dequantizer.cuh"
#include "quant/gpu/quant_map.cuh"

namespace instride::gemm::sm90 {

/// Has the members of a `BDequantizer`. A thread has lines g and g + 8 of its warp's 16.
template <class T, class Traits>
class GgufDequantizer {
 public:
  using Result = Fragment<T, 32>;
  static constexpr Format kFormat = Traits::kFormat;
  static constexpr unsigned kQuarters = max(kQuantizedStepK, Traits::kBlockElements) / 64;

  /// After the shuffle ptxas keeps what follows from the lane, and does not read it again in a
  /// loop.
  INSTRIDE_DEVICE GgufDequantizer(unsigned warp, unsigned lane)
      : warp_(warp % 8), lane_(__shfl_sync(kWholeWarp, lane, lane)) {}

  /// A long block's quants go to registers at once. The compiler would load them again after every
  /// wgmma.
  INSTRIDE_DEVICE void begin_step(const unsigned char* stage, unsigned step) {
    first_ = stage + (16 * warp_ + lane_ / 4) * kPitch + step * kStepBytes % 16;
    if constexpr (kLong) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const Block block = block_at(second, 0);
#pragma unroll
        for (int i = 0; i < kKeptWords; ++i) kept_[second][i] = block.bytes(16 * i);
        if constexpr (kSharesMaps) {
          maps_[second][0] = map_of(block, {lane_ % 4, 0});
          maps_[second][1] = map_of(block, {lane_ % 4, 32});
        }
      }
    }
  }

  /// With long blocks the compiler must know `quarter`.
  template <unsigned Half>
  INSTRIDE_DEVICE Result dequantize(unsigned quarter) const {
    quarter %= kQuarters;
    Result result;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const Map shared = kSharesMaps ? from_quad(maps_[second][Half], quarter) : Map{};
#pragma unroll
      for (unsigned slice = 0; slice < 2; ++slice) {
        uint2 pairs;
        if constexpr (kLong) {
          const quant::Position i{quarter, 32 * Half + 16 * slice};
          pairs = mapped(Traits::quants(KeptBlock{block_at(second, 0), kept_[second]}, i),
                         kSharesMaps ? shared : map_of(block_at(second, 0), i));
        } else {
          constexpr unsigned kRuns = Traits::kBlockElements / 32;
          pairs = of_short_block(block_at(second, 2 / kRuns * quarter + Half / kRuns),
                                 Half % kRuns * 32 + 16 * slice);
        }
        result.slices[slice][second] = pairs.x;
        result.slices[slice][2 + second] = pairs.y;
      }
    }
    return result;
  }

 private:
  static constexpr int kPitch = pitch_of(kFormat), kStepBytes = step_bytes_of(kFormat);
  static constexpr int kBlockBytes = Traits::kBlockBytes, kKeptWords = kBlockBytes / 16;
  /// A step is one block. Otherwise a block is 32 or 64 elements.
  static constexpr bool kLong = kQuarters == 4;
  /// Each thread of a quad unpacks one quarter's scales for all.
  static constexpr bool kSharesMaps = Traits::kHasSlowScales;
  using Map = quant::GgufMap<Traits>;

  /// As quant/formats/gguf.hpp asks, for the thread's four elements of a slice.
  struct Block {
    const unsigned char* first;
    unsigned own, zero;

    /// In a register, where a known constant would be moved for each use.
    INSTRIDE_DEVICE std::uint32_t table(std::uint32_t word) const { return word + zero; }

    INSTRIDE_DEVICE std::uint32_t operator[](unsigned index) const { return first[index]; }

    INSTRIDE_DEVICE unsigned later(int n) const { return own + n % 2 + n / 2 * 8; }

    INSTRIDE_DEVICE std::uint32_t bytes(unsigned index) const {
      const Block from{first + own, own, zero};
      return from.two(index) + from.two(index + 8) * 0x10000U;
    }

    INSTRIDE_DEVICE std::uint32_t two(unsigned index) const {
      if (kBlockBytes % 2 != 0) return first[index] + first[index + 1] * 0x100U;
      return *reinterpret_cast<const std::uint16_t*>(first + index);
    }

    INSTRIDE_DEVICE Float16 half(unsigned index) const {
      return *reinterpret_cast<const Float16*>(first + index);
    }

    INSTRIDE_DEVICE float float16(unsigned index) const { return half(index); }
  };

  /// Reads from registers what `begin_step` put there. The compiler knows each `index`.
  struct KeptBlock : Block {
    const std::uint32_t (&words)[kKeptWords];

    INSTRIDE_DEVICE std::uint32_t bytes(unsigned index) const {
      return index % 16 == 0 && index / 16 < kKeptWords ? words[index / 16] : Block::bytes(index);
    }
  };

  INSTRIDE_DEVICE Block block_at(int second, unsigned index) const {
    return {first_ + 8 * second * kPitch + index * kBlockBytes, lane_ % 4 * 2, lane_ / 32};
  }

  static INSTRIDE_DEVICE Map map_of(const Block& block, quant::Position i) {
    return Map::of(Traits::scale_min(block, i));
  }

  static INSTRIDE_DEVICE Map from_quad(const Map& own, unsigned lane) {
    return {__shfl_sync(kWholeWarp, own.scale, lane, 4),
            __shfl_sync(kWholeWarp, own.offset, lane, 4)};
  }

  static INSTRIDE_DEVICE uint2 mapped(std::uint32_t quants, const Map& map) {
    return {pack<T>(map(quants, 0), map(quants, 1)), pack<T>(map(quants, 2), map(quants, 3))};
  }

  static INSTRIDE_DEVICE uint2 of_short_block(const Block& block, quant::Position i) {
    const std::uint32_t quants = Traits::quants(block, i);
    if constexpr (Traits::kHasOneScale && !kIsBFloat16<T>) {
      // The scale is a float16 too, so one rounding gives the value.
      const auto pair = [&](unsigned picks) {
        const std::uint32_t bits = __byte_perm(quants, block.table(0x64), picks);
        const __half2 sum =
            __hsub2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(1024 + Traits::kZero));
        const __half2 two = __hmul2(sum, __half2half2(block.half(0)));
        return reinterpret_cast<const std::uint32_t&>(two);
      };
      return {pair(0x4140), pair(0x4342)};
    } else {
      return mapped(quants, map_of(block, i));
    }
  }

  const unsigned warp_, lane_;
  const unsigned char* first_ = nullptr;
  std::uint32_t kept_[2][kKeptWords] = {};
  Map maps_[2][2] = {};
};

}  // namespace instride::gemm::sm90
