// Loads the stored bytes of a few columns of a quantised b, as 32-bit words with a lane for each
// column. Only this knows the layout of the data.
#pragma once

#include "gemm/cpu/load.hpp"
#include "quant/problem.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

using Words [[gnu::vector_size(kVectorBytes)]] = std::uint32_t;

/// A strip has enough columns for the sums of one row to hide the latency of an fma.
inline constexpr int kWordLanes = kVectorBytes / 4, kStripVectors = 4;
inline constexpr int kStripColumns = kStripVectors * kWordLanes;
inline constexpr int kUnpackedK = 64;

/// Of `std::uint32_t` or `float`: one for each column.
template <class T>
struct alignas(kVectorBytes) Strip {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;

  T lanes[kStripColumns];

  T& operator[](int lane) { return lanes[lane]; }
  const T& operator[](int lane) const { return lanes[lane]; }
  INSTRIDE_SIMD Vector& vector(int v) { return reinterpret_cast<Vector*>(lanes)[v]; }
  INSTRIDE_SIMD const Vector& vector(int v) const {
    return reinterpret_cast<const Vector*>(lanes)[v];
  }
};

using ByteTable = std::array<std::uint8_t, 16>;

/// Every byte of `indices` is below 16.
INSTRIDE_SIMD Words look_up_bytes(const ByteTable& table, Words indices) {
#if INSTRIDE_ISA_BYTES == 64
  const __m512i four = _mm512_maskz_broadcast_i32x4(0xffff, std::bit_cast<__m128i>(table));
  return Words(_mm512_shuffle_epi8(four, __m512i(indices)));
#elif INSTRIDE_ISA_BYTES == 32
  const __m256i two = _mm256_broadcastsi128_si256(std::bit_cast<__m128i>(table));
  return Words(_mm256_shuffle_epi8(two, __m256i(indices)));
#else
  auto bytes = std::bit_cast<ByteTable>(indices);
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<Words>(bytes);
#endif
}

/// The 8-bit floats in bytes 0 and 2 of each word, as bfloat16.
template <class Element>
INSTRIDE_SIMD Words widen_float8(Words stored) {
  using Halves [[gnu::vector_size(kVectorBytes)]] = std::int16_t;
  constexpr std::int16_t kShift = Element::kShift - 16, kRebias = Element::kRebias >> 16;
  constexpr std::int16_t kLeastNormal = 1 << (7 - kShift);
  constexpr std::int16_t kLargest =
      (std::bit_cast<std::uint32_t>(Element::kLargest) - Element::kRebias) >> Element::kShift;
  constexpr auto kSubnormals = [] {
    std::array<std::uint16_t, 8> table{};
    for (int i = 0; i < 8; ++i)
      table[i] = std::bit_cast<std::uint32_t>(i * Element::kSmallest) >> 16;
    return std::bit_cast<ByteTable>(table);
  }();
  const Halves size = Halves(stored) & 0x7f;
  const auto small = Halves(look_up_bytes(kSubnormals, Words((size & 7) * 0x202 + 0x100)));
  const Halves finite = size < kLeastNormal ? small : (size << kShift) + kRebias;
  return Words(size > kLargest ? finite | 0x7f80 : finite) | (stored << 8 & 0x80008000);
}

/// The first `count` of four bytes, and then zeros.
inline std::uint32_t read_word(const std::uint8_t* first, std::int64_t stride, int count) {
  std::uint32_t word = 0;
  if (stride == 1 && count >= 4) {
    std::memcpy(&word, first, 4);
  } else {
    for (int i = 0; i < min(count, 4); ++i) word |= std::uint32_t{first[i * stride]} << 8 * i;
  }
  return word;
}

/// GCC drops the calls of a function that only prefetches, unless it has inlined them first.
INSTRIDE_SIMD void prefetch_bytes(const std::uint8_t* first, int bytes) {
  for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(first + i, 0, 2);
  __builtin_prefetch(first + bytes - 1, 0, 2);
}

/// In an int4 format a word has eight neighbours along K, however they are stored.
class WordReader {
 public:
  WordReader(const quant::Problem& problem, int matrix)
      : format_(quant::info_of(problem.format)),
        unit_(format_.is_int4 ? 4 : 1),
        data_(static_cast<const std::uint8_t*>(problem.data.data) +
              unit_ * matrix * problem.data.stack),
        line_stride_(unit_ * problem.data.line),
        k_stride_(unit_ * problem.data.along),
        line_bytes_(ceil_div<std::int64_t>(problem.line_bytes(), unit_) * unit_) {}

  const Strip<std::uint32_t>* data() const { return words_; }
  /// The element that the words start with.
  int first() const { return first_; }

  /// Of `step` in `columns`. `next` and `next_step` are those of the call after this one.
  INSTRIDE_ISA_TARGET void fetch(const int* columns, Range step, const int* next, int next_step) {
    const auto [elements, bytes] = format_.block;
    const int shift = floor_log2(elements), first_block = step.begin >> shift;
    const int blocks = ((step.end - 1) >> shift) + 1 - first_block;
    first_ = first_block << shift;
    byte_ = std::int64_t{first_block} * bytes;
    count_ = ceil_div<int>(min<std::int64_t>(blocks * bytes, line_bytes_ - byte_), 4);
    next_ = next;
    next_byte_ = std::int64_t{next_step >> shift} * bytes;
    for (int v = 0; v < kStripVectors; ++v, columns += kWordLanes) {
      if (format_.packs_lines) {
        fetch_nibbles(v, columns, step.size());
      } else if (k_stride_ == unit_) {
        fetch_lengthwise(v, columns);
      } else {
        fetch_across(v, columns);
      }
    }
  }

