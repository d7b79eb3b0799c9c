// One wrapper for each width of wgmma. Inline PTX cannot take a list of operands whose length is a
// template parameter, so the preprocessor writes the lists out. Kernels use wgmma.cuh.
#pragma once

#include "device/numeric.cuh"

namespace instride::device {

/// The high word of every descriptor: the 128-byte swizzle, and 1024 bytes between groups of 8
/// rows.
inline constexpr std::uint32_t kDescriptorHigh = (1u << 30) | (1024 >> 4);

/// d = a * b, or d += a * b, over one slice of K. An operand in shared memory is given by the low
/// word of its descriptor. Only 16-bit operands can be M-major or N-major.
template <int N>
struct WgmmaInstruction;

// clang-format off
// INSTRIDE_N<n>(F) applies F to the numbers, all but 0, of the accumulator registers for width n.
#define INSTRIDE_N8(F) F(1) F(2) F(3)
#define INSTRIDE_N16(F) INSTRIDE_N8(F) F(4) F(5) F(6) F(7)
#define INSTRIDE_N24(F) INSTRIDE_N16(F) F(8) F(9) F(10) F(11)
#define INSTRIDE_N32(F) INSTRIDE_N24(F) F(12) F(13) F(14) F(15)
#define INSTRIDE_N40(F) INSTRIDE_N32(F) F(16) F(17) F(18) F(19)
#define INSTRIDE_N48(F) INSTRIDE_N40(F) F(20) F(21) F(22) F(23)
#define INSTRIDE_N56(F) INSTRIDE_N48(F) F(24) F(25) F(26) F(27)
#define INSTRIDE_N64(F) INSTRIDE_N56(F) F(28) F(29) F(30) F(31)
#define INSTRIDE_N72(F) INSTRIDE_N64(F) F(32) F(33) F(34) F(35)
#define INSTRIDE_N80(F) INSTRIDE_N72(F) F(36) F(37) F(38) F(39)
#define INSTRIDE_N88(F) INSTRIDE_N80(F) F(40) F(41) F(42) F(43)
#define INSTRIDE_N96(F) INSTRIDE_N88(F) F(44) F(45) F(46) F(47)
#define INSTRIDE_N104(F) INSTRIDE_N96(F) F(48) F(49) F(50) F(51)
#define INSTRIDE_N112(F) INSTRIDE_N104(F) F(52) F(53) F(54) F(55)
#define INSTRIDE_N120(F) INSTRIDE_N112(F) F(56) F(57) F(58) F(59)
#define INSTRIDE_N128(F) INSTRIDE_N120(F) F(60) F(61) F(62) F(63)
#define INSTRIDE_N144(F) INSTRIDE_N128(F) F(64) F(65) F(66) F(67) F(68) F(69) F(70) F(71)
#define INSTRIDE_N160(F) INSTRIDE_N144(F) F(72) F(73) F(74) F(75) F(76) F(77) F(78) F(79)
#define INSTRIDE_N176(F) INSTRIDE_N160(F) F(80) F(81) F(82) F(83) F(84) F(85) F(86) F(87)
#define INSTRIDE_N192(F) INSTRIDE_N176(F) F(88) F(89) F(90) F(91) F(92) F(93) F(94) F(95)
#define INSTRIDE_N208(F) INSTRIDE_N192(F) F(96) F(97) F(98) F(99) F(100) F(101) F(102) F(103)
#define INSTRIDE_N224(F) INSTRIDE_N208(F) F(104) F(105) F(106) F(107) F(108) F(109) F(110) F(111)
#define INSTRIDE_N240(F) INSTRIDE_N224(F) F(112) F(113) F(114) F(115) F(116) F(117) F(118) F(119)
#define INSTRIDE_N256(F) INSTRIDE_N240(F) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)

#define INSTRIDE_NAME(i) ", %" #i
#define INSTRIDE_BIND(i) , "+f"(d[i])

// The eight numbers are those of the operands that follow the accumulator.
#define INSTRIDE_WGMMA(N, B, HIGH, ADD, MAJOR, A0, A1, A2, A3)                                    \
  template <>                                                                                     \
  struct WgmmaInstruction<N> {                                                                    \
    template <class T, bool MMajorA, bool NMajorB>                                                \
    static INSTRIDE_DEVICE void run(float (&d)[N / 2], std::uint32_t a, std::uint32_t b,          \
                                    bool add) {                                                   \
      INSTRIDE_ISSUE(", %" #A1 ", %" #MAJOR, N, B, HIGH, ADD,                                     \
                     "mov.b64 a, {%" #A0 ", %" #HIGH "};", "a", "r"(a), "n"(int{MMajorA}))        \
    }                                                                                             \
    template <class T, bool MMajorA, bool NMajorB>                                                \
    static INSTRIDE_DEVICE void run(float (&d)[N / 2], const std::uint32_t (&a)[4],               \
                                    std::uint32_t b, bool add) {                                  \
      INSTRIDE_ISSUE(", %" #MAJOR, N, B, HIGH, ADD, "",                                           \
                     "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}",                                  \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                  \
    }                                                                                             \
  };

#define INSTRIDE_ISSUE(MAJORS, ...)                                \
  if constexpr (std::is_same_v<T, Fp8>) {                          \
    static_assert(!MMajorA && !NMajorB);                           \
    INSTRIDE_ISSUE_AS("k32.f32.e4m3.e4m3", "", __VA_ARGS__);       \
  } else if constexpr (kIsBFloat16<T>) {                           \
    INSTRIDE_ISSUE_AS("k16.f32.bf16.bf16", MAJORS, __VA_ARGS__);   \
  } else {                                                         \
    INSTRIDE_ISSUE_AS("k16.f32.f16.f16", MAJORS, __VA_ARGS__);     \
  }

#define INSTRIDE_ISSUE_AS(TYPES, MAJORS, N, B, HIGH, ADD, SET_UP_A, A, ...)                       \
  asm volatile("{.reg .b64 a, b; .reg .pred add;" SET_UP_A                                        \
               "mov.b64 b, {%" #B ", %" #HIGH "}; setp.ne.b32 add, %" #ADD ", 0;"                 \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES                                       \
               " {%0" INSTRIDE_N##N(INSTRIDE_NAME) "}, " A ", b, add, 1, 1" MAJORS ";}"           \
               : "+f"(d[0]) INSTRIDE_N##N(INSTRIDE_BIND)                                          \
               : "r"(b), "n"(kDescriptorHigh), "r"(int{add}), "n"(int{NMajorB}), __VA_ARGS__)

INSTRIDE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
INSTRIDE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
INSTRIDE_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19)
INSTRIDE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
INSTRIDE_WGMMA(40, 20, 21, 22, 23, 24, 25, 26, 27)
INSTRIDE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
INSTRIDE_WGMMA(56, 28, 29, 30, 31, 32, 33, 34, 35)
INSTRIDE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
INSTRIDE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42, 43)
INSTRIDE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
INSTRIDE_WGMMA(88, 44, 45, 46, 47, 48, 49, 50, 51)
INSTRIDE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
INSTRIDE_WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59)
INSTRIDE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
INSTRIDE_WGMMA(120, 60, 61, 62, 63, 64, 65, 66, 67)
INSTRIDE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
INSTRIDE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
INSTRIDE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
INSTRIDE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace instride::device
