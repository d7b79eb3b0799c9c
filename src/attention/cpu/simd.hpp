// Vectors of float32, their elementary functions, and a matrix product.
//
// A source file picks the instruction set by defining the three macros below. Each function here
// carries the target itself: under a compiler flag, inline functions of other headers would be
// compiled for it too, and the linker could hand those copies to a CPU that lacks it.
#pragma once

#include <cstddef>
#include <cstdint>

#ifndef INSTRIDE_ISA
#define INSTRIDE_ISA baseline
#define INSTRIDE_ISA_TARGET
#define INSTRIDE_ISA_LANES 4
#endif

#define INSTRIDE_SIMD INSTRIDE_ISA_TARGET [[gnu::always_inline]] inline

namespace instride::attention::cpu::INSTRIDE_ISA {

inline constexpr int kLanes = INSTRIDE_ISA_LANES;
#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

using Floats [[gnu::vector_size(4 * kLanes), gnu::may_alias]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = std::int32_t;
using Bits [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;

INSTRIDE_SIMD Floats splat(float value) { return value - Floats{}; }

/// `b` where either is NaN.
INSTRIDE_SIMD Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

INSTRIDE_SIMD Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffffU); }

/// Below this, e^x is no normal float32.
inline constexpr float kLeastExponent = -87.0F;

/// e^x = power * (1 + excess).
struct Exponential {
  Floats power, excess;
};

/// For x in [kLeastExponent, 0]. NaN gives a NaN `excess`.
INSTRIDE_SIMD Exponential split_exponential(Floats x) {
  // Adding this leaves round(x / ln 2), with the exponent bias, in the low bits.
  constexpr float kShift = 0x1.8p23F + 127;
  // The first part of ln 2 is short enough that n times it is exact.
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  const Floats shifted = x * 0x1.715476p0F + kShift;
  const Floats n = shifted - kShift;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  // A Chebyshev fit of (e^r - 1 - r) / r² on |r| <= ln 2 / 2.
  const Floats fit =
      (((0.001392625F * r + 0.008363233F) * r + 0.041666552F) * r + 0.16666576F) * r + 0.5F;
  return {Floats(Bits(shifted) << 23), r * r * fit + r};
}

/// e^x for x <= 0: exactly 1 at 0, and 0 below `kLeastExponent`.
INSTRIDE_SIMD Floats exponential(Floats x) {
  const Exponential e = split_exponential(x);
  return x < kLeastExponent ? Floats{} : e.power * e.excess + e.power;
}

INSTRIDE_SIMD Floats hyperbolic_tangent(Floats x) {
  const Exponential e = split_exponential(maximum(splat(kLeastExponent), magnitude(x) * -2.0F));
  const Floats less_one = e.power * e.excess + (e.power - 1.0F);  // No cancellation near 0.
  const Floats negative = less_one / (less_one + 2.0F);
  return x < 0.0F ? negative : -negative;
}

/// c = c * carry + a·b, or c = a·b when `carry` is null. The rows of b and c, and `carry`, are a
/// few vectors wide; a holds scalars.
struct Product {
  const float* a;
  std::ptrdiff_t a_step;  ///< Between the columns of a.
  const Floats* b;
  Floats* c;
  const Floats* carry;
  int rows, depth;
};

/// Computes the rows from `row` on, `kRows` at a time in registers, and what is left in smaller
/// blocks. `kPitch` is the distance between the rows of a.
template <int kWidth, std::ptrdiff_t kPitch, int kRows = (kWidth == 1 ? 12 : kRegisters * 3 / 8)>
INSTRIDE_ISA_TARGET void multiply(const Product product, std::ptrdiff_t row = 0) {
  for (; row + kRows <= product.rows; row += kRows) {
    Floats sums[kRows][kWidth];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kWidth; ++i) sums[i / kWidth][i % kWidth] = Floats{};
    const float* a = product.a + row * kPitch;
    const Floats* b = product.b;
#pragma GCC unroll 2
    for (int step = 0; step < product.depth; ++step, a += product.a_step, b += kWidth) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kWidth; ++i) {
        sums[i / kWidth][i % kWidth] += a[i / kWidth * kPitch] * b[i % kWidth];
      }
    }
    Floats* c = product.c + row * kWidth;
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kWidth; ++i) {
      const Floats sum = sums[i / kWidth][i % kWidth];
      c[i] = product.carry != nullptr ? c[i] * product.carry[i % kWidth] + sum : sum;
    }
  }
  if constexpr (kRows > 1) {
    constexpr int kFewerRows = kRows > 4 ? (kRows - 1) / 4 * 4 : kRows / 2;
    if (row < product.rows) multiply<kWidth, kPitch, kFewerRows>(product, row);
  }
}

}  // namespace instride::attention::cpu::INSTRIDE_ISA
