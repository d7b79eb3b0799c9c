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

/// Unless the problem `converts_scales`.
template <class Scale>
INSTRIDE_PORTABLE Scale read_scale(const Problem& p, const Segment& segment, int line, int block) {
  if (sizeof(Scale) == 1 && p.lacks_scales(segment)) return 0xff;  // NaN in E8M0 and in E4M3.
  return static_cast<const Scale*>(p.scales.data)[p.scale_index(segment, line, block)];
}

/// Starts to load some scales that are floats, `index(i)` being that of each. It waits for none.
template <int Count, class Index>
INSTRIDE_PORTABLE void load_scale_bits(const void* scales, DType dtype, const Index& index,
                                       std::uint32_t (&bits)[Count]) {
  const auto load = [&]<class Stored>(const Stored* first) {
    for (int i = 0; i < Count; ++i) {
      if constexpr (std::is_same_v<Stored, float>) {
        bits[i] = bits_of(first[index(i)]);
      } else {
        bits[i] = first[index(i)];
      }
    }
  };
  if (dtype == DType::float32) return load(static_cast<const float*>(scales));
  if (dtype == DType::uint8) return load(static_cast<const std::uint8_t*>(scales));
  load(static_cast<const std::uint16_t*>(scales));
}

INSTRIDE_PORTABLE float scale_from_bits(DType dtype, std::uint32_t bits) {
  if (dtype == DType::uint8) return E8M0::decode(bits);
  if (dtype != DType::float16) return float_of(bits << (dtype == DType::bfloat16 ? 16 : 0));
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  return Binary16::decode(bits);
#endif
}

/// `which` counts a line's scales.
INSTRIDE_PORTABLE float read_float_scale(const Place& at, int which) {
  const Problem& p = at.problem;
  std::uint32_t bits[1];
  const auto index = [&](int /*i*/) { return p.scale_index(at.segment, at.line, which); };
  load_scale_bits(p.scales.data, p.scale_dtype, index, bits);
  return scale_from_bits(p.scale_dtype, bits[0]);
}

/// The word that holds a line's zero point, less `Problem::zero_offset`.
INSTRIDE_PORTABLE std::uint32_t load_zeros(const Lines& zeros, int matrix, unsigned line,
                                           int which) {
  if (zeros.data == nullptr) return Int4::kDefaultZero * 0x11111111U;
  const auto* words = static_cast<const std::uint32_t*>(zeros.data);
  return words[zeros.index(matrix, static_cast<int>(line / 8), which)];
}

/// This many elements share a scale, at least.
template <class Traits>
inline constexpr int kScaleSpan = Traits::kIsGguf ? 16 : Traits::kBlockElements;

template <class Traits>
INSTRIDE_PORTABLE void dequantize_int4(const Place& at, int count, float* __restrict values) {
  const Problem& p = at.problem;
  const int matrix = at.segment.matrix;
  const int which = p.blocks_in_scale.divide(at.position / Traits::kBlockElements);
  const float scale = read_float_scale(at, which);
  const auto nibble = [](std::uint32_t word, unsigned n) {
    return static_cast<int>(word >> 4 * n & 0xf);
  };
  const unsigned own = Traits::nibble_of(at.line);
  const int zero = nibble(load_zeros(p.zeros, matrix, at.line, which), own) + p.zero_offset;
  const auto* words = static_cast<const std::uint32_t*>(p.data.data);
  for (int i = 0; i < count; ++i) {
    const int position = at.position + i;
    const int quant =
        Traits::kPacksLines
            ? nibble(words[p.data.index(matrix, at.line / 8, position)], own)
            : nibble(words[p.data.index(matrix, at.line, position / 8)], position % 8);
    values[i] = static_cast<float>(quant - zero) * scale;
  }
}

/// The values of `count` elements within one `kScaleSpan`. Unless they are to be `whole`, a tensor
/// scale is left out.
template <class Traits>
INSTRIDE_PORTABLE void dequantize_in_block(const Place& at, int count, float* __restrict values,
                                           bool whole = true) {
  const int block = at.position / Traits::kBlockElements;
  if constexpr (Traits::kIsGguf) {
    const StridedBlock bytes = at.bytes().from(std::int64_t{block} * Traits::kBlockBytes);
    const unsigned first = at.position % Traits::kBlockElements;
    const ScaleMin scale_min = Traits::scale_min(bytes, first);
    for (int i = 0; i < count; ++i) {
      values[i] = gguf_value<Traits>(scale_min, Traits::quants(bytes, first + i), 0);
    }
  } else if constexpr (Traits::kIsInt4) {
    dequantize_int4<Traits>(at, count, values);
  } else {
    float scale = 0, divisor = 1;
    if constexpr (Traits::kScaleBytes == 1) {
      scale = Traits::ScaleType::decode(
          read_scale<std::uint8_t>(at.problem, at.segment, at.line, block));
    } else {
      scale = read_float_scale(at, block);
    }
    if (const TensorScale& more = at.problem.tensor_scale; Traits::kHasTensorScale && whole) {
      (more.multiplies ? scale : divisor) *= more.at(at.segment.matrix, at.line);
    }
    const StridedBlock bytes = at.bytes();
    for (int i = 0; i < count; ++i) {
      const unsigned position = at.segment.first + at.position + i;
      const std::uint32_t stored = Traits::Element::kBits == 8
                                       ? bytes[position]
                                       : bytes[position / 2] >> position % 2 * 4 & 0xf;
      values[i] = Traits::Element::decode(stored) * scale;
      if constexpr (Traits::kHasTensorScale) values[i] /= divisor;
    }
  }
}

INSTRIDE_PORTABLE float dequantized(const Place& at, bool whole = true) {
  float value = 0;
  with_format(at.problem.format,
              [&]<class Traits>() { dequantize_in_block<Traits>(at, 1, &value, whole); });
  return value;
}

/// Past the last group 0, or NaN after a bad offset.
INSTRIDE_PORTABLE float dequantized(const Problem& p, const Tile& tile, int line, int position) {
  if (line >= tile.nan_line) return float_of(kNanBits);
  return position < tile.zero_position ? dequantized({p, tile.segment, line, position}) : 0;
}

}  // namespace instride::quant
