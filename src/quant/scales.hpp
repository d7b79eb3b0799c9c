// Where the scale of a block lies, in either layout.
#pragma once

#include "core/portable.hpp"

namespace instride::quant {

inline constexpr int kPackedLines = 128;
inline constexpr int kPackedBlocks = 4;
inline constexpr int kPackedBytes = kPackedLines * kPackedBlocks;

/// Of one packed matrix.
constexpr std::int64_t packed_bytes(std::int64_t lines, std::int64_t blocks) {
  return ceil_div<std::int64_t>(lines, kPackedLines) *
         ceil_div<std::int64_t>(blocks, kPackedBlocks) * kPackedBytes;
}

/// The scales of one matrix of a stack, or of one group. Everything counts scales, not bytes.
struct ScaleMatrix {
  bool packed = false;
  std::int64_t first = 0;
  std::int64_t line_stride = 0;   ///< When packed, from one row of tiles to the next.
  std::int64_t block_stride = 0;  ///< When plain.

  static INSTRIDE_PORTABLE ScaleMatrix packed_at(std::int64_t first, int blocks) {
    return {true, first, std::int64_t{ceil_div(blocks, kPackedBlocks)} * kPackedBytes, 0};
  }

  INSTRIDE_PORTABLE std::int64_t index(unsigned line, unsigned block) const {
    if (!packed) return first + line * line_stride + block * block_stride;
    return first + line / kPackedLines * line_stride +
           std::int64_t{block / kPackedBlocks} * kPackedBytes +
           (line % 32 * 16 + line % kPackedLines / 32 * 4 + block % kPackedBlocks);
  }
};

}  // namespace instride::quant
