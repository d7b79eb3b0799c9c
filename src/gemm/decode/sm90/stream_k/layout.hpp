// Where a stage of `gemm_stream_k` holds each operand, and how blocks share the steps.
#pragma once

#include <cmath>

#include "gemm/decode/tiles.hpp"

namespace instride::gemm::stream_k {

using decode::kFewRows;
using decode::kMostRows;

/// A stage has this many lines of weights. In a tile of fewer columns they repeat the columns for
/// two or four slices of K, each with its own consumers.
inline constexpr int kConsumerWarps = 16, kLines = 16 * kConsumerWarps;
inline constexpr int kMostStages = 8;

/// A thread's run: the adjacent elements that it has of a line. They take 32 bytes, except in GGUF.
/// A slice has the four runs of a quad.
INSTRIDE_PORTABLE constexpr int run_of(quant::BlockShape block) {
  return block.bytes < block.elements ? 64 : block.bytes < 2 * block.elements ? 32 : 16;
}

inline quant::BlockShape block_of(const Gemm& gemm) {
  return gemm.b_quant ? quant::info_of(gemm.b_quant->problem.format).block
                      : quant::BlockShape{1, 2};
}

inline int slice_k_of(const Gemm& gemm) { return 4 * run_of(block_of(gemm)); }

INSTRIDE_PORTABLE constexpr int slice_bytes_of(quant::BlockShape block) {
  return 4 * run_of(block) / block.elements * block.bytes;
}

/// A box starts on 16 bytes, so it has room for a slice that starts inside those.
INSTRIDE_PORTABLE constexpr int gguf_pitch(quant::BlockShape block) {
  const int bytes = slice_bytes_of(block);
  return decode::odd_pitch(bytes + 16 - decode::alignment_of(bytes), 16);
}

/// How TMA lays a step of the weights out. K-major, a line is a row of the stage. N-major, each run
/// has boxes of its own, whose rows have `line_bits` of each of their lines.
struct Boxes {
  int line_bits = 0;  ///< 0 if K-major.
  int row_bytes = 128;
  int lines = 0;  ///< Of a box.

  static constexpr int kRunBytes = 32 * kLines;

  INSTRIDE_PORTABLE int run_rows() const { return 256 >> floor_log2(line_bits); }

  /// Of an N-major row. Runs lie two rows more than their size apart, so that the swizzle sends the
  /// threads of a quad to different banks.
  INSTRIDE_PORTABLE int offset(unsigned run, unsigned line, unsigned row) const {
    const unsigned own = line & (lines - 1);
    return run * (kRunBytes + max(2 * row_bytes, 128)) + 32 * (line - own) + row * row_bytes +
           own * line_bits / 8;
  }

  INSTRIDE_PORTABLE int swizzled(int offset) const {
    return row_bytes < 64 ? offset : offset ^ (offset >> 3 & (row_bytes - 16));
  }

  /// The first of a consumer's two lines, and how far on the other is. `quad` counts the block's.
  INSTRIDE_PORTABLE int first_line(unsigned quad) const {
    const unsigned warp = quad / 8, own = quad % 8;
    if (line_bits == 4) return warp / 2 * 32 + own / 2 * 8 + warp % 2 * 4 + own % 2;
    return 16 * warp + (line_step() == 1 ? 2 * own : own);
  }

  /// Where a consumer starts to read a stage that is not in GGUF. It is swizzled, but for words of
  /// eight elements, whose rows a thread reads one by one.
  INSTRIDE_PORTABLE int reader_offset(unsigned thread) const {
    if (line_bits == 0) return swizzled(first_line(thread / 4) * 128 + 32 * (thread % 4));
    if (line_bits == 32) return offset(thread % 4, first_line(thread / 4), 0);
    // For ldmatrix: each matrix has two rows of each run.
    const unsigned lane = thread % 32, first = line_bits == 4 ? thread / 64 * 32 : thread / 32 * 16;
    return swizzled(offset(lane % 8 / 2, first, lane / 8 * 2 + lane % 2));
  }

