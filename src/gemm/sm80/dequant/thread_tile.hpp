// A thread's part of a quantised operand in one step: 8 rows of a panel, and a chunk of 8 in each.
//
// A chunk lies along one of the operand's lines, or across 8 of them. Either way a thread tile that
// starts on a multiple of 8 has 8 scales and, if its data are contiguous, a word of quants for each
// row.
#pragma once

#include <cstring>

#include "gemm/sm80/tiling.hpp"
#include "quant/dequantize.hpp"

namespace instride::gemm::sm80 {

using quant::kVector;

/// What the kernel needs of a quantised operand, besides its `Operand`.
struct DequantSource {
  quant::Problem problem;
  bool present = false;
  bool lengthwise = false;  ///< A chunk lies along a line of `problem`.
  bool by_group = false;    ///< A tile's group picks the segment.
  bool in_words = false;    ///< The layout lets chunks be loaded whole.
  quant::BlockShape block{1, 1};

  DequantSource() = default;

  DequantSource(const QuantizedOperand& quantized, const Operand& operand, bool is_by_group)
      : problem(quantized.problem),
        present(true),
        lengthwise(quantized.along_k != operand.mn_major),
        by_group(is_by_group),
        block(quant::info_of(problem.format).block) {
    const quant::Lines& data = problem.data;
    const bool gguf = quant::is_gguf(problem.format);
    const std::uint64_t strides = data.stack | (lengthwise ? data.line : data.along);
    const int word = gguf ? 2 - block.bytes % 2 : lengthwise && has_nibbles() ? 4 : 8;
    in_words =
        !is_read_by_elements(problem) &&
        (reinterpret_cast<std::uintptr_t>(data.data) | strides) % word == 0 &&
        (lengthwise ? data.along == 1 : data.line == 1 && !gguf && operand.tokens == nullptr);
  }

  /// Unless the format is GGUF's.
  INSTRIDE_PORTABLE bool has_nibbles() const { return block.bytes < block.elements; }
};

template <class Word>
INSTRIDE_PORTABLE Word load_word(const std::uint8_t* source) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Word*>(source);
#else
  Word word;
  std::memcpy(&word, source, sizeof word);
  return word;
#endif
}

/// Reads a block of GGUF that is contiguous. One of an even size starts at an even address.
template <int Bytes>
struct ContiguousBlock {
  const std::uint8_t* first;

  INSTRIDE_PORTABLE std::uint32_t operator[](unsigned index) const { return first[index]; }
  INSTRIDE_PORTABLE std::uint32_t bytes(unsigned index) const {
    return two(index) | two(index + 2) << 16;
  }
  INSTRIDE_PORTABLE float float16(unsigned index) const {
    return quant::Binary16::decode(two(index));
  }
  INSTRIDE_PORTABLE std::uint32_t two(unsigned index) const {
    if (Bytes % 2 != 0) return first[index] | first[index + 1] << 8;
    return load_word<std::uint16_t>(first + index);
  }

  static INSTRIDE_PORTABLE unsigned later(int n) { return n; }
  static INSTRIDE_PORTABLE std::uint32_t table(std::uint32_t word) { return word; }
};

/// A whole thread tile as it was loaded, in a format that is not GGUF's.
struct Fetched {
  std::uint64_t words[kVector];
  std::uint32_t scales[kVector];  ///< The bits of each row's if lengthwise, else of each column's.

  /// A row's quants, the first in the lowest bits.
  template <int Bits, bool Lengthwise>
  INSTRIDE_PORTABLE std::uint64_t quants(int row) const {
    if constexpr (Bits == 8 || Lengthwise) return words[row];
    const auto paired = [&](int half) {
      const auto nibbles = static_cast<std::uint32_t>(words[row] >> 32 * half) >> row % 2 * 4;
      return (nibbles & 0x000f000fU) | (nibbles >> 4 & 0x00f000f0U);
    };
    return quant::byte_perm(paired(0), paired(1), 0x6420);
  }

  template <class Scale>
  INSTRIDE_PORTABLE Scale scale(int index) const {
    if constexpr (std::is_same_v<Scale, float>) return quant::float_of(scales[index]);
    return static_cast<Scale>(scales[index]);
  }
};

class ThreadTile {
 public:
  /// Where it lies in the panels.
  static INSTRIDE_PORTABLE int panel_of(unsigned thread) { return static_cast<int>(thread / 64); }
  static INSTRIDE_PORTABLE int row_of(unsigned thread) {
    return static_cast<int>(thread / 8 % 8 * kVector);
  }
  static INSTRIDE_PORTABLE int chunk_of(unsigned thread) { return static_cast<int>(thread % 8); }

  static INSTRIDE_PORTABLE quant::Segment segment_of(const DequantSource& source,
                                                     const Tile& tile) {
    return source.problem.segment(source.by_group ? tile.group : 0);
  }