  /// Asks for one of `shares` of what the next `fetch` reads, as all of it at once would stall.
  INSTRIDE_SIMD void prefetch(int share, int shares) const {
    if (k_stride_ == unit_ && !format_.packs_lines) {
      const int lanes = kStripColumns / shares;
      for (int lane = share * lanes; lane < (share + 1) * lanes; ++lane) {
        prefetch_bytes(data_ + next_[lane] * line_stride_ + next_byte_, 4 * count_);
      }
    } else if (line_stride_ == unit_) {
      const int in_word = format_.packs_lines ? 8 : 1, rows = 4 * count_ / unit_ * in_word / shares;
      const std::uint8_t* row = data_ + next_[0] / in_word * line_stride_ +
                                (next_byte_ / unit_ * in_word + share * rows) * k_stride_;
      for (int i = 0; i < rows; ++i, row += k_stride_) {
        prefetch_bytes(row, kStripColumns / in_word * unit_);
      }
    }
  }

 private:
  INSTRIDE_SIMD void fetch_lengthwise(int v, const int* columns) {
    using Floats = Simd<float>::Vector;
    for (int word = 0; word < count_; word += kWordLanes) {
      const std::uint8_t* first = data_ + byte_ + 4 * word;
      const std::int64_t left = line_bytes_ - byte_ - 4 * word;
      Floats square[kWordLanes];
      if (left >= kVectorBytes) {
#pragma GCC unroll 16
        for (int i = 0; i < kWordLanes; ++i) {
          std::memcpy(&square[i], first + columns[i] * line_stride_, kVectorBytes);
        }
      } else {
        Floats ends[kWordLanes] = {};
#pragma GCC unroll 1
        for (int i = 0; i < kWordLanes; ++i) {
          std::memcpy(&ends[i], first + columns[i] * line_stride_, left);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kWordLanes; ++i) square[i] = ends[i];
      }
      Loader<float, float>::transpose(square, std::make_index_sequence<kWordLanes>());
#pragma GCC unroll 16
      for (int i = 0; i < kWordLanes; ++i) words_[word + i].vector(v) = Words(square[i]);
    }
  }

  INSTRIDE_SIMD void fetch_across(int v, const int* columns) {
    const bool adjacent =
        line_stride_ == unit_ && columns[kWordLanes - 1] - columns[0] == kWordLanes - 1;
    for (int word = 0; word < count_; ++word) {
      const std::int64_t byte = byte_ + 4 * word;
      const std::uint8_t* first = data_ + byte / unit_ * k_stride_;
      const auto left = static_cast<int>(min<std::int64_t>(line_bytes_ - byte, 4));
      Words& to = words_[word].vector(v);
      if (adjacent && unit_ == 4) {
        std::memcpy(&to, first + 4 * columns[0], kVectorBytes);
      } else if (adjacent) {
        to = Words{};
        for (int i = 0; i < left; ++i) {
          const std::uint8_t* row = first + i * k_stride_ + columns[0];
          Strip<std::uint32_t> bytes;
#pragma GCC unroll 1
          for (int lane = 0; lane < kWordLanes; ++lane) bytes[lane] = row[lane];
          to |= bytes.vector(0) << 8 * i;
        }
      } else {
        for (int lane = 0; lane < kWordLanes; ++lane) {
          to[lane] =
              read_word(first + columns[lane] * line_stride_, unit_ == 4 ? 1 : k_stride_, left);
        }
      }
    }
  }

  /// A stored word has one element of eight columns.
  INSTRIDE_SIMD void fetch_nibbles(int v, const int* columns, int length) {
    const int low = columns[0] / 8, high = columns[kWordLanes - 1] / 8;
    Words shifts{}, is_high{};
    for (int lane = 0; lane < kWordLanes; ++lane) {
      shifts[lane] = 4 * quant::Int4Awq::nibble_of(columns[lane]);
      is_high[lane] = columns[lane] / 8 - low;
    }
    const std::uint8_t* row = data_ + first_ * k_stride_;
    for (int word = 0; word < count_; ++word, length -= 8) {
      Words nibbles{};
      if (high - low <= 1 && length >= 8) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i, row += k_stride_) {
          const Words stored = is_high != 0 ? Words{} + read_word(row + high * line_stride_, 1, 4)
                                            : Words{} + read_word(row + low * line_stride_, 1, 4);
          nibbles |= (stored >> shifts & 0xf) << 4 * i;
        }
      } else {
        for (int i = 0; i < min(8, length); ++i, row += k_stride_) {
          for (int lane = 0; lane < kWordLanes; ++lane) {
            const std::uint32_t stored = read_word(row + columns[lane] / 8 * line_stride_, 1, 4);
            nibbles[lane] |= (stored >> shifts[lane] & 0xf) << 4 * i;
          }
        }
      }
      words_[word].vector(v) = nibbles;
    }
  }

  /// Of q8_0 and what a transposition adds.
  static constexpr int kMostWords = 80;

  const quant::FormatInfo format_;
  const int unit_;  // The bytes of an element of the data.
  const std::uint8_t* const data_;
  const std::int64_t line_stride_, k_stride_;
  const std::int64_t line_bytes_;
  const int* next_ = nullptr;
  std::int64_t byte_ = 0, next_byte_ = 0;
  int first_ = 0, count_ = 0;
  Strip<std::uint32_t> words_[kMostWords] = {};
};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
