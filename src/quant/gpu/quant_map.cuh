// From small unsigned integers, a byte each, to their values: for GGUF and the int4 formats.
#pragma once

#include "quant/formats/gguf.hpp"
#include "quant/gpu/convert.cuh"

namespace instride::quant {

/// A quant becomes a number by adding itself to the bits of `kBase`, in a dot product of bytes, as
/// the unit that permutes bytes is the busiest. One fma then gives its value.
template <int Zero = 0, bool HugeScales = false>
struct QuantMap {
  static constexpr float kBase = 256;
  static constexpr auto kBaseBits = std::bit_cast<std::uint32_t>(kBase);

  float scale, offset;

  static INSTRIDE_DEVICE QuantMap of(ScaleMin given) {
    return {given.scale, fmaf(given.scale, -(kBase + Zero), -given.minimum)};
  }

  static INSTRIDE_DEVICE QuantMap with_zero(float scale, std::uint32_t zero) {
    return {scale, -scale * __uint_as_float(kBaseBits + (zero << 15))};
  }

  /// Of byte `n`. `base` has the bits of `kBase`, for a caller that keeps them in a register.
  INSTRIDE_DEVICE float operator()(std::uint32_t quants, int n,
                                   std::uint32_t base = kBaseBits) const {
    const std::uint32_t place = n % 2 == 0 ? 0x8000 : 0x80000000;
    const float number =
        __uint_as_float(n < 2 ? __dp2a_lo(place, quants, base) : __dp2a_hi(place, quants, base));
    return HugeScales ? (number - (kBase + Zero)) * scale : fmaf(number, scale, offset);
  }
};

template <class Traits>
using GgufMap = QuantMap<Traits::kZero, Traits::kHasHugeScales>;

/// The values of a word's eight nibbles, in order.
template <class T>
INSTRIDE_DEVICE void pairs_of_int4(std::uint32_t word, QuantMap<> map, std::uint32_t (&pairs)[4]) {
  const std::uint32_t base = as_table(map.kBaseBits);
  const std::uint32_t even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = device::pack<T>(map(even, i, base), map(odd, i, base));
}

/// The same, but that pair i has nibbles i and i + 4.
template <class T>
INSTRIDE_DEVICE void interleaved_int4(std::uint32_t word, QuantMap<> map,
                                      std::uint32_t (&pairs)[4]) {
  const std::uint32_t base = as_table(map.kBaseBits);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t quants = word >> i % 2 * 4 & 0x0f0f0f0f;
    pairs[i] = device::pack<T>(map(quants, i / 2, base), map(quants, i / 2 + 2, base));
  }
}

/// For a scale of type T, two quants at a time. Only the last multiplication rounds.
template <class T>
struct PairMap {
  /// The number whose last bit is worth 1.
  static constexpr std::uint32_t kBase = device::kIsBFloat16<T> ? 0x43004300 : 0x64006400;

  INSTRIDE_DEVICE PairMap(std::uint32_t scale_bits, std::uint32_t zero_point)
      : scale(scale_bits * 0x10001), zero(zero_point * 0x10001 + kBase) {}

  std::uint32_t scale, zero;
};

template <class T>
INSTRIDE_DEVICE void interleaved_int4(std::uint32_t word, PairMap<T> map,
                                      std::uint32_t (&pairs)[4]) {
  using Pair = device::PairOf<T>;
  const std::uint32_t base = as_table(map.kBase);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t numbers = (word >> 4 * i & 0x000f000f) | base;
    const Pair less_zero =
        __hsub2(reinterpret_cast<const Pair&>(numbers), reinterpret_cast<const Pair&>(map.zero));
    pairs[i] = multiply_pairs<T>(reinterpret_cast<const std::uint32_t&>(less_zero), map.scale);
  }
}

}  // namespace instride::quant
