// Conversions, fast transcendentals and exchanges inside a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <instride/core.hpp>
#include <type_traits>

#define INSTRIDE_DEVICE __device__ __forceinline__
/// For a lambda that is too long for the compiler to inline unasked.
#define INSTRIDE_INLINED __attribute__((always_inline))

namespace instride::device {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;
/// An E4M3 element of a tile.
enum class Fp8 : std::uint8_t {};

template <DType Type>
using ElementOf = std::conditional_t<Type == DType::bfloat16, BFloat16, Float16>;

template <class T>
inline constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

template <class T>
using PairOf = std::conditional_t<kIsBFloat16<T>, __nv_bfloat162, __half2>;

inline constexpr unsigned kWholeWarp = 0xffffffffu;
inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

/// Rounds two floats into one register, `low` at the lower address.
template <class T>
INSTRIDE_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t pair;
  if constexpr (kIsBFloat16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
INSTRIDE_DEVICE float2 unpack(std::uint32_t pair) {
  if constexpr (kIsBFloat16<T>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

/// Unlike fminf and fmaxf, these two keep a NaN.
INSTRIDE_DEVICE float at_most(float value, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

INSTRIDE_DEVICE float at_least(float value, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

#define INSTRIDE_APPROXIMATE(name, instruction)         \
  INSTRIDE_DEVICE float name(float x) {                 \
    float y;                                            \
    asm(instruction ".f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                           \
  }
INSTRIDE_APPROXIMATE(fast_exp2, "ex2.approx.ftz")
INSTRIDE_APPROXIMATE(fast_log2, "lg2.approx.ftz")
INSTRIDE_APPROXIMATE(fast_reciprocal, "rcp.approx.ftz")
INSTRIDE_APPROXIMATE(fast_tanh, "tanh.approx")
#undef INSTRIDE_APPROXIMATE

/// Replaces `value` unless `bit` of `bits` is set. In this form ptxas moves seven bits to
/// predicates with one instruction.
INSTRIDE_DEVICE void keep_if_bit(float& value, unsigned bits, int bit, float otherwise) {
  asm("{.reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.b32 p, t, 0; selp.f32 %0, %0, %3, p;}"
      : "+f"(value)
      : "r"(bits), "r"(1u << bit), "f"(otherwise));
}

/// Keeps what is computed from the result inside the loop, where hoisting it would cost registers.
template <class Word>
INSTRIDE_DEVICE Word unhoisted(Word value) {
  if constexpr (sizeof(Word) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

INSTRIDE_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// The whole warp must call this together. The shuffle tells the compiler that the value is the
/// same across the warp, which lets it use the uniform registers that wgmma and TMA read.
INSTRIDE_DEVICE int warp_index() {
  return __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / 32), 0);
}

INSTRIDE_DEVICE bool warp_any(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }

/// A quad is the four threads that share the rows of an accumulator.
INSTRIDE_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

/// Over each run of `Lanes` lanes, a power of two.
template <int Lanes = 32>
INSTRIDE_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

INSTRIDE_DEVICE float quad_sum(float value) { return warp_sum<4>(value); }

}  // namespace instride::device
