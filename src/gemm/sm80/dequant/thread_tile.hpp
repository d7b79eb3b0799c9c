// A thread's part of a quantised operand in one step: 8 rows of a panel, and a chunk of 8 in each.
//
// A chunk lies along one of the operand's lines, or across 8 of them. Either way a thread tile that
// starts on a multiple of 8 has 8 scales and, if its data are contiguous, a word of codes for each
// row.
#pragma once

#include <cstring>

#include "gemm/sm80/tiling.hpp"
#include "quant/decode.hpp"

namespace instride::gemm::sm80 {

using quant::kRun;

/// What the kernel needs of a quantised operand, besides its `Operand`.
struct DequantSource {
  quant::Problem problem;
  bool present = false;
  bool lengthwise = false;  ///< A chunk lies along a line of `problem`.
  bool by_group = false;    ///< A tile's group picks the stretch.
  bool in_words = false;    ///< The layout lets chunks be loaded whole.
  quant::Blocks blocks{1, 1};

  DequantSource() = default;

  DequantSource(const QuantizedOperand& codes, const Operand& operand, bool is_by_group)
      : problem(codes.problem),
        present(true),
        lengthwise(codes.along_k != operand.mn_major),
        by_group(is_by_group),
        blocks(quant::blocks_of(problem.format)) {
    const quant::Lines& data = problem.data;
    const bool gguf = quant::is_gguf(problem.format);
    const std::uint64_t strides = data.stack | (lengthwise ? data.line : data.along);
    const int word = gguf ? 2 : lengthwise && has_nibbles() ? 4 : 8;
    in_words =
        (reinterpret_cast<std::uintptr_t>(data.data) | strides) % word == 0 &&
        (lengthwise ? data.along == 1 : data.line == 1 && !gguf && operand.tokens == nullptr);
  }

  /// Unless the format is GGUF's.
  INSTRIDE_PORTABLE bool has_nibbles() const { return blocks.bytes < blocks.elements; }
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

/// Reads a block of GGUF that is contiguous and starts at an even address.
struct EvenBlock {
  const std::uint8_t* first;

  INSTRIDE_PORTABLE std::uint32_t operator[](unsigned index) const { return first[index]; }
  INSTRIDE_PORTABLE std::uint32_t lanes(unsigned index) const {
    return two(index) | two(index + 2) << 16;
  }
  INSTRIDE_PORTABLE float float16(unsigned index) const {
    return quant::Binary16::decode(two(index));
  }
  INSTRIDE_PORTABLE std::uint32_t two(unsigned index) const {
    return load_word<std::uint16_t>(first + index);
  }

  static INSTRIDE_PORTABLE std::uint32_t table(std::uint32_t word) { return word; }
};

/// A whole thread tile as it was loaded, in a format that is not GGUF's.
struct Fetched {
  std::uint64_t words[kRun];
  std::uint32_t scales[kRun];  ///< The bits of each row's if lengthwise, else of each column's.

  /// A row's codes, the first in the lowest bits.
  template <int Bits, bool Lengthwise>
  INSTRIDE_PORTABLE std::uint64_t codes(int row) const {
    if constexpr (Bits == 8 || Lengthwise) return words[row];
    const auto paired = [&](int half) {
      const auto nibbles = static_cast<std::uint32_t>(words[row] >> 32 * half) >> row % 2 * 4;
      return (nibbles & 0x000f000fU) | (nibbles >> 4 & 0x00f000f0U);
    };
    return quant::pick_bytes(paired(0), paired(1), 0x6420);
  }

  template <class Scale>
  INSTRIDE_PORTABLE Scale scale(int index) const {
    if constexpr (std::is_same_v<Scale, float>) return quant::float_of(scales[index]);
    return static_cast<Scale>(scales[index]);
  }
};

class ThreadTile {
 public:
  /// Where a thread's thread tile lies in the panels.
  static INSTRIDE_PORTABLE int panel_of(unsigned thread) { return static_cast<int>(thread / 64); }
  static INSTRIDE_PORTABLE int row_of(unsigned thread) {
    return static_cast<int>(thread / 8 % 8 * kRun);
  }
  static INSTRIDE_PORTABLE int chunk_of(unsigned thread) { return static_cast<int>(thread % 8); }

  static INSTRIDE_PORTABLE quant::Stretch stretch_of(const DequantSource& source,
                                                     const Tile& tile) {
    return source.problem.stretch(source.by_group ? tile.group : 0);
  }

