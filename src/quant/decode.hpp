// One element of a quantised tensor, in any format.
#pragma once

#include "quant/codecs.hpp"
#include "quant/gguf.hpp"
#include "quant/problem.hpp"

namespace instride::quant {

/// `position` counts from the start of the line.
struct Place {
  const Problem& problem;
  const Tile& tile;
  int line, position;

  INSTRIDE_PORTABLE Bytes bytes() const {
    const Lines& data = problem.data;
    return {static_cast<const std::uint8_t*>(data.data) + data.index(tile.matrix, line, 0),
            data.along};
  }
};

template <class Codec>
INSTRIDE_PORTABLE float read_scaled(const Place& at) {
  using Scale = typename Codec::Scale;
  constexpr int kBlock = blocks_of(Codec::kFormat).elements;
  const Problem& p = at.problem;
  std::int64_t index =
      p.scale_index(at.tile, at.line, (at.position - at.tile.positions.begin) / kBlock);
  // Only the offsets say how many packed scales the groups need, and the host never sees them.
  if (p.packed) index = lesser(index, p.scale_count - 1);
  const Scale scale = p.packed && index < 0 ? 0 : static_cast<const Scale*>(p.scales.data)[index];
  const int code = Codec::Element::kBits == 8
                       ? at.bytes()[at.position]
                       : at.bytes().field(at.position / 2, at.position % 2 * 4, 4);
  return Codec::decode(code, scale, Codec::kFormat == Format::nvfp4 ? *p.tensor_scale : 1);
}

template <class Decoder>
INSTRIDE_PORTABLE float read_gguf(const Place& at) {
  constexpr Blocks kBlocks = blocks_of(Decoder::kFormat);
  const std::int64_t block = at.position / kBlocks.elements;
  return Decoder::decode(at.bytes().from(block * kBlocks.bytes), at.position % kBlocks.elements);
}

INSTRIDE_PORTABLE float dequantized(const Place& at) {
  if (!at.tile.in_group) return 0;
  switch (at.problem.format) {
    case Format::mxfp8:
      return read_scaled<Mxfp8>(at);
    case Format::mxfp8_e5m2:
      return read_scaled<Mxfp8E5M2>(at);
    case Format::mxfp4:
      return read_scaled<Mxfp4>(at);
    case Format::nvfp4:
      return read_scaled<Nvfp4>(at);
    case Format::fp8_block:
      return read_scaled<Fp8Block>(at);
    case Format::q8_0:
      return read_gguf<Q8_0>(at);
    case Format::q4_0:
      return read_gguf<Q4_0>(at);
    case Format::q4_k:
      return read_gguf<Q4K>(at);
    case Format::q5_k:
      return read_gguf<Q5K>(at);
    case Format::q6_k:
      return read_gguf<Q6K>(at);
    case Format::iq4_nl:
      return read_gguf<Iq4Nl>(at);
  }
  return 0;
}

}  // namespace instride::quant
