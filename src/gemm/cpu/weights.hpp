// Reads a quantised b whose blocks run along K. Each lane of a vector has one column, as each
// thread of a GPU has, so the compiler vectorises the formats' own decoders, scales and all.
#pragma once

#include "gemm/cpu/words.hpp"
#include "quant/dequantize.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// How a lane's words hold its quants.
enum class Packing : std::uint8_t {
  bytes,        ///< In order.
  even_odd,     ///< A word has the even ones of eight, and the next word the odd ones.
  divided,      ///< As `even_odd`, and each weight is then divided, as `dequantize` does it.
  float_halves  ///< As bfloat16. A word has the even ones of four, and the next word the odd ones.
};

/// `kUnpackedK` of K in each column of a strip. A weight is `scale * (quant - zero) - minimum`.
struct Unpacked {
  static constexpr int kSpan = 16, kSpans = kUnpackedK / kSpan;

  Strip<std::uint32_t> words[kUnpackedK / 2];
  Strip<float> scales[kSpans], minima[kSpans], divisors;
  float zero;
  Packing packing;

  void describe(Packing how, float zero_quant) { packing = how, zero = zero_quant; }
};

/// As quant/formats/gguf.hpp asks, for four adjacent elements of one lane.
struct LaneBlock {
  const Strip<std::uint32_t>* words;
  int lane;
  unsigned first;
  /// Set by a format that has levels, which leaves them to be looked up a vector at a time.
  quant::Levels* levels;

  std::uint32_t from(unsigned index) const {
    return words[(first + index) / 4][lane] >> (first + index) % 4 * 8;
  }
  std::uint32_t operator[](unsigned index) const { return from(index) & 0xff; }
  std::uint32_t two(unsigned index) const { return from(index) & 0xffff; }
  float float16(unsigned index) const { return quant::Binary16::decode(two(index)); }

  std::uint32_t bytes(unsigned index) const {
    const unsigned skew = (first + index) % 4;
    return from(index) | words[(first + index) / 4 + 1][lane] << 8 << (24 - 8 * skew);
  }

  static unsigned later(int n) { return n; }
  static std::uint32_t table(std::uint32_t word) { return word; }

  friend std::uint32_t levels_of(LaneBlock block, quant::Levels levels, std::uint32_t bytes,
                                 bool high) {
    *block.levels = levels;
    return bytes >> (high ? 4 : 0) & 0x0f0f0f0f;
  }
};

/// A tile's columns of b, a strip and a step at a time.
class Weights {
 public:
  /// Past its end, each range repeats its last column to a multiple of `multiple`.
  Weights(const quant::Problem& problem, int matrix, Range first, Range second, int multiple)
      : words_(problem, matrix),
        p_(problem),
        segment_(problem.segment(matrix)),
        unpack_(quant::with_format(problem.format,
                                   []<class Traits>() { return &Weights::unpack_as<Traits>; })) {
    for (const Range range : {first, second}) {
      for (int i = 0; i < ceil_div(range.size(), multiple) * multiple; ++i) {
        columns_[count_++] = min(range.begin + i, range.end - 1);
      }
    }
    for (; count_ % kStripColumns != 0; ++count_) columns_[count_] = columns_[count_ - 1];
    for (int i = 0; i < count_; ++i) scale_lines_[i] = p_.scale_index(segment_, columns_[i], 0);
  }

  int strips() const { return count_ / kStripColumns; }

  /// `step` starts on a multiple of 128, and lies within one of 256. Strips come in turn.
  INSTRIDE_ISA_TARGET void fetch(int strip, Range step) {
    const bool is_last = strip + 1 == strips();
    first_ = strip * kStripColumns;
    step_ = step;
    held_scales_ = -1;
    words_.fetch(columns_ + first_, step, columns_ + (is_last ? 0 : first_ + kStripColumns),
                 is_last ? step.end : step.begin);
  }

  /// From `k` on, which is a multiple of `kUnpackedK` in the step. What lies past K is anything.
  INSTRIDE_ISA_TARGET const Unpacked& unpack(int k) {
    words_.prefetch((k - step_.begin) / kUnpackedK, ceil_div(step_.size(), kUnpackedK));
    (this->*unpack_)(k);
    return out_;
  }

