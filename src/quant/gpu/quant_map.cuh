// From small unsigned integers, a byte each, to their values: for GGUF and the int4 formats.
#pragma once

#include "quant/formats/gguf.hpp"
#include "quant/gpu/convert.cuh"

namespace instride::quant {

/// A quant becomes a number by taking a byte of `kBase`, to which it then adds itself. One fma then
/// gives its value.
template <int Zero = 0, bool HugeScales = false>
struct QuantMap {
  static constexpr float kBase = Zero < 128 ? 128 : 32768;
  static constexpr auto kBaseBits = std::bit_cast<std::uint32_t>(kBase);

  float scale, offset;

  static INSTRIDE_DEVICE QuantMap of(ScaleMin given) {
    return {given.scale, fmaf(given.scale, -(kBase + Zero), -given.minimum)};
  }

  static INSTRIDE_DEVICE QuantMap with_zero(float scale, std::uint32_t zero) {
    return {scale, -scale * __uint_as_float(kBaseBits + (zero << 16))};
  }

  /// Of byte `n`. `base` has the bits of `kBase`, for a caller that keeps them in a register.
  INSTRIDE_DEVICE float operator()(std::uint32_t quants, int n,
                                   std::uint32_t base = kBaseBits) const {
    const float number = __uint_as_float(
        __byte_perm(quants, base, kBase == 128 ? 0x7044 + 0x100 * n : 0x7404 + 0x10 * n));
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

}  // namespace instride::quant
