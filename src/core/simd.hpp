// Vectors of floating-point numbers, their elementary functions, and a matrix product.
//
// A source file picks the instruction set by defining `INSTRIDE_AVX512`, `INSTRIDE_AVX2` or
// neither. Each function carries the target itself: under a compiler flag, inline functions of
// other headers would be compiled for it too, and the linker could hand those copies to a CPU that
// lacks it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#if defined(INSTRIDE_AVX512)
#define INSTRIDE_ISA avx512
#define INSTRIDE_ISA_TARGET [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")]]
#define INSTRIDE_ISA_BYTES 64
#elif defined(INSTRIDE_AVX2)
#define INSTRIDE_ISA avx2
#define INSTRIDE_ISA_TARGET [[gnu::target("avx2,fma,f16c")]]
#define INSTRIDE_ISA_BYTES 32
#else
#define INSTRIDE_ISA baseline
#define INSTRIDE_ISA_TARGET
#define INSTRIDE_ISA_BYTES 16
#endif

#define INSTRIDE_SIMD INSTRIDE_ISA_TARGET [[gnu::always_inline]] inline

/// Before a loop whose iterations touch none of each other's memory.
#ifdef __clang__
#define INSTRIDE_INDEPENDENT_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define INSTRIDE_INDEPENDENT_LANES _Pragma("GCC ivdep")
#endif

namespace instride::simd::INSTRIDE_ISA {

inline constexpr int kVectorBytes = INSTRIDE_ISA_BYTES;
#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

/// `Real` is float or double. The elementary functions are accurate to float32 in both.
template <class Real>
struct Simd {
  using Signed = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
  using Unsigned = std::make_unsigned_t<Signed>;
  using Vector [[gnu::vector_size(kVectorBytes), gnu::may_alias]] = Real;
  using Ints [[gnu::vector_size(kVectorBytes)]] = Signed;
  using Bits [[gnu::vector_size(kVectorBytes)]] = Unsigned;

  static constexpr int kLanes = kVectorBytes / sizeof(Real);
  static constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  static constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;

  INSTRIDE_SIMD static Vector splat(Real value) { return value - Vector{}; }

  /// As the `carry` of a product of at most two vectors' width, this adds to c.
  static constexpr Vector kOnes[] = {Vector{} + 1, Vector{} + 1};

  /// `b` where either is NaN.
  INSTRIDE_SIMD static Vector maximum(Vector a, Vector b) { return a > b ? a : b; }

  INSTRIDE_SIMD static Vector magnitude(Vector x) { return Vector(Bits(x) & (~Unsigned{0} >> 1)); }

  /// Below this, e^x is no normal float32.
  static constexpr Real kLeastExponent = -87.0F;

  /// e^x = power * (1 + excess).
  struct Exponential {
    Vector power, excess;
  };

  /// For x in [kLeastExponent, 0]. NaN gives a NaN `excess`.
  INSTRIDE_SIMD static Exponential split_exponential(Vector x) {
    // Adding this leaves round(x / ln 2), with the exponent bias, in the low bits.
    constexpr Real kShift = (Unsigned{3} << (kFractionBits - 1)) + kExponentBias;
    // The first part of ln 2 is short enough that n times it is exact.
    constexpr Real kLn2High = 0x1.62e4p-1F;
    constexpr Real kLn2Low = 0x1.7f7d1cp-20F;
    const Vector shifted = x * 0x1.715476p0F + kShift;
    const Vector n = shifted - kShift;
    const Vector r = x - n * kLn2High - n * kLn2Low;
    // A Chebyshev fit of (e^r - 1 - r) / r² on |r| <= ln 2 / 2.
    const Vector fit =
        (((0.001392625F * r + 0.008363233F) * r + 0.041666552F) * r + 0.16666576F) * r + 0.5F;
    return {Vector(Bits(shifted) << kFractionBits), r * r * fit + r};
  }

  /// e^x for x <= 0: exactly 1 at 0, and 0 below `kLeastExponent`.
  INSTRIDE_SIMD static Vector exponential(Vector x) {
    const Exponential e = split_exponential(x);
    return x < kLeastExponent ? Vector{} : e.power * e.excess + e.power;
  }

  INSTRIDE_SIMD static Vector hyperbolic_tangent(Vector x) {
    const Exponential e = split_exponential(maximum(splat(kLeastExponent), magnitude(x) * -2.0F));
    const Vector less_one = e.power * e.excess + (e.power - 1.0F);  // No cancellation near 0.
    const Vector negative = less_one / (less_one + 2.0F);
    return x < 0.0F ? negative : -negative;
  }

  /// c = c * carry + a·b, or c = a·b when `carry` is null. The rows of b and c, and `carry`, are a
  /// few vectors wide; a holds scalars.
  struct Product {
    const Real* a;
    std::ptrdiff_t a_step;  ///< Between the columns of a.
    const Vector* b;
    Vector* c;
    const Vector* carry;
    int rows, depth;
  };

  /// Computes the rows from `row` on, `kRows` at a time in registers, and what is left in smaller
  /// blocks. `kPitch` is the distance between the rows of a.
  template <int kWidth, std::ptrdiff_t kPitch, int kRows = (kWidth == 1 ? 12 : kRegisters * 3 / 8)>
  INSTRIDE_ISA_TARGET static void multiply(const Product product, std::ptrdiff_t row = 0) {
    for (; row + kRows <= product.rows; row += kRows) {
      Vector sums[kRows][kWidth];
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kWidth; ++i) sums[i / kWidth][i % kWidth] = Vector{};
      const Real* a = product.a + row * kPitch;
      const Vector* b = product.b;
#pragma GCC unroll 2
      for (int step = 0; step < product.depth; ++step, a += product.a_step, b += kWidth) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kWidth; ++i) {
          sums[i / kWidth][i % kWidth] += a[i / kWidth * kPitch] * b[i % kWidth];
        }
      }
      Vector* c = product.c + row * kWidth;
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kWidth; ++i) {
        const Vector sum = sums[i / kWidth][i % kWidth];
        c[i] = product.carry != nullptr ? c[i] * product.carry[i % kWidth] + sum : sum;
      }
    }
    if constexpr (kRows > 1) {
      constexpr int kFewerRows = kRows > 4 ? (kRows - 1) / 4 * 4 : kRows / 2;
      if (row < product.rows) multiply<kWidth, kPitch, kFewerRows>(product, row);
    }
  }
};

}  // namespace instride::simd::INSTRIDE_ISA
