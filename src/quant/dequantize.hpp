// One element of a quantised tensor, in any format.
#pragma once

#include "quant/encode.hpp"
#include "quant/formats/gguf.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

/// `position` counts from the start of the segment, and is below its length.
struct Place {
  const Problem& problem;
  const Segment& segment;
  int line, position;

  /// Of the whole line.
  INSTRIDE_PORTABLE Bytes bytes() const {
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

/// Calls `function<Traits>()`, with a encoder or one of GGUF's decoders.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Function>
INSTRIDE_PORTABLE auto with_format(Format format, const Function& function) {
  switch (format) {
    case Format::mxfp8:
      return function.template operator()<Mxfp8>();
    case Format::mxfp8_e5m2:
      return function.template operator()<Mxfp8E5M2>();
    case Format::mxfp4:
      return function.template operator()<Mxfp4>();
    case Format::nvfp4:
      return function.template operator()<Nvfp4>();
    case Format::fp8_block:
      return function.template operator()<Fp8Block>();
    case Format::q8_0:
      return function.template operator()<Q8_0>();
    case Format::q4_0:
      return function.template operator()<Q4_0>();
    case Format::q4_k:
      return function.template operator()<Q4K>();
    case Format::q5_k:
      return function.template operator()<Q5K>();
    case Format::q6_k:
      return function.template operator()<Q6K>();
    case Format::iq4_nl:
      break;
  }
  return function.template operator()<Iq4Nl>();
}

/// The values of `count` elements that share a scale, which in GGUF are those of one run of 16.
template <class Traits>
INSTRIDE_PORTABLE void dequantize_in_block(const Place& at, int count, float tensor_scale,
                                           float* __restrict values) {
  constexpr Blocks kBlocks = blocks_of(Traits::kFormat);
  const int block = at.position / kBlocks.elements;
  if constexpr (is_gguf(Traits::kFormat)) {
    const Bytes bytes = at.bytes().from(std::int64_t{block} * kBlocks.bytes);
    const unsigned first = at.position % kBlocks.elements;
    const Steps steps = Traits::steps(bytes, first);
    for (int i = 0; i < count; ++i) {
      values[i] = gguf_value<Traits>(steps, Traits::quants(bytes, first + i), 0);
    }
  } else {
    const auto scale = read_scale<typename Traits::Scale>(at.problem, at.segment, at.line, block);
    const Bytes bytes = at.bytes();
    for (int i = 0; i < count; ++i) {
      const unsigned position = at.segment.first + at.position + i;
      const std::uint32_t code = Traits::Element::kBits == 8
                                     ? bytes[position]
                                     : bytes[position / 2] >> position % 2 * 4 & 0xf;
      values[i] = Traits::decode(code, scale, tensor_scale);
    }
  }
}

/// The same, but that nvfp4's tensor scale has yet to divide them.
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
  return at.problem.format == Format::nvfp4 ? value / *at.problem.tensor_scale : value;
}

/// Past the last group 0, or NaN after a bad offset.
INSTRIDE_PORTABLE float dequantized(const Problem& p, const Tile& tile, int line, int position) {
  if (line >= tile.nan_line) return float_of(kNanBits);
  return position < tile.zero_position ? dequantized({p, tile.segment, line, position}) : 0;
}

}  // namespace instride::quant
