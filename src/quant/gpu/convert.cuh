// Conversions in registers between quants and pairs of a 16-bit type.
#pragma once

#include <instride/core.hpp>

#include "device/numeric.cuh"
#include "quant/elements.hpp"

namespace instride::quant {

/// The float16 bits of 2^-8 times each of two E4M3 quants.
INSTRIDE_PORTABLE constexpr std::uint32_t shifted_e4m3(std::uint32_t quants) {
  const std::uint32_t spread = (quants & 0xff) << 7 | (quants & 0xff00) << 15;
  const std::uint32_t sizes = spread & 0x3f803f80, nans = (sizes + 0x00800080) & 0x40004000;
  return (spread & 0x40004000) << 1 | nans | sizes;
}

static_assert(shifted_e4m3(0xb838) == 0x9c001c00 && shifted_e4m3(0x017e) == 0x00803f00 &&
              shifted_e4m3(0x80ff) == 0x8000ff80 && shifted_e4m3(0x7f00) == 0x7f800000);

template <class T>
INSTRIDE_DEVICE std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  using Pair = device::PairOf<T>;
  const Pair product = __hmul2(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const std::uint32_t&>(product);
}

/// The two 8-bit quants in one half of `quants`, in float16, which holds them exactly.
template <class Element, int Half = 0>
INSTRIDE_DEVICE std::uint32_t halves_of(std::uint32_t quants) {
  static_assert(Element::kBits == 8);
  if constexpr (std::is_same_v<Element, Int8>) {
    // A byte under 0x64 is 1024 more than itself.
    const std::uint32_t bits = __byte_perm(quants ^ 0x80808080U, 0x64, 0x4140 + Half * 0x0202);
    const __half2 two = __hsub2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(1152));
    return reinterpret_cast<const std::uint32_t&>(two);
  }
  if constexpr (std::is_same_v<Element, E5M2>)
    return __byte_perm(quants, 0, 0x1404 + Half * 0x2020);
#if __CUDA_ARCH__ >= 890
  std::uint32_t pair;
  asm("{.reg .b16 h0, h1; mov.b32 {h0, h1}, %1; cvt.rn.f16x2.e4m3x2 %0, h%2;}"
      : "=r"(pair)
      : "r"(quants), "n"(Half));
  return pair;
#else
  return multiply_pairs<device::Float16>(shifted_e4m3(quants >> 16 * Half), 0x5c005c00);
#endif
}

/// Of numbers that T holds exactly.
template <class T>
INSTRIDE_DEVICE std::uint32_t from_halves(std::uint32_t halves) {
  if constexpr (!device::kIsBFloat16<T>) return halves;
  const float2 two = device::unpack<device::Float16>(halves);
  return __byte_perm(__float_as_uint(two.x), __float_as_uint(two.y), 0x7632);
}

/// Eight E4M3 quants as T, the first in the lowest bits.
template <class T>
INSTRIDE_DEVICE uint4 convert_e4m3(std::uint32_t low, std::uint32_t high) {
  return {from_halves<T>(halves_of<E4M3>(low)), from_halves<T>(halves_of<E4M3, 1>(low)),
          from_halves<T>(halves_of<E4M3>(high)), from_halves<T>(halves_of<E4M3, 1>(high))};
}

/// A constant for `__byte_perm` to look up in. It stays in a register, since the compiler does not
/// know that blocks are flat. Otherwise each use would first move it to one.
INSTRIDE_DEVICE std::uint32_t as_table(std::uint32_t bytes) { return bytes + threadIdx.y; }

/// Eight E2M1 quants, the first in the lowest bits. Each byte of a result is looked up.
template <class T>
INSTRIDE_DEVICE void pairs_of_e2m1(std::uint32_t quants, std::uint32_t (&pairs)[4]) {
  constexpr bool kBrain = device::kIsBFloat16<T>;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const std::uint32_t four = quants >> 16 * i;
    const std::uint32_t signs = __byte_perm(quants << 4, quants, i == 0 ? 0x5140 : 0x7362);
    const std::uint32_t low = kBrain ? __byte_perm(as_table(0xc0800000), 0xc0804000, four) : 0;
    const std::uint32_t high = (kBrain ? __byte_perm(as_table(0x3f3f3f00), 0x40404040, four)
                                       : __byte_perm(as_table(0x3e3c3800), 0x46444240, four)) |
                               (signs & 0x80808080);
    pairs[2 * i] = __byte_perm(low, high, 0x5140);
    pairs[2 * i + 1] = __byte_perm(low, high, 0x7362);
  }
}

/// E2M1 in fewer instructions. A quant's bits go where they stand for a tiny multiple of its value,
/// 2^-126 or 2^-14, and the multiplication by its scale also brings it up.
template <class T>
struct TinyE2M1 {
  static constexpr bool kBrain = device::kIsBFloat16<T>;
  /// `with_e4m3` gives this many times too little.
  static constexpr float kE4M3Shortfall = kBrain ? 256 : 128;

