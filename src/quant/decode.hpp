// One element of a quantised tensor, in any format.
#pragma once

#include "quant/codecs.hpp"
#include "quant/gguf.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

/// `position` counts from the start of the stretch, and is below its length.
struct Place {
  const Problem& problem;
  const Stretch& stretch;
  int line, position;

  /// Of the whole line.
  INSTRIDE_PORTABLE Bytes bytes() const {
    const Lines& data = problem.data;
    return {static_cast<const std::uint8_t*>(data.data) + data.index(stretch.matrix, line, 0),
            data.along};
  }
};

template <class Scale>
INSTRIDE_PORTABLE Scale read_scale(const Problem& p, const Stretch& stretch, int line, int block) {
  if (sizeof(Scale) == 1 && p.lacks_scales(stretch)) return 0xff;  // NaN in E8M0 and in E4M3.
  return static_cast<const Scale*>(p.scales.data)[p.scale_index(stretch, line, block)];
}

/// Calls `function<Decoder>()`, with a codec or one of GGUF's decoders.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Function>
INSTRIDE_PORTABLE auto with_decoder(Format format, const Function& function) {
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
template <class Decoder>
INSTRIDE_PORTABLE void expand(const Place& at, int count, float tensor_scale,
                              float* __restrict values) {
  constexpr Blocks kBlocks = blocks_of(Decoder::kFormat);
  const int block = at.position / kBlocks.elements;
  if constexpr (is_gguf(Decoder::kFormat)) {
    const Bytes bytes = at.bytes().from(std::int64_t{block} * kBlocks.bytes);
    const unsigned first = at.position % kBlocks.elements;
    const Steps steps = Decoder::steps(bytes, first);
    for (int i = 0; i < count; ++i) {
      values[i] = gguf_value<Decoder>(steps, Decoder::codes(bytes, first + i), 0);
    }
  } else {
    const auto scale = read_scale<typename Decoder::Scale>(at.problem, at.stretch, at.line, block);
    const Bytes bytes = at.bytes();
    for (int i = 0; i < count; ++i) {
      const unsigned position = at.stretch.first + at.position + i;
      const std::uint32_t code = Decoder::Element::kBits == 8
                                     ? bytes[position]
                                     : bytes[position / 2] >> position % 2 * 4 & 0xf;
      values[i] = Decoder::decode(code, scale, tensor_scale);
    }
  }
}

/// The same, but that nvfp4's tensor scale has yet to divide them.
template <class Decoder, int Count>
INSTRIDE_PORTABLE void expand(const Place& at, float (&values)[Count]) {
  expand<Decoder>(at, Count, 1, values);
}

template <class Decoder>
INSTRIDE_PORTABLE float expanded(const Place& at) {
  float value[1];
  expand<Decoder>(at, value);
  return value[0];
}

INSTRIDE_PORTABLE float expanded(const Place& at) {
  return with_decoder(at.problem.format, [&]<class Decoder>() { return expanded<Decoder>(at); });
}

INSTRIDE_PORTABLE float dequantized(const Place& at) {
  const float value = expanded(at);
  return at.problem.format == Format::nvfp4 ? value / *at.problem.tensor_scale : value;
}

/// Past the last group 0, or NaN after a bad offset.
INSTRIDE_PORTABLE float dequantized(const Problem& p, const Tile& tile, int line, int position) {
  if (line >= tile.nan_line) return float_of(kNanBits);
  return position < tile.zero_position ? dequantized({p, tile.stretch, line, position}) : 0;
}

}  // namespace instride::quant
