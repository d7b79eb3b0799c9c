// Scales and zero points that lie apart from the data. They come in any type and layout, so the
// consumers load them from global memory themselves, a step ahead. A block past K, whose data
// are zeros, takes one of its line's.
#pragma once

#include "gemm/decode/sm90/stream_k/params.cuh"
#include "quant/dequantize.hpp"

namespace instride::gemm::stream_k {

template <class Traits>
inline constexpr quant::BlockShape kBlockOf{Traits::kBlockElements, Traits::kBlockBytes};
template <class Traits>
inline constexpr int kRun = run_of(kBlockOf<Traits>);

/// A consumer's place in a tile.
struct Share {
  int group;
  int columns[2];  ///< Of b. One that does not exist has the last.
  int slice;       ///< The first.
  int offset;      ///< `Boxes::reader_offset`.
};

/// Where a `ScaleLines` has the thread's two columns, from their scale of number `first` on.
class OwnLines {
 public:
  INSTRIDE_DEVICE OwnLines(const ScaleLines& lines, const Share& share, int first = 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lines_[i] = unhoisted(lines.line(share.group, share.columns[i]) + lines.along(first));
    }
  }

  /// L2 fetches the 128 bytes around each too, which later steps need.
  template <class Stored>
  INSTRIDE_DEVICE void load(std::int64_t offset, std::uint32_t (&bits)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("ld.global.L2::128B.u%2 %0, [%1];"
                   : "=r"(bits[i])
                   : "l"(lines_[i] + offset), "n"(8 * sizeof(Stored)));
    }
  }

 private:
  const std::uint8_t* lines_[2];
};

/// Scales of one byte. Those of a run fill the low bytes of a word.
template <class Traits>
class ByteScales {
 public:
  INSTRIDE_DEVICE ByteScales(const Params& p, const Share& share)
      : p_(p),
        first_(own_block() < p.b.blocks ? own_block() : 0),
        lines_(p.b.scales, share, first_),
        last_slice_(unhoisted((p.b.blocks - 1U - first_) / (4 * kBlocks))) {
    fetch_two(share.slice);
  }

  /// Loads queue behind the weights for about as long as a step takes, so two steps' go together.
  INSTRIDE_DEVICE void advance(int next_slice, int /*part*/) {
    is_second_ = !is_second_;
#pragma unroll
    for (int i = 0; i < 2; ++i) now_[i] = second_[i];
    if (is_second_) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) now_[i] = next_[0][i], second_[i] = next_[1][i];
    fetch_two(next_slice + p_.slices);
  }

  INSTRIDE_DEVICE std::uint32_t bits(int column) const { return now_[column]; }
  INSTRIDE_DEVICE std::uint8_t scale(int column) const { return now_[column]; }

 private:
  static constexpr int kBlocks = kRun<Traits> / Traits::kBlockElements;
  using Word = std::conditional_t<kBlocks == 4, std::uint32_t,
                                  std::conditional_t<kBlocks == 2, std::uint16_t, std::uint8_t>>;

  static INSTRIDE_DEVICE int own_block() { return threadIdx.x % 4 * kBlocks; }

  INSTRIDE_DEVICE void fetch_two(int first) {
    const int slices[2] = {min(first, last_slice_), min(first + p_.slices, last_slice_)};
    if (p_.b.word_stride != 0) [[likely]] {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        lines_.load<Word>(std::int64_t{slices[i]} * p_.b.word_stride, next_[i]);
      return;
    }
    const ScaleLines& scales = p_.b.scales;
    next_[0][0] = next_[0][1] = next_[1][0] = next_[1][1] = 0;
#pragma unroll
    for (int at = 0; at < 2 * kBlocks; ++at) {
      const int i = at / kBlocks, j = at % kBlocks, block = 4 * kBlocks * slices[i];
      std::uint32_t bytes[2];
      lines_.load<std::uint8_t>(
          block * scales.k_stride + scales.along(min(j, p_.b.blocks - 1 - block - first_)), bytes);
      next_[i][0] += bytes[0] << 8 * j, next_[i][1] += bytes[1] << 8 * j;
    }
  }

  const Params& p_;
  const int first_;
  const OwnLines lines_;
  const int last_slice_;
  bool is_second_ = true;
  std::uint32_t now_[2], second_[2] = {}, next_[2][2];
};

/// Scales that are floats, and zero points. Each 32 of a run have one of each. If they are `Usual`,
/// the scales have 16 bits and the strides fit an unsigned.
template <class Traits, bool Usual>
class FloatScales {
 public:
  INSTRIDE_DEVICE FloatScales(const Params& p, const Share& share)
      : b_(p.b), scale_lines_(b_.scales, share), zero_lines_(b_.zeros, share) {
    if constexpr (Traits::kIsInt4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = share.columns[i];
        zero_shifts_[i] = unhoisted(4 * (p.boxes.line_bits == 4 ? quant::Int4Awq::nibble_of(column)
                                                                : quant::Int4::nibble_of(column)));
      }
      zeros_[0] = zeros_[1] = quant::Int4::kDefaultZero;
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) fetch(share.slice, part);
  }

  INSTRIDE_DEVICE void advance(int next_slice, int part) {
    bits_[0] = next_scales_[part][0], bits_[1] = next_scales_[part][1];
    if (Traits::kIsInt4 && b_.zeros.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 2; ++i) zeros_[i] = next_zeros_[part][i] >> zero_shifts_[i] & 0xf;
    }
    fetch(next_slice, part);
    if (!Usual && b_.dtype != DType::float32) {
#pragma unroll
      for (std::uint32_t& bits : bits_)
        bits = __float_as_uint(quant::scale_from_bits(b_.dtype, bits));
    }
  }

  INSTRIDE_DEVICE std::uint32_t bits(int column) const { return bits_[column]; }
  INSTRIDE_DEVICE std::uint32_t zero(int column) const { return zeros_[column] + b_.zero_offset; }
  INSTRIDE_DEVICE float scale(int column) const { return __uint_as_float(bits_[column]); }

 private:
  static constexpr int kParts = kRun<Traits> / 32;

  INSTRIDE_DEVICE void fetch(int slice, int part) {
    const int block = min<int>(
        Traits::kIsInt4 ? (4 * slice + threadIdx.x % 4) * kParts + part : slice, b_.blocks - 1);
    const unsigned which = Traits::kIsInt4 ? b_.blocks_in_scale.divide(block) : block;
    const auto offset = [&](const ScaleLines& lines) {
      return Usual ? std::int64_t{which} * static_cast<unsigned>(lines.k_stride)
                   : which * lines.k_stride;
    };
    if (!Usual && b_.dtype == DType::float32) [[likely]] {
      scale_lines_.load<std::uint32_t>(offset(b_.scales), next_scales_[part]);
    } else if (!Usual && b_.dtype == DType::uint8) {
      scale_lines_.load<std::uint8_t>(offset(b_.scales), next_scales_[part]);
    } else {
      scale_lines_.load<std::uint16_t>(offset(b_.scales), next_scales_[part]);
    }
    if (Traits::kIsInt4 && b_.zeros.data != nullptr) {
      zero_lines_.load<std::uint32_t>(offset(b_.zeros), next_zeros_[part]);
    }
  }

  const Scales& b_;
  const OwnLines scale_lines_, zero_lines_;
  int zero_shifts_[2];
  std::uint32_t bits_[2], zeros_[2], next_scales_[kParts][2], next_zeros_[kParts][2];
};

}  // namespace instride::gemm::stream_k
