// A thread's part of a tile, 8 lines by 8 elements: where it lies, and how its results are stored.
//
// A warp is 8 thread tiles along the values' closer axis by 4 across it, so that it loads whole
// cache lines. A thread tile is square so that its thread can transpose it alone.
#pragma once

#include <cstring>

#include "quant/encode.hpp"
#include "quant/problem.hpp"

namespace instride::quant::gpu {

inline constexpr int kThreads = (kTile / kVector) * (kTile / kVector);

/// Where a thread tile's values are: `outer_count` vectors of `inner_count`, which is the closer
/// axis.
struct Source {
  std::int64_t first, outer, inner;
  int outer_count, inner_count;
  const int *outer_sources, *inner_sources;  ///< The thread tile's own, or null.

  INSTRIDE_PORTABLE std::int64_t vector(int index) const {
    return first + (outer_sources != nullptr ? outer_sources[index] : index) * outer;
  }

  INSTRIDE_PORTABLE std::int64_t in_vector(int index) const {
    return (inner_sources != nullptr ? inner_sources[index] : index) * inner;
  }
};

struct ThreadTile {
  int own_line, own_position;  ///< In the tile.
  int line, position;
  int lines, positions;  ///< How many exist, from 0 to 8.

  INSTRIDE_PORTABLE ThreadTile(const Problem& p, const Tile& tile, unsigned thread) {
    const unsigned inner = thread % 8 + thread / 32 % 2 * 8;
    const unsigned outer = thread / 8 % 4 + thread / 64 * 4;
    own_line = static_cast<int>((p.lengthwise ? outer : inner) * kVector);
    own_position = static_cast<int>((p.lengthwise ? inner : outer) * kVector);
    line = tile.lines.begin + own_line;
    position = tile.positions.begin + own_position;
    lines = clamp(tile.lines.end - line, 0, kVector);
    positions = clamp(tile.positions.end - position, 0, kVector);
  }

  /// Lanes that differ in this bit, or in the next, hold the same 32 elements of the same lines.
  static INSTRIDE_PORTABLE int lane_bit_along(const Problem& p) { return p.lengthwise ? 1 : 8; }

  /// `sources` is the problem's, or a null that the compiler can see.
  INSTRIDE_PORTABLE Source source(const Problem& p, const Tile& tile, const int* sources) const {
    const Lines& x = p.values;
    const int along = tile.segment.origin + position;
    const int* of_lines = sources != nullptr && !p.grouped ? sources + line : nullptr;
    const int* of_positions = sources != nullptr && p.grouped ? sources + along : nullptr;
    const std::int64_t first = x.index(tile.segment.matrix, of_lines != nullptr ? 0 : line,
                                       of_positions != nullptr ? 0 : along);
    const int down = clamp(tile.zero_line - line, 0, kVector);
    const int used = clamp(tile.zero_position - position, 0, kVector);
    return p.lengthwise ? Source{first, x.line, x.along, down, used, of_lines, of_positions}
                        : Source{first, x.along, x.line, used, down, of_positions, of_lines};
  }
};

/// Of 8 by 8 elements, which take 16 bits where a vector is 4 words and 32 where it is 8.
template <int Words>
INSTRIDE_PORTABLE void transpose(std::uint32_t (&vectors)[kVector][Words]) {
  std::uint32_t old[kVector][Words];
  for (int i = 0; i < kVector; ++i) {
    for (int j = 0; j < Words; ++j) old[i][j] = vectors[i][j];
  }
  for (int i = 0; i < kVector; ++i) {
    for (int j = 0; j < Words; ++j) {
      if constexpr (Words == kVector) {
        vectors[i][j] = old[j][i];
      } else {
        vectors[i][j] =
            byte_perm(old[2 * j][i / 2], old[2 * j + 1][i / 2], i % 2 ? 0x7632 : 0x5410);
      }
    }
  }
}

/// Byte `index` of each of the quants.
INSTRIDE_PORTABLE std::uint64_t byte_of_each(const std::uint64_t (&quants)[kVector], int index) {
  const auto word = [&](int i) { return static_cast<std::uint32_t>(quants[i] >> index / 4 * 32); };
  const auto two = [&](int i) {
    return byte_perm(word(i), word(i + 1), index % 4 < 2 ? 0x5140 : 0x7362);
  };
  const auto four = [&](int i) {
    return byte_perm(two(i), two(i + 2), index % 2 ? 0x7632 : 0x5410);
  };
  return four(0) | std::uint64_t{four(4)} << 32;
}

/// Whether every `stride` bytes from `first` is a multiple of `bytes`, a power of two.
INSTRIDE_PORTABLE bool is_aligned(const void* first, std::int64_t stride, unsigned bytes) {
  return (reinterpret_cast<std::uintptr_t>(first) | static_cast<std::uint64_t>(stride)) % bytes ==
         0;
}

template <class Word>
INSTRIDE_PORTABLE void store_word(std::uint8_t* target, const Word& word) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Word*>(target) = word;
#else
  std::memcpy(target, &word, sizeof word);
#endif
}

/// The data of an element of a tile.
template <int PerByte = 1>
INSTRIDE_PORTABLE std::uint8_t* data_at(const Problem& p, const Tile& tile, int line,
                                        int position) {
  return static_cast<std::uint8_t*>(p.data.data) +
         p.data.index(tile.segment.matrix, line, (tile.segment.first + position) / PerByte);
}

/// `quants` has a vector of each line, of `Bytes` bytes.
template <int Bytes>
INSTRIDE_PORTABLE void store_data(const Problem& p, const Tile& tile, const ThreadTile& thread_tile,
                                  const std::uint64_t (&quants)[kVector]) {
  constexpr int kPerByte = kVector / Bytes;
  const Lines& data = p.data;
  const int bytes = ceil_div(thread_tile.positions, kPerByte);
  if (thread_tile.lines == 0 || bytes == 0) return;
  std::uint8_t* first = data_at<kPerByte>(p, tile, thread_tile.line, thread_tile.position);
  if (bytes == Bytes && data.along == 1 && is_aligned(first, data.line, Bytes)) {
    using Word = std::conditional_t<Bytes == 8, std::uint64_t, std::uint32_t>;
    for (int i = 0; i < kVector; ++i) {
      if (i < thread_tile.lines) store_word(first + i * data.line, static_cast<Word>(quants[i]));
    }
  } else if (thread_tile.lines == kVector && data.line == 1 &&
             is_aligned(first, data.along, kVector)) {
    for (int j = 0; j < Bytes; ++j) {
      if (j < bytes) store_word(first + j * data.along, byte_of_each(quants, j));
    }
  } else {
    for (int j = 0; j < bytes; ++j) {
      for (int i = 0; i < kVector; ++i) {
        if (i < thread_tile.lines) {
          first[i * data.line + j * data.along] = static_cast<std::uint8_t>(quants[i] >> 8 * j);
        }
      }
    }
  }
}

}  // namespace instride::quant::gpu