 private:
  template <class Traits>
  INSTRIDE_ISA_TARGET [[gnu::flatten]] void unpack_as(int k) {
    if constexpr (Traits::kIsGguf) {
      constexpr int kQuarters = ceil_div(Traits::kBlockElements, kUnpackedK);
#pragma GCC unroll 4
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        // Each copy knows its places in the block.
        if (k / kUnpackedK % kQuarters == quarter) unpack_gguf<Traits>(k, quarter);
      }
    } else {
#pragma GCC unroll 4
      for (int span = 0; span < Unpacked::kSpans; ++span) {
        const int position = min(k + span * Unpacked::kSpan, p_.length - 1);
        load_scales<Traits>(position / Traits::kBlockElements, span);
        unpack_span<Traits>(k, span);
      }
    }
  }

  template <class Traits>
  INSTRIDE_SIMD void unpack_gguf(unsigned k, unsigned quarter) {
    constexpr unsigned kElements = Traits::kBlockElements, kBytes = Traits::kBlockBytes;
    const unsigned first =
        kElements > 64 ? 0 : (k - words_.first()) / 64 * (64 / kElements * kBytes);
    const Strip<std::uint32_t>* words = words_.data() + first / 4;
    quant::Levels levels{};
    INSTRIDE_INDEPENDENT_LANES
#pragma GCC unroll 1
    for (int lane = 0; lane < kStripColumns; ++lane) {
#pragma GCC unroll 16
      for (unsigned own = 0; own < kUnpackedK; own += 4) {
        const LaneBlock block{words, lane, first % 4 + own / kElements * kBytes, &levels};
        const quant::Position position{quarter, own % kElements};
        out_.words[own / 4][lane] = Traits::quants(block, position);
        if (own % Unpacked::kSpan != 0) continue;
        const quant::ScaleMin of = Traits::scale_min(block, position);
        out_.scales[own / Unpacked::kSpan][lane] = of.scale;
        out_.minima[own / Unpacked::kSpan][lane] = of.minimum;
      }
    }
    for (int i = 0; levels.from_0 != levels.from_4 && i < kUnpackedK / 4; ++i) {
      for (int v = 0; v < kStripVectors; ++v) {
        out_.words[i].vector(v) = look_up(levels, out_.words[i].vector(v));
      }
    }
    out_.describe(Packing::bytes, Traits::kZero);
  }

  INSTRIDE_SIMD static Words look_up(quant::Levels levels, Words nibbles) {
    return look_up_bytes(std::bit_cast<ByteTable>(levels), nibbles);
  }

  /// Of a format whose scales lie apart from its data.
  template <class Traits>
  INSTRIDE_SIMD void unpack_span(int k, int span) {
    constexpr int kWords = Unpacked::kSpan * Traits::kBlockBytes / Traits::kBlockElements / 4;
    const Strip<std::uint32_t>* from =
        words_.data() + (k - words_.first()) / Unpacked::kSpan * kWords;
    for (int i = span * kWords; i < (span + 1) * kWords; ++i) {
      for (int v = 0; v < kStripVectors; ++v) {
        const Words word = from[i].vector(v);
        const Words even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
        Words &first = out_.words[2 * i].vector(v), &second = out_.words[2 * i + 1].vector(v);
        if constexpr (Traits::kIsInt4) {
          first = even + to_sixteen_.vector(v);
          second = odd + to_sixteen_.vector(v);
          out_.describe(Packing::even_odd, 16);
        } else if constexpr (Traits::Element::kBits == 4) {
          first = look_up(quant::kDoubledE2M1, even);
          second = look_up(quant::kDoubledE2M1, odd);
          const bool divides = Traits::kHasTensorScale && !p_.tensor_scale.multiplies;
          out_.describe(divides ? Packing::divided : Packing::even_odd, 64);
        } else if constexpr (std::is_same_v<typename Traits::Element, quant::Int8>) {
          out_.words[i].vector(v) = word ^ 0x80808080;
          out_.describe(Packing::bytes, 128);
        } else {
          first = widen_float8<typename Traits::Element>(word);
          second = widen_float8<typename Traits::Element>(word >> 8);
          out_.describe(Packing::float_halves, 0);
        }
      }
    }
  }

  /// Those that lie apart from the data. E2M1's halving joins them, as does a tensor's multiplier.
  template <class Traits>
  INSTRIDE_SIMD void load_scales(int block, int span) {
    Strip<float>& scales = out_.scales[span];
    if constexpr (Traits::kScaleBytes == 1) {
      if (std::exchange(held_scales_, block / 4) != block / 4) load_four_scales(block / 4 * 4);
      if (span * Unpacked::kSpan % Traits::kBlockElements != 0) {
        scales = out_.scales[span - 1];
        return;
      }
#pragma GCC unroll 1
      for (int lane = 0; lane < kStripColumns; ++lane) {
        scales[lane] = Traits::ScaleType::decode(scale_bits_[lane] >> block % 4 * 8 & 0xff) *
                       (Traits::Element::kBits == 4 ? 0.5F : 1);
      }
      if constexpr (Traits::kHasTensorScale) apply_tensor_scale(scales);
    } else {
      const int which = p_.blocks_in_scale.divide(block);
      if (std::exchange(held_scales_, which) != which) load_float_scales<Traits>(which);
      scales = float_scales_;
    }
  }

  INSTRIDE_ISA_TARGET void load_four_scales(int block) {
    const quant::ScaleMatrix& matrix = segment_.scales;
    const auto* first =
        static_cast<const std::uint8_t*>(p_.scales.data) + (matrix.index(0, block) - matrix.first);
    const int count = min(4, p_.blocks_in(p_.length) - block);
    const std::int64_t stride = matrix.packed ? 1 : matrix.block_stride;
    const std::int64_t* lines = scale_lines_ + first_;
    if (stride == 1 && count == 4) {
      for (int i = 0; i < kStripColumns; ++i) scale_bits_[i] = read_word(first + lines[i], 1, 4);
      return;
    }
    for (int i = 0; i < kStripColumns; ++i) {
      scale_bits_[i] = read_word(first + lines[i], stride, count);
    }
  }

  INSTRIDE_ISA_TARGET void apply_tensor_scale(Strip<float>& scales) {
    const quant::TensorScale& more = p_.tensor_scale;
    const float low = more.at(segment_.matrix, 0), high = more.at(segment_.matrix, p_.lines - 1);
    const int *columns = columns_ + first_, second_half = more.second_half;
    const bool multiplies = more.multiplies;
    INSTRIDE_INDEPENDENT_LANES
    for (int lane = 0; lane < kStripColumns; ++lane) {
      const float own = columns[lane] < second_half ? low : high;
      scales[lane] *= multiplies ? own : 1;
      out_.divisors[lane] = own;
    }
  }

  template <class Traits>
  INSTRIDE_SIMD void load_float_scales(int which) {
    const std::int64_t along = which * segment_.scales.block_stride;
    const auto index = [&](int lane) { return scale_lines_[first_ + lane] + along; };
    quant::load_scale_bits(p_.scales.data, p_.scale_dtype, index, scale_bits_.lanes);
    for (int lane = 0; lane < kStripColumns; ++lane) {
      float_scales_[lane] = quant::scale_from_bits(p_.scale_dtype, scale_bits_[lane]);
    }
    if constexpr (Traits::kIsInt4) {
      const int* columns = columns_ + first_;
      for (int lane = 0; lane < kStripColumns; ++lane) {
        scale_bits_[lane] = quant::load_zeros(p_.zeros, segment_.matrix, columns[lane], which);
      }
      for (int lane = 0; lane < kStripColumns; ++lane) {
        const std::uint32_t zero = scale_bits_[lane] >> 4 * Traits::nibble_of(columns[lane]) & 0xf;
        to_sixteen_[lane] = (16 - zero - p_.zero_offset) * 0x01010101U;
      }
    }
  }

  Strip<std::uint32_t> scale_bits_;
  Strip<std::uint32_t> to_sixteen_;  // In each byte, what takes an int4 zero point there.
  Strip<float> float_scales_;
  Unpacked out_{};
  WordReader words_;
  const quant::Problem& p_;
  const quant::Segment segment_;
  void (Weights::*const unpack_)(int);
  int count_ = 0, first_ = 0;  // Of `columns_`: all, and before the strip.
  Range step_;
  int columns_[kTileColumns];
  std::int64_t scale_lines_[kTileColumns];
  int held_scales_ = -1;
};

