// GGUF's own MXFP4 and NVFP4, whose blocks hold their scales. A quant is twice its E2M1 value, plus
// 64, so a scale is halved. Neither type has a NaN.
#pragma once

#include "quant/formats/gguf.hpp"

namespace instride::quant {

inline constexpr Levels kDoubledE2M1{0x43'42'41'40, 0x4c'48'46'44, 0x3d'3e'3f'40, 0x34'38'3a'3c};

/// An E8M0 scale, and 32 nibbles as in Q4_0.
struct GgufMxfp4 : Gguf<32, 17> {
  static constexpr Format kFormat = Format::gguf_mxfp4;
  static constexpr const char* kName = "gguf_mxfp4";
  static constexpr int kZero = 64;
  static constexpr bool kHasHugeScales = true;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position /*i*/) {
    return {block[0] == 255 ? 0x1p127F : E8M0::decode(block[0]) / 2};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return levels_of(block, kDoubledE2M1, block.bytes(1 + i.own % 16), i.own / 16);
  }
};

/// Four E4M3 scales, whose signs count for nothing, and for each 16 nibbles with the low ones
/// first.
struct GgufNvfp4 : Gguf<64, 36> {
  static constexpr Format kFormat = Format::gguf_nvfp4;
  static constexpr const char* kName = "gguf_nvfp4";
  static constexpr int kZero = 64;

  template <class Block>
  static INSTRIDE_PORTABLE ScaleMin scale_min(Block block, Position i) {
    // With its exponent left unbiased, the byte is 2^-120 times the scale.
    const std::uint32_t stored = block[i.own / 16];
    return {stored == 0x7f ? 0 : float_of((stored & 0x7f) << 20) * 0x1p119F};
  }

  template <class Block>
  static INSTRIDE_PORTABLE std::uint32_t quants(Block block, Position i) {
    return from_fours(block, i.own, [&](unsigned eighth, unsigned half) {
      const unsigned first = 4 + eighth / 2 * 8 + 4 * half;
      return levels_of(block, kDoubledE2M1, block.two(first) | block.two(first + 2) << 16,
                       eighth % 2);
    });
  }
};

}  // namespace instride::quant
