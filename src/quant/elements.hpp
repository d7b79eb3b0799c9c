// The small types of elements and scales. Casts round to nearest even and saturate.
#pragma once

#include <cfloat>
#include <cmath>

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include "core/portable.hpp"

namespace instride::quant {

INSTRIDE_PORTABLE std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

INSTRIDE_PORTABLE float float_of(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

/// Byte i of the result is the byte of (a, b) that hexadecimal digit i of `picks` names.
INSTRIDE_PORTABLE std::uint32_t byte_perm(std::uint32_t a, std::uint32_t b, std::uint32_t picks) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, picks);
#else
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    result |= (((picks & 4) != 0 ? b : a) >> picks % 4 * 8 & 0xff) << 8 * i;
  }
  return result;
#endif
}

/// These two give `bound` for a `value` of NaN.
INSTRIDE_PORTABLE float min_number(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fminf(value, bound);
#else
  return value < bound ? value : bound;
#endif
}

INSTRIDE_PORTABLE float max_number(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fmaxf(value, bound);
#else
  return value > bound ? value : bound;
#endif
}

inline constexpr std::uint32_t kInfinityBits = 0x7f800000U;
inline constexpr std::uint32_t kNanBits = 0x7fc00000U;

/// A sign, an exponent and a mantissa. Magnitudes from `FirstSpecial` up are NaN, but for an
/// infinity where the mantissa is 0.
template <int ExponentBits, int MantissaBits, std::uint32_t FirstSpecial>
struct SmallFloat {
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int kShift = 23 - MantissaBits;
  static constexpr std::uint32_t kSign = 1U << (kBits - 1);
  static constexpr std::uint32_t kRebias = (127U - kBias) << 23;
  static constexpr float kLargest = std::bit_cast<float>(((FirstSpecial - 1) << kShift) + kRebias);
  static constexpr float kSmallest = 1.0F / (1 << (kBias - 1 + MantissaBits));

  static INSTRIDE_PORTABLE float decode(std::uint32_t stored) {
    const std::uint32_t magnitude = stored & (kSign - 1);
    const std::uint32_t mantissa = stored & ((1U << MantissaBits) - 1);
    std::uint32_t bits = (magnitude << kShift) + kRebias;
    if (magnitude == mantissa) bits = bits_of(static_cast<float>(mantissa) * kSmallest);
    if (magnitude >= FirstSpecial) bits = mantissa == 0 ? kInfinityBits : kNanBits;
    return float_of(bits | (stored & kSign) << (32 - kBits));
  }
};

struct Binary32 {
  using Stored = float;

  static INSTRIDE_PORTABLE float decode(float stored) { return stored; }
};

using Binary16 = SmallFloat<5, 10, 0x7c00>;

template <int ExponentBits, std::uint32_t FirstSpecial>
struct Float8 : SmallFloat<ExponentBits, 7 - ExponentBits, FirstSpecial> {
  using Stored = std::uint8_t;

  static INSTRIDE_PORTABLE std::uint32_t encode(float value) {
    constexpr std::uint32_t kLeastNormal = Float8::kRebias + (1U << 23);
    const float magnitude = fabsf(value) > Float8::kLargest ? Float8::kLargest : fabsf(value);
    const std::uint32_t binade = max(bits_of(magnitude) & kInfinityBits, kLeastNormal);
    // Floats just above this are as far apart as the binade's numbers, so the addition rounds.
    const std::uint32_t base = binade + (Float8::kShift << 23);
    const std::uint32_t steps = bits_of(magnitude + float_of(base)) - base;
    const std::uint32_t stored = steps + ((binade - kLeastNormal) >> Float8::kShift);
    // NaN takes a huge number of steps, and counts as positive.
    return min(stored, 0x7fU) | (bits_of(min_number(value, 1)) >> 24 & 0x80U);
  }

  static INSTRIDE_PORTABLE std::uint32_t encode_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                    ExponentBits == 4 ? __NV_E4M3 : __NV_E5M2);
#else
    return encode(low) | encode(high) << 8;
#endif
  }
};

using E4M3 = Float8<4, 0x7f>;
using E5M2 = Float8<5, 0x7c>;

struct E2M1 : SmallFloat<2, 1, 8> {
  /// The bits without the sign. NaN gives 7.
  static INSTRIDE_PORTABLE std::uint32_t encode_magnitude(float value) {
    // It is the least of four lines in m, each rounded by adding 2^23. The products are exact, so
    // it does not matter whether the compiler fuses them.
    constexpr float kBase = 0x1p23F;
    const float m = fabsf(value);
    const float stored = min_number(min_number(m * 2 + kBase, m + (kBase + 2)),
                                    min_number(m * 0.5F + (kBase + 4), kBase + 7));
    return bits_of(stored) - bits_of(kBase);
  }
};

struct Int8 {
  static constexpr int kBits = 8;

  static INSTRIDE_PORTABLE float decode(std::uint32_t stored) {
    return static_cast<std::int8_t>(stored);
  }
};

/// 2^(stored - 127), or NaN for 255.
struct E8M0 {
  using Stored = std::uint8_t;
  static constexpr std::uint32_t kOne = 127;

  static INSTRIDE_PORTABLE float decode(std::uint32_t stored) {
    return float_of(stored == 255 ? kNanBits : max(stored << 23, kLeastBits));
  }

  /// The least exponent below 255 that reaches `value`, whose sign bit is clear, or else 255.
  static INSTRIDE_PORTABLE std::uint32_t encode_up(float value) {
    const std::uint32_t bits = bits_of(value);
    return bits <= kLeastBits ? 0 : min((bits + 0x7fffffU) >> 23, 255U);
  }

  static INSTRIDE_PORTABLE float reciprocal(std::uint32_t stored) {
    return decode((254 - stored) & 0xff);
  }

 private:
  static constexpr std::uint32_t kLeastBits = 0x400000U;  ///< 2^-127 is subnormal in float32.
};

}  // namespace instride::quant