/// Calls `use(k, v, weights)` for each vector of a strip, and each k in turn.
template <Packing kPacking, class Use>
INSTRIDE_SIMD void for_each_weight(const Unpacked& from, Use& use) {
  using Floats = Simd<float>::Vector;
  for (int span = 0; span < Unpacked::kSpans; ++span) {
#pragma GCC unroll 1
    for (int k = span * Unpacked::kSpan; k < (span + 1) * Unpacked::kSpan; k += 8) {
#pragma GCC unroll 32
      for (int n = 0; n < 8 * kStripVectors; ++n) {
        const int i = n / kStripVectors, v = n % kStripVectors;
        const Floats scale = from.scales[span].vector(v);
        if constexpr (kPacking == Packing::float_halves) {
          const Words word = from.words[k / 2 + i / 4 * 2 + i % 2].vector(v);
          use(k + i, v, Floats(i % 4 < 2 ? word << 16 : word & 0xffff0000) * scale);
        } else {
          // Under a power of two whose bit of 1 it starts at, a byte adds itself to that power.
          const bool in_order = kPacking == Packing::bytes;
          const int byte = in_order ? i % 4 : i / 2;
          const Words word = from.words[k / 4 + (in_order ? i / 4 : i % 2)].vector(v);
          const float base = byte % 2 == 0 ? 0x1p23F : 0x1p15F;
          const Words sum = (word >> byte / 2 * 16 & 0xffU << byte % 2 * 8) | quant::bits_of(base);
          const Floats scaled = (Floats(sum) - (base + from.zero)) * scale;
          use(k + i, v,
              kPacking == Packing::divided ? scaled / from.divisors.vector(v)
                                           : scaled - from.minima[span].vector(v));
        }
      }
    }
  }
}

template <class Use>
INSTRIDE_SIMD void for_each_weight(const Unpacked& from, Use& use) {
  if (from.packing == Packing::bytes) return for_each_weight<Packing::bytes>(from, use);
  if (from.packing == Packing::even_odd) return for_each_weight<Packing::even_odd>(from, use);
  if (from.packing == Packing::divided) return for_each_weight<Packing::divided>(from, use);
  for_each_weight<Packing::float_halves>(from, use);
}

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