  /// Pair i has quants i and i + 4.
  static INSTRIDE_DEVICE void interleaved(std::uint32_t quants, std::uint32_t factor,
                                          std::uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = i % 2 * 4;
      const std::uint32_t own = quants >> i / 2 * 8 & 0x000f000fU << at;
      // One product moves the magnitude and the sign. In float16 they would meet, so there the sum
      // carries the sign up instead.
      pairs[i] = multiply_pairs<T>(kBrain ? own * (0x1040 >> at) & 0x81c081c0
                                          : (own * as_table(0x200 >> at) + 0x70007000) & 0x8e008e00,
                                   factor);
    }
  }

  /// Whether `with_e8m0` serves both low bytes of both words.
  static INSTRIDE_DEVICE bool holds_e8m0(std::uint32_t first, std::uint32_t second) {
    constexpr std::uint32_t kUpTo128 = (128 - 99) * 0x101;
    return ((first | second | (kBrain ? 0 : ~(first + kUpTo128) | ~(second + kUpTo128))) &
            0x8080) == 0;
  }

  /// The factor for byte `n`.
  static INSTRIDE_DEVICE std::uint32_t with_e8m0(std::uint32_t scales, int n) {
    constexpr std::uint32_t kOne = kBrain ? 0x00800080 : 0x04000400;
    return __byte_perm(scales, 0, 0x4440 + n) * kOne + (kBrain ? 126 * kOne : 0 - 98 * kOne);
  }

  /// The factors for the two low bytes.
  static INSTRIDE_DEVICE void with_e4m3(std::uint32_t scales, std::uint32_t (&factors)[2]) {
    const std::uint32_t both = multiply_pairs<T>(from_halves<T>(halves_of<E4M3>(scales)),
                                                 kBrain ? 0x7a807a80 : 0x58005800);
    factors[0] = __byte_perm(both, 0, 0x1010), factors[1] = __byte_perm(both, 0, 0x3232);
  }
};

/// The scales of the two elements of a pair. It rounds as `dequantize` does, but leaves out a
/// tensor scale.
template <class T, class Traits>
class PairScale {
 public:
  static constexpr int kBits = Traits::Element::kBits;
  /// The pairs in a word of quants.
  static constexpr int kPairs = 16 / kBits;

  PairScale() = default;

  INSTRIDE_DEVICE PairScale(typename Traits::Scale low, typename Traits::Scale high) {
    if constexpr (kScaleIs<Binary32>) {
      scale_ = {low, high};
    } else if constexpr (kScaleIs<E4M3>) {
      scale_ = from_halves<T>(halves_of<E4M3>(low + high * 0x100U));
    } else if constexpr (kWide) {
      scale_ = {E8M0::decode(low), E8M0::decode(high)};
    } else {
      // 2^-127 is subnormal, and 255, which would be infinite, is NaN.
      const std::uint32_t bits = __vmaxu2(low * 0x80U + high * 0x800000U, 0x00400040);
      asm("fma.rn.bf16x2 %0, %1, %2, %1;" : "=r"(scale_) : "r"(bits), "r"(0));
    }
  }

  /// Pair i of a word of quants, but for its scale: what `operator()` takes.
  static INSTRIDE_DEVICE void unscaled(std::uint32_t quants, std::uint32_t (&pairs)[kPairs]) {
    if constexpr (kBits == 4) {
      pairs_of_e2m1<T>(quants, pairs);
    } else {
      pairs[0] = halves_of<typename Traits::Element>(quants);
      pairs[1] = halves_of<typename Traits::Element, 1>(quants);
    }
  }

  INSTRIDE_DEVICE std::uint32_t operator()(std::uint32_t pair) const {
    if constexpr (kWide) {
      const float2 two = device::unpack<device::Float16>(pair);
      return device::pack<T>(two.x * scale_.x, two.y * scale_.y);
    } else {
      return multiply_pairs<T>(kBits == 4 ? pair : from_halves<T>(pair), scale_);
    }
  }

 private:
  template <class Type>
  static constexpr bool kScaleIs = std::is_same_v<typename Traits::ScaleType, Type>;
  static_assert(kBits == 8 || std::is_same_v<typename Traits::Element, E2M1>);
  static_assert(kScaleIs<E8M0> || kScaleIs<E4M3> || (kScaleIs<Binary32> && kBits == 8));
  /// T cannot hold every scale.
  static constexpr bool kWide = kScaleIs<Binary32> || (kScaleIs<E8M0> && !device::kIsBFloat16<T>);

  std::conditional_t<kWide, float2, std::uint32_t> scale_;
};

/// Applies an encoder's `limit` to two 16-bit elements or one float. A NaN becomes a number, so the
/// block's scale must come from the elements as they were.
template <class Encoder, class Element>
INSTRIDE_DEVICE std::uint32_t clamped(std::uint32_t word) {
  if constexpr (!Encoder::kHasLimit) {
    return word;
  } else if constexpr (std::is_same_v<Element, float>) {
    const float limit = Encoder::limit(DType::float32);
    return bits_of(min_number(max_number(float_of(word), -limit), limit));
  } else {
    using Pair = device::PairOf<Element>;
    const float limit =
        Encoder::limit(device::kIsBFloat16<Element> ? DType::bfloat16 : DType::float16);
    const std::uint32_t high = device::pack<Element>(limit, limit), low = high | 0x80008000U;
    const auto pair_of = [](const std::uint32_t& bits) {
      return reinterpret_cast<const Pair&>(bits);
    };
    const Pair pair = __hmin2(__hmax2(pair_of(word), pair_of(low)), pair_of(high));
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

}  // namespace instride::quant
