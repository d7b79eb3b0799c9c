// The results of a tile that pass through shared memory, so that they are stored coalesced.
#pragma once

#include "quant/gpu/thread_tile.hpp"

namespace instride::quant::gpu {

/// Stored straight from the threads, each scale would be a transaction of its own.
template <class Encoder>
struct alignas(16) SharedScales {
  using Scale = typename Encoder::Scale;
  static constexpr int kBlock = Encoder::kBlockElements;
  static constexpr int kBlocks = kTile / kBlock;

  Scale scales[kBlocks][kTile];

  /// `own` has one for each of the thread tile's lines.
  INSTRIDE_PORTABLE void put(const ThreadTile& thread_tile, const Scale (&own)[kVector]) {
    if (thread_tile.own_position % kBlock != 0) return;
    for (int i = 0; i < kVector; ++i)
      scales[thread_tile.own_position / kBlock][thread_tile.own_line + i] = own[i];
  }

  /// After every thread's `put`. Neighbouring threads take scales that are neighbours in memory.
  INSTRIDE_PORTABLE void store(const Problem& p, const Tile& tile, unsigned thread) const {
    unsigned line = thread % kTile, block = thread / kTile;
    unsigned more_lines = 0, more_blocks = kThreads / kTile;
    if (p.packed || p.scales.along == 1) {
      const unsigned row = thread / kPackedBlocks;
      line = p.packed ? row % 4 * 32 + row / 4 : row;
      block = thread % kPackedBlocks;
      more_lines = p.packed ? 16 : 64;
      more_blocks = 0;
    }
    // Each two steps cover 4 blocks of every line.
    for (int step = 0; step < 2 * ceil_div(kBlocks, kPackedBlocks); ++step) {
      const int own_line = static_cast<int>(line + step % 2 * more_lines);
      const int own_block = static_cast<int>(block + step % 2 * more_blocks + step / 2 * 4);
      if (own_line >= tile.scale_lines || own_block >= tile.scale_blocks) continue;
      const std::int64_t index = p.scale_index(tile.segment, tile.lines.begin + own_line,
                                               tile.positions.begin / kBlock + own_block);
      static_cast<Scale*>(p.scales.data)[index] = scales[own_block][own_line];
    }
  }
};

/// For 8-bit data that are contiguous across the values' closer axis, where a warp's own quants lie
/// in spans of only 32 bytes. A row here is contiguous in the data.
class SharedData {
 public:
  static INSTRIDE_PORTABLE bool suits(const Problem& p, const Tile& tile) {
    const Rows rows(p, tile);
    return (p.lengthwise ? p.data.line : p.data.along) == 1 && rows.bytes % kChunkBytes == 0 &&
           is_aligned(rows.first, rows.stride, kChunkBytes);
  }

  INSTRIDE_PORTABLE void put(const Problem& p, const ThreadTile& thread_tile,
                             const std::uint64_t (&quants)[kVector]) {
    const unsigned row = p.lengthwise ? thread_tile.own_position : thread_tile.own_line;
    const unsigned word =
        (p.lengthwise ? thread_tile.own_line : thread_tile.own_position) / kVector;
    const auto own = [&](int i) -> auto& {
      return chunks_[row + i][swizzled(row, word / 2)].words[word % 2];
    };
    if (p.lengthwise) {
      for (int i = 0; i < kVector; ++i) own(i) = byte_of_each(quants, i);
    } else {
      for (int i = 0; i < kVector; ++i) own(i) = quants[i];
    }
  }

  /// After every thread's `put`.
  INSTRIDE_PORTABLE void store(const Problem& p, const Tile& tile, unsigned thread) const {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    const Rows rows(p, tile);
    const int chunk = static_cast<int>(thread % kChunks), byte = chunk * kChunkBytes;
    for (int pass = 0; pass < kTile / kRowsAtOnce; ++pass) {
      const int row = static_cast<int>(thread / kChunks) + pass * kRowsAtOnce;
      if (row >= rows.count || byte >= rows.bytes) continue;
      store_word(rows.first + row * rows.stride + byte, chunks_[row][swizzled(row, chunk)]);
    }
  }

 private:
  static constexpr int kChunkBytes = 16, kChunks = kTile / kChunkBytes;

  struct alignas(kChunkBytes) Chunk {
    std::uint64_t words[2];
  };

  struct Rows {
    INSTRIDE_PORTABLE Rows(const Problem& p, const Tile& tile)
        : first(data_at(p, tile, tile.lines.begin, tile.positions.begin)),
          stride(p.lengthwise ? p.data.along : p.data.line),
          count(p.lengthwise ? tile.positions.size() : tile.lines.size()),
          bytes(p.lengthwise ? tile.lines.size() : tile.positions.size()) {}

    std::uint8_t* first;
    std::int64_t stride;
    int count, bytes;
  };

  /// Neighbouring thread tiles meet different banks.
  static INSTRIDE_PORTABLE unsigned swizzled(unsigned row, unsigned chunk) {
    return (chunk ^ row / kVector) % kChunks;
  }

  Chunk chunks_[kTile][kChunks];
};

}  // namespace instride::quant::gpu