  INSTRIDE_PORTABLE int line_step() const {
    return line_bits == 4 ? 2 : line_bits == 8 || line_bits == 32 ? 1 : 8;
  }
};

/// Of one block: a flag for each warp, and its accumulators.
inline constexpr int kFlagBytes = 8 * kConsumerWarps;
INSTRIDE_PORTABLE constexpr int partial_bytes(int rows) { return kFlagBytes + 4 * rows * kLines; }

/// Some steps of one tile.
struct Segment {
  int tile = -1;  ///< None if negative.
  Range steps;
  /// The block with a tile's last step writes it. This many blocks just before have its others.
  int partners = 0;
};

/// What it costs the blocks to share tiles. Times count steps.
struct Sharing {
  Divisor steps, blocks;
  /// The block that ends a tile reads each partner's accumulators alone. Below this length of a
  /// share, that takes longer than the share does.
  Divisor least_steps;
  /// Of passing accumulators on at the end, as blocks must that have less than a tile.
  int late_cost;

  static Sharing of(int steps, int blocks, int rows) {
    constexpr int kRowsInAStep = 48, kLatency = 3;
    const int least = max(static_cast<int>(std::sqrt(1.0 * steps * rows / kRowsInAStep)), 1);
    return {Divisor(steps), Divisor(blocks), Divisor(least), kLatency + rows / 16};
  }

  /// Against whole tiles.
  INSTRIDE_PORTABLE int saved_steps(int tiles) const {
    const int last = tiles - blocks.divide(tiles) * blocks.value();
    if (last == 0) return 0;
    const int share = blocks.divide(last * steps.value() + blocks.value() - 1);
    return steps.value() - (last < tiles ? share + 1 : max(share, least_steps.value()) + late_cost);
  }
};

/// Stream-K. Blocks take whole tiles in turn, until fewer than two are left for each. The steps of
/// those are laid end to end, and each block takes an equal share of them, if that pays.
class Shares {
 public:
  INSTRIDE_PORTABLE Shares(int tiles, const Sharing& sharing, int block)
      : steps_(sharing.steps),
        block_(block),
        blocks_(sharing.blocks.value()),
        next_whole_(block),
        first_shared_(tiles) {
    if (sharing.saved_steps(tiles) <= 0) return;
    first_shared_ = max(sharing.blocks.divide(tiles) - 1, 0) * blocks_;
    const int shared = (tiles - first_shared_) * steps_.value();
    const int sharers = clamp(sharing.least_steps.divide(shared), 1, blocks_);
    least_ = quotient(shared, sharers);
    longer_ = shared - least_ * sharers;
    if (block < sharers) own_ = {begin_of(block), begin_of(block + 1)};
  }

  /// A share is taken from its end. So a block passes accumulators on before it waits for any.
  INSTRIDE_PORTABLE Segment next() {
    if (next_whole_ < first_shared_) {
      next_whole_ += blocks_;
      return {next_whole_ - blocks_, {0, steps_.value()}};
    }
    if (own_.size() == 0) return {};
    const int tile = steps_.divide(own_.end - 1), origin = tile * steps_.value();
    Segment segment{first_shared_ + tile, {max(own_.begin - origin, 0), own_.end - origin}};
    own_.end = origin + segment.steps.begin;
    if (segment.steps.end == steps_.value() && segment.steps.begin > 0) {
      const int in_longer = longer_ * (least_ + 1);
      const bool early = origin < in_longer;
      segment.partners =
          block_ - quotient(origin - (early ? 0 : longer_), least_ + (early ? 1 : 0));
    }
    return segment;
  }

 private:
  static INSTRIDE_PORTABLE int quotient(unsigned a, unsigned b) { return static_cast<int>(a / b); }
  INSTRIDE_PORTABLE int begin_of(int block) const { return block * least_ + min(block, longer_); }

  Divisor steps_;
  int block_, blocks_, next_whole_, first_shared_;
  int least_ = 0, longer_ = 0;
  Range own_;
};

}  // namespace instride::gemm::stream_k
