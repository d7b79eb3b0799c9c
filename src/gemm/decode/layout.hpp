// How the decode GEMM shares a tile among its warps, and where a stage holds each operand.
#pragma once

#include "core/launch.hpp"
#include "gemm/decode/tiles.hpp"

namespace instride::gemm::decode {

/// A consumer warp's share of a step. Each thread has `kThreadK` of K in four of the columns.
inline constexpr int kWarpColumns = 32, kWarpK = 128, kThreadK = 32;
inline constexpr int kMostColumns = 128, kMostStages = 8;
inline constexpr int kProducerThreads = 64;
/// The barriers, the lines' addresses and what the epilogue reads, which come before the stages.
inline constexpr int kHeaderBytes = 4096;

/// What an SM has registers for, in one block or two. The least tile has a kernel of its own.
INSTRIDE_PORTABLE constexpr int most_consumer_warps(int rows) { return rows <= kFewRows ? 16 : 8; }

INSTRIDE_PORTABLE constexpr int most_threads(int rows) {
  return 2 * kProducerThreads + 32 * most_consumer_warps(rows);
}

struct TileShape {
  int rows = 0;  ///< The most that a tile has.
  int warps_n = 0, warps_k = 0;

  static TileShape of(const Tiling& tiling) {
    return {tiling.max_rows, tiling.columns / kWarpColumns, tiling.step_k / kWarpK};
  }

  INSTRIDE_PORTABLE int columns() const { return warps_n * kWarpColumns; }
  INSTRIDE_PORTABLE int step_k() const { return warps_k * kWarpK; }
  INSTRIDE_PORTABLE int consumer_threads() const { return 32 * warps_n * warps_k; }
  /// Of the accumulators in shared memory, in floats.
  INSTRIDE_PORTABLE int sums_pitch() const { return columns() + 4; }
};

/// How the producers copy a source. The stage is K-major for the first two. The last copies words.
enum class Path : std::uint8_t { k_major, bytewise, n_major, wordwise };

/// Where the consumers find the weights' scales.
enum class Scales : std::uint8_t { none, in_blocks, in_stage, in_global };

/// The activations, the weights' data or their scales. A line is a row of a or a column of b.
/// Everything counts bytes. In an N-major stage, what counts bytes along K counts rows.
struct Source {
  const std::uint8_t* data = nullptr;
  std::int64_t group_stride = 0, line_stride = 0, k_stride = 0;
  int line_bytes = 0, step_bytes = 0;
  int copied_bytes = 0;            ///< A step's, and room for a line that starts inside a copy.
  int offset = 0, pitch = 0;       ///< In a stage.
  std::uint8_t element_shift = 0;  ///< `k_stride` leads from 2^this bytes to the next.
  std::uint8_t skew_mask = 0;      ///< The bits of a line's address that shift it in the stage.
  std::uint8_t line_bits = 8;      ///< What a line takes of an N-major row.
  Path path = Path::bytewise;

  INSTRIDE_PORTABLE bool is_n_major() const { return path >= Path::n_major; }
};

/// An n_major stage of data has this gap after each thread's share of K, so that the threads of a
/// quad read different banks.
inline constexpr int kGapBytes = 32;

struct Layout {
  Source a, data, scales;
  Scales scales_place = Scales::none;
  bool packed = false;   ///< Of the scales.
  int thread_bytes = 0;  ///< Of data, for `kThreadK`.
  int stage_bytes = 0;
  int block_stride = 0;  ///< In a stage, from one of a column's scales to the next.

  /// Where a byte of a step of 16-bit elements lies in its line. The chunks that two quads load
  /// then meet no bank twice. cp.async is five times as slow if a chunk leaves its 128 bytes.
  static INSTRIDE_PORTABLE int swizzled(int line, int byte) {
    return byte ^ (line & 1) << 4 ^ (byte & 128) >> 2;
  }

  INSTRIDE_PORTABLE const std::uint8_t* data_line(int group, int column) const {
    return data.data + static_cast<unsigned>(group) * data.group_stride +
           static_cast<unsigned>(column) * data.line_stride;
  }

