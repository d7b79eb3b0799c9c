// One element of a quantised tensor, in any format.
#pragma once

#include "quant/problem.hpp"

namespace instride::quant {

/// `position` counts from the start of the segment, and is below its length.
struct Place {
  const Problem& problem;
  const Segment& segment;
  int line, position;

  /// Of the whole line.
  INSTRIDE_PORTABLE StridedBlock bytes() const {
    const Lines& data = problem.data;
    return {static_cast<const std::uint8_t*>(data.data) + data.index(segment.matrix, line, 0),
            data.along};
  }
};

template <class Scale>
INSTRIDE_PORTABLE Scale read_scale(const Problem& p, const Segment& segment, int line, int block) {
  if (sizeof(Scale) == 1 && p.lacks_scales(segment)) return 0xff;  // NaN in E8M0 and in E4M3.
  return static_cast<const Scale*>(p.scales.data)[p.scale_index(segment, line, block)];
}

/// This many elements share a scale, at least.
template <class Traits>
inline constexpr int kScaleSpan = Traits::kIsGguf ? 16 : Traits::kBlockElements;

/// The values of `count` elements within one `kScaleSpan`.
template <class Traits>
INSTRIDE_PORTABLE void dequantize_in_block(const Place& at, int count, float tensor_scale,
                                           float* __restrict values) {
  const int block = at.position / Traits::kBlockElements;
  if constexpr (Traits::kIsGguf) {
    const StridedBlock bytes = at.bytes().from(std::int64_t{block} * Traits::kBlockBytes);
    const unsigned first = at.position % Traits::kBlockElements;
    const ScaleMin scale_min = Traits::scale_min(bytes, first);
    for (int i = 0; i < count; ++i) {
      values[i] = gguf_value<Traits>(scale_min, Traits::quants(bytes, first + i), 0);
    }
  } else {
    const auto scale = read_scale<typename Traits::Scale>(at.problem, at.segment, at.line, block);
    const StridedBlock bytes = at.bytes();
    for (int i = 0; i < count; ++i) {
      const unsigned position = at.segment.first + at.position + i;
      const std::uint32_t stored = Traits::Element::kBits == 8
                                       ? bytes[position]
                                       : bytes[position / 2] >> position % 2 * 4 & 0xf;
      values[i] = Traits::decode(stored, scale);
      if constexpr (Traits::kHasTensorScale) values[i] /= tensor_scale;
    }
  }
}

/// The same, but that a tensor scale has yet to divide them.
template <class Traits, int Count>
INSTRIDE_PORTABLE void dequantize_in_block(const Place& at, float (&values)[Count]) {
  dequantize_in_block<Traits>(at, Count, 1, values);
}

template <class Traits>
INSTRIDE_PORTABLE float block_scaled_value(const Place& at) {
  float value[1];
  dequantize_in_block<Traits>(at, value);
  return value[0];
}

INSTRIDE_PORTABLE float block_scaled_value(const Place& at) {
  return with_format(at.problem.format,
                     [&]<class Traits>() { return block_scaled_value<Traits>(at); });
}

INSTRIDE_PORTABLE float dequantized(const Place& at) {
  const float value = block_scaled_value(at);
  return has_tensor_scale(at.problem.format) ? value / *at.problem.tensor_scale : value;
}

/// Past the last group 0, or NaN after a bad offset.
INSTRIDE_PORTABLE float dequantized(const Problem& p, const Tile& tile, int line, int position) {
  if (line >= tile.nan_line) return float_of(kNanBits);
  return position < tile.zero_position ? dequantized({p, tile.segment, line, position}) : 0;
}

}  // namespace instride::quant