  /// `k` is the step's first, and is not negative.
  INSTRIDE_PORTABLE ThreadTile(const DequantSource& source, const quant::Stretch& stretch,
                               const OperandTile& side, int k, unsigned thread)
      : source_(source), stretch_(stretch), tokens_(side.operand.tokens) {
    const bool mn_major = side.operand.mn_major;
    const int line = panel_of(thread) == 0 ? side.first_line : side.second_line;
    const int k_end = source.problem.padded ? (side.k_end + kRun - 1) & -kRun : side.k_end;
    outer_ = (mn_major ? k : line) + row_of(thread);
    inner_ = (mn_major ? line : k) + kRun * chunk_of(thread);
    columns_ = clamp((mn_major ? side.line_end : k_end) - inner_, 0, kRun);
    rows_ = columns_ == 0 ? 0 : clamp((mn_major ? k_end : side.line_end) - outer_, 0, kRun);
    if (!source.problem.grouped) outer_ += side.tile.k_origin;
  }

  /// The rows from this one on are zeros, and none of the functions below is for them.
  INSTRIDE_PORTABLE int rows() const { return rows_; }

  /// Otherwise it is read by `value`.
  INSTRIDE_PORTABLE bool is_whole() const {
    return source_.in_words && rows_ > 0 && columns_ == kRun &&
           (inner_ | (source_.lengthwise ? 0 : outer_)) % kRun == 0;
  }

  /// As `quant::expanded` gives it.
  INSTRIDE_PORTABLE float value(int row, int column) const {
    if (column >= columns_) return 0;
    const int outer = outer_of(row), inner = inner_ + column;
    return quant::expanded({source_.problem, stretch_, source_.lengthwise ? outer : inner,
                            source_.lengthwise ? inner : outer});
  }

  /// Only starts loads: nothing here waits for the data or the scales.
  INSTRIDE_PORTABLE void fetch(Fetched& fetched) const {
    const quant::Problem& p = source_.problem;
    const bool lengthwise = source_.lengthwise;
    const int shift = source_.has_nibbles() ? 1 : 0, outer_shift = lengthwise ? 0 : shift;
    const std::uint8_t* first =
        lengthwise ? data(0, (stretch_.first + inner_) >> shift) : data(inner_, stretch_.first);
    const std::int64_t stride = lengthwise ? p.data.line : p.data.along;
    unsigned outers[kRun];
    for (int i = 0; i < kRun; ++i) outers[i] = outer_of(min(i, rows_ - 1));
    const auto load = [&]<class Word>() {
      for (int i = 0; i < kRun; ++i) {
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
    if (p.format == Format::fp8_block) {
      for (int i = 0; i < kRun; ++i) {
        fetched.scales[i] = quant::bits_of(quant::read_scale<float>(p, stretch_, line(i), block));
      }
    } else {
      for (int i = 0; i < kRun; ++i) {
        fetched.scales[i] = quant::read_scale<std::uint8_t>(p, stretch_, line(i), block);
      }
    }
  }

  /// The block of GGUF that holds a row of a whole thread tile. A row past the last repeats the
  /// last.
  INSTRIDE_PORTABLE EvenBlock block(int row) const {
    return {data(outer_of(min(row, rows_ - 1)), 0) +
            std::int64_t{source_.problem.block.divide(inner_)} * source_.blocks.bytes};
  }

  template <class Decoder>
  INSTRIDE_PORTABLE void decode(EvenBlock block, float (&values)[kRun]) const {
    const unsigned i = inner_ & (quant::blocks_of(Decoder::kFormat).elements - kRun);
    const quant::Steps steps = Decoder::steps(block, i);
    const std::uint32_t codes[] = {Decoder::codes(block, i), Decoder::codes(block, i | 4)};
    for (int j = 0; j < kRun; ++j)
      values[j] = quant::gguf_value<Decoder>(steps, codes[j / 4], j % 4);
  }

 private:
  INSTRIDE_PORTABLE int outer_of(int row) const {
    return tokens_ != nullptr ? tokens_[outer_ + row] : outer_ + row;
  }

  INSTRIDE_PORTABLE const std::uint8_t* data(int line, int byte) const {
    const quant::Lines& lines = source_.problem.data;
    return static_cast<const std::uint8_t*>(lines.data) + lines.index(stretch_.matrix, line, byte);
  }

  const DequantSource& source_;
  const quant::Stretch& stretch_;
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