  INSTRIDE_PORTABLE const std::uint8_t* scales_line(int group, int column) const {
    const quant::ScaleMatrix matrix{packed, static_cast<unsigned>(group) * scales.group_stride,
                                    scales.line_stride, 0};
    return scales.data + matrix.index(column, 0);
  }
};

namespace detail {

inline bool is_aligned(const Source& s, int base, std::int64_t stride, int unit) {
  return reinterpret_cast<std::uintptr_t>(s.data) % base == 0 && s.group_stride >= 0 &&
         stride >= 0 && (s.group_stride | stride) % unit == 0;
}

/// Chooses the path of a source whose copies have `copy` bytes, and whose K-major lines the
/// consumers can read from any multiple of `start`.
inline void choose_path(Source& s, int copy, int start, bool may_be_n_major) {
  const int element = 1 << s.element_shift;
  if ((s.k_stride == element || element == copy) && s.k_stride % element == 0 &&
      is_aligned(s, copy, s.line_stride, start)) {
    s.path = Path::k_major;
    if (((s.group_stride | s.line_stride | s.step_bytes) & (copy - 1)) != 0) s.skew_mask = copy - 1;
  } else if (may_be_n_major && s.line_stride == 1 && is_aligned(s, copy, s.k_stride, copy)) {
    s.path = Path::n_major;
  }
  s.copied_bytes = s.step_bytes + (s.skew_mask != 0 ? copy - start : 0);
}

inline const std::uint8_t* bytes_of(const void* data) {
  return static_cast<const std::uint8_t*>(data);
}

/// `lines` is (rows, K) or (columns, K).
inline Source plain_source(const Matrix& lines, std::int64_t group_stride, int step_k) {
  Source s{bytes_of(lines.data),      2 * group_stride,  2 * lines.row_stride(),
           2 * lines.column_stride(), 2 * lines.columns, 2 * step_k};
  s.element_shift = 1;
  choose_path(s, 16, 16, false);
  s.pitch = s.step_bytes;
  return s;
}

/// Of the data of an int4 format.
inline Source word_source(const quant::Problem& b, std::int64_t grouped, int step_k) {
  Source s{bytes_of(b.data.data), 4 * grouped * b.data.stack, 4 * b.data.line, 4 * b.data.along};
  if (b.has_words_along() && is_aligned(s, 16, s.line_stride, 16)) {
    s.k_stride = 1;
    s.line_bytes = 4 * ceil_div(b.length, 8);
    s.step_bytes = s.copied_bytes = step_k / 2;
    s.path = Path::k_major;
    return s;
  }
  const int in_word = quant::info_of(b.format).packs_lines ? 1 : 8;
  s.line_bytes = ceil_div(b.length, in_word);
  s.step_bytes = step_k / in_word;
  s.line_bits = 4 * in_word;
  s.element_shift = 2;
  s.path = s.line_stride == 4 && is_aligned(s, 16, s.k_stride, 16) ? Path::n_major : Path::wordwise;
  return s;
}

/// Of scales of one byte.
inline Source scale_source(const quant::Problem& b, std::int64_t grouped, int step_k) {
  const int blocks = b.blocks_in(b.length);
  Source s{bytes_of(b.scales.data), grouped * b.scales.stack, b.scales.line, b.scales.along, blocks,
           b.blocks_in(step_k)};
  if (b.packed) {
    s.line_stride = quant::ScaleMatrix::packed_at(0, blocks).line_stride;
    s.k_stride = quant::kPackedBytes;
    s.element_shift = 2;
  }
  choose_path(s, 4, 1 << s.element_shift, !b.packed);
  return s;
}

}  // namespace detail

/// The size of a stage depends on no stride or address.
inline Layout layout_of(const Gemm& gemm, const TileShape& shape) {
  using namespace detail;
  const int step_k = shape.step_k(), columns = shape.columns();
  const std::int64_t grouped = gemm.grouping == Grouping::m ? 1 : 0;
  Layout layout{.a = plain_source(gemm.a, 0, step_k), .data = {}, .scales = {}};
  layout.a.line_bytes = 2 * gemm.k;
  Source& data = layout.data;
  const int data_offset = shape.rows * layout.a.pitch;
  if (!gemm.b_quant) {
    data = plain_source(gemm.b.transposed(), grouped * gemm.b.group_stride(), step_k);
    data.offset = data_offset;
    layout.stage_bytes = data_offset + columns * data.pitch;
    return layout;
  }

  const quant::Problem& b = gemm.b_quant->problem;
  const quant::FormatInfo& format = quant::info_of(b.format);
  const int step_bytes = step_k / format.block.elements * format.block.bytes;
  const int start = format.is_gguf ? alignment_of(format.block.bytes) : 16;
  if (format.is_int4) {
    data = word_source(b, grouped, step_k);
  } else {
    data = {bytes_of(b.data.data), grouped * b.data.stack,           b.data.line,
            b.data.along,          static_cast<int>(b.line_bytes()), step_bytes};
    choose_path(data, 16, start, !format.is_gguf);
  }
  const int pitch = odd_pitch(step_bytes + 16 - start, 16);
  data.offset = data_offset;
  data.pitch = data.is_n_major() ? columns * data.line_bits / 8 : pitch;
  layout.thread_bytes = data.step_bytes * kThreadK / step_k;
  layout.stage_bytes =
      data_offset + max(columns * pitch, columns * step_bytes + 4 * shape.warps_k * kGapBytes);
  layout.scales_place = format.is_gguf            ? Scales::in_blocks
                        : format.scale_bytes == 1 ? Scales::in_stage
                                                  : Scales::in_global;
  layout.stage_bytes = ceil_div(layout.stage_bytes, 128) * 128;
  if (layout.scales_place != Scales::in_stage) return layout;

  Source& scales = layout.scales = scale_source(b, grouped, step_k);
  const int scale_pitch = odd_pitch(scales.step_bytes + 3, 4);
  scales.offset = layout.stage_bytes;
  scales.pitch = scales.is_n_major() ? columns : scale_pitch;
  layout.packed = b.packed;
  layout.block_stride = scales.is_n_major() ? columns : 1;
  layout.stage_bytes += columns * scale_pitch;
  return layout;
}

/// How a block spends its share of an SM's shared memory.
struct Memory {
  int stages;  ///< 0 if the share is too small.
  int bytes;

  static int share(const DeviceFacts& device, int blocks_per_sm) {
    return device.shared_bytes / blocks_per_sm - 1024;
  }

  Memory(const TileShape& shape, int stage_bytes, int steps, int share) {
    // A GGUF block's last word is loaded with the word after it.
    constexpr int kSlack = 16;
    const int sums_bytes = shape.warps_k * shape.rows * shape.sums_pitch() * 4;
    const int room = share - kHeaderBytes - kSlack;
    stages = sums_bytes > room ? 0 : min(min(room / stage_bytes, kMostStages), steps);
    bytes = kHeaderBytes + kSlack + max(stages * stage_bytes, sums_bytes);
  }
};

}  // namespace instride::gemm::decode