  /// `k` is the step's first, and is not negative.
  INSTRIDE_PORTABLE ThreadTile(const DequantSource& source, const quant::Segment& segment,
                               const OperandTile& side, int k, unsigned thread)
      : source_(source), segment_(segment), tokens_(side.operand.tokens) {
    const bool mn_major = side.operand.mn_major;
    const int line = panel_of(thread) == 0 ? side.first_line : side.second_line;
    const int k_end = source.problem.padded ? (side.k_end + kVector - 1) & -kVector : side.k_end;
    outer_ = (mn_major ? k : line) + row_of(thread);
    inner_ = (mn_major ? line : k) + kVector * chunk_of(thread);
    columns_ = clamp((mn_major ? side.line_end : k_end) - inner_, 0, kVector);
    rows_ = columns_ == 0 ? 0 : clamp((mn_major ? k_end : side.line_end) - outer_, 0, kVector);
    if (!source.problem.grouped) outer_ += side.tile.k_origin;
  }

  /// The rows from this one on are zeros, and none of the functions below is for them.
  INSTRIDE_PORTABLE int rows() const { return rows_; }

  /// Otherwise it is read by `value`.
  INSTRIDE_PORTABLE bool is_whole() const {
    return source_.in_words && rows_ > 0 && columns_ == kVector &&
           (inner_ | (source_.lengthwise ? 0 : outer_)) % kVector == 0;
  }

  /// Without its tensor scale, unless a matrix has two.
  INSTRIDE_PORTABLE float value(int row, int column) const {
    if (column >= columns_) return 0;
    const int outer = outer_of(row), inner = inner_ + column;
    return quant::dequantized({source_.problem, segment_, source_.lengthwise ? outer : inner,
                               source_.lengthwise ? inner : outer},
                              source_.problem.tensor_scale.has_halves());
  }

  /// Only starts loads: nothing here waits for the data or the scales.
  INSTRIDE_PORTABLE void fetch(Fetched& fetched) const {
    const quant::Problem& p = source_.problem;
    const bool lengthwise = source_.lengthwise;
    const int shift = source_.has_nibbles() ? 1 : 0, outer_shift = lengthwise ? 0 : shift;
    const std::uint8_t* first =
        lengthwise ? data(0, (segment_.first + inner_) >> shift) : data(inner_, segment_.first);
    const std::int64_t stride = lengthwise ? p.data.line : p.data.along;
    unsigned outers[kVector];
    for (int i = 0; i < kVector; ++i) outers[i] = outer_of(min(i, rows_ - 1));
    const auto load = [&]<class Word>() {
      for (int i = 0; i < kVector; ++i) {
        fetched.words[i] = load_word<Word>(first + (outers[i] >> outer_shift) * stride);
      }
    };
    if (lengthwise && shift == 1) {
      load.template operator()<std::uint32_t>();
    } else {
      load.template operator()<std::uint64_t>();
    }
    const int block = p.block.divide(lengthwise ? inner_ : outer_);
    const auto line = [&](int i) { return lengthwise ? static_cast<int>(outers[i]) : inner_ + i; };
    if (quant::has_float_scales(p.format)) {
      for (int i = 0; i < kVector; ++i) {
        fetched.scales[i] = quant::bits_of(quant::read_scale<float>(p, segment_, line(i), block));
      }
    } else {
      for (int i = 0; i < kVector; ++i) {
        fetched.scales[i] = quant::read_scale<std::uint8_t>(p, segment_, line(i), block);
      }
    }
  }

  /// The block of GGUF that holds a row of a whole thread tile. A row past the last repeats the
  /// last.
  INSTRIDE_PORTABLE const std::uint8_t* block(int row) const {
    return data(outer_of(min(row, rows_ - 1)), 0) +
           std::int64_t{source_.problem.block.divide(inner_)} * source_.block.bytes;
  }

  template <class Traits>
  INSTRIDE_PORTABLE void dequantize_gguf(const std::uint8_t* first,
                                         float (&values)[kVector]) const {
    const ContiguousBlock<Traits::kBlockBytes> block{first};
    const unsigned i = inner_ & (Traits::kBlockElements - kVector);
    const quant::ScaleMin scale_min = Traits::scale_min(block, i);
    const std::uint32_t quants[] = {Traits::quants(block, i), Traits::quants(block, i | 4)};
    for (int j = 0; j < kVector; ++j)
      values[j] = quant::gguf_value<Traits>(scale_min, quants[j / 4], j % 4);
  }

 private:
  INSTRIDE_PORTABLE int outer_of(int row) const {
    return tokens_ != nullptr ? tokens_[outer_ + row] : outer_ + row;
  }

  INSTRIDE_PORTABLE const std::uint8_t* data(int line, int byte) const {
    const quant::Lines& lines = source_.problem.data;
    return static_cast<const std::uint8_t*>(lines.data) + lines.index(segment_.matrix, line, byte);
  }

  const DequantSource& source_;
  const quant::Segment& segment_;
  const int* tokens_;
  /// The axis that the groups divide is the outer one, unless the data are padded.
  int outer_, inner_;
  int rows_, columns_;
};

/// The work of a GEMM that has a quantised operand.
struct DequantWork : Work {
  DequantSource a_quant, b_quant;

  DequantWork(const Work& work, const Gemm& gemm) : Work(work) {
    if (gemm.a_quant) a_quant = {*gemm.a_quant, a, gemm.has_a_by_group()};
    if (gemm.b_quant) b_quant = {*gemm.b_quant, b, gemm.has_b_by_group()};
  }
};

}  // namespace instride::gemm::sm80
