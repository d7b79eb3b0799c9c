// A call as the engines see it: lines that are blocked along their length, cut into tiles.
#pragma once

#include <climits>

#include "quant/formats/list.hpp"
#include "quant/offsets.hpp"
#include "quant/scales.hpp"

namespace instride::quant {

/// A tile has this many lines of this many elements. It holds whole blocks, but for GGUF's, and
/// whole tiles of packed scales.
inline constexpr int kTile = 128;

/// Enough tiles for a line whose groups each start a new one.
INSTRIDE_PORTABLE constexpr std::int64_t tiles_for_groups(std::int64_t length,
                                                          std::int64_t groups) {
  return length / kTile + groups;
}

/// A stack of lines. Strides count elements.
struct Lines {
  void* data = nullptr;
  std::int64_t stack = 0, line = 0, along = 0;

  INSTRIDE_PORTABLE std::int64_t index(int matrix, int which, int position) const {
    return matrix * stack + which * line + position * along;
  }
};

/// One for the tensor, for each matrix, or for each half of a matrix's lines.
struct TensorScale {
  float* data = nullptr;
  std::int64_t stack = 0, half = 0;  ///< Strides.
  int second_half = INT_MAX;         ///< Its first line.
  bool multiplies = false;

  INSTRIDE_PORTABLE bool has_halves() const { return second_half != INT_MAX; }

  INSTRIDE_PORTABLE float at(int matrix, int line) const {
    return data[matrix * stack + (line < second_half ? 0 : half)];
  }

  /// `value`, if there is none.
  INSTRIDE_PORTABLE float applied_to(float value, int matrix, int line) const {
    if (data == nullptr) return value;
    return multiplies ? value * at(matrix, line) : value / at(matrix, line);
  }
};

/// Where a group ends, counted along a line in three units.
struct GroupEnd {
  static constexpr int kBlock = 32;  ///< The other size that a block with groups has is a tile's.

  int elements = 0, blocks = 0, tiles = 0;
  bool faulty = false;
};

/// As offsets.hpp defines them.
struct Groups {
  Integers offsets;
  int count = 0;
  /// In the workspace, or null without offsets. What follows the last group is one more.
  GroupEnd* ends = nullptr;
};

/// The part of the lines in which blocks follow one another: a matrix of a stack, or a group.
struct Segment {
  int first = 0;  ///< Of a line's positions in the data.
  int length = 0;
  ScaleMatrix scales;
  int matrix = 0;
  int origin = 0;  ///< Of a line's positions in the values.
};

struct Tile {
  Segment segment;
  Range lines, positions;  ///< Positions count from the segment's start.
  /// From either of these on the values count as 0, and are not read.
  int zero_line = 0, zero_position = 0;
  /// The scales that quantising this tile writes, padding included.
  int scale_lines = 0, scale_blocks = 0;
  int nan_line = INT_MAX;  ///< From this one on they count as NaN instead: the rest is faulty.
};

struct Problem {
  Format format = {};
  DType dtype = DType::float32;  ///< Of `values`.
  bool squares = false, packed = false, grouped = false;
  /// With groups: in the data each starts on a multiple of `kTile`, and zeros fill its last tile.
  /// Nothing is written for what follows the last group.
  bool padded = false;
  /// Without `grouped`: `groups` divide the lines. Those past the last group count as 0.
  bool lines_in_groups = false;
  /// If not null, index i of the axis that the groups divide is index `sources[i]` of `values`.
  const int* sources = nullptr;
  /// Whether `values` are closer together along a line than across lines. Tiles and threads
  /// follow the closer way.
  bool lengthwise = true;
  int lines = 0, length = 0;
  Lines values, data;
  Lines scales;                        ///< When packed, a compact vector.
  int scale_lines = 0;                 ///< With groups, the scales are this many lines
  std::int64_t scale_count = 0;        ///< of this many. When packed, one line.
  DType scale_dtype = DType::float32;  ///< Of scales that are floats. uint8 is E8M0.
  TensorScale tensor_scale;
  Lines zeros;                 ///< In the int4 formats, where a line counts eight. It may be null.
  int zero_offset = 0;         ///< What a zero point is more than the stored one.
  Divisor blocks_in_scale{1};  ///< More than 1 in the int4 formats alone.
  Groups groups;
  Divisor block;  ///< Elements in a block.
  int tiles = 0;  ///< With groups, an upper bound.
  Divisor tiles_along, tiles_across;

  /// A number from `tiles` up, or past those that the groups need, gives an empty tile.
  INSTRIDE_PORTABLE Tile tile(int number) const {
    if (number >= tiles) return {};
    const Divisor inner = lengthwise ? tiles_along : tiles_across;
    const Divisor outer = lengthwise ? tiles_across : tiles_along;
    const int strip = inner.divide(number), matrix = outer.divide(strip);
    const int i = number - strip * inner.value(), o = strip - matrix * outer.value();
    const int along = lengthwise ? i : o, first_line = (lengthwise ? o : i) * kTile;

    const int index = grouped ? group_of(along) : matrix;
    const bool is_rest = grouped && index >= groups.count;
    if (is_rest && (padded || index > groups.count)) return {};
    const int first = (along - (grouped ? end_before(index).tiles : 0)) * kTile;

    Tile tile{segment(index), {first_line, min(first_line + kTile, lines)}, {}};
    const int end = min(first + kTile, tile.segment.length);
    tile.positions = {first, padded ? first + kTile : end};
    tile.zero_line = tile.lines.end;
    if (lines_in_groups || is_rest) {
      const GroupEnd last = end_before(groups.count);
      if (lines_in_groups) tile.zero_line = min(tile.zero_line, last.elements);
      if (last.faulty) tile.nan_line = is_rest ? 0 : last.elements;
    }
    tile.zero_position = is_rest ? first : end;
    tile.scale_lines = packed ? kPackedLines : squares ? 1 : tile.lines.size();
    tile.scale_blocks = scale_blocks_of(tile.zero_position - first);
    return tile;
  }

  /// Whether this is a copy by rows of the values that `columns` copies by columns.
  bool crosses(const Problem& columns) const {
    return lines_in_groups && columns.grouped && !squares && format == columns.format &&
           lines == columns.length && length == columns.lines && sources == columns.sources &&
           values.data == columns.values.data && values.line == columns.values.along &&
           values.along == columns.values.line;
  }

  /// The same values as a tile of the problem that this one `crosses`. Such tiles leave out the
  /// lines that only pad packed scales.
  INSTRIDE_PORTABLE Tile crossing(const Tile& other) const {
    const Segment& group = other.segment;
    const Range own{group.origin + other.positions.begin,
                    group.origin + min(other.positions.end, group.length)};
    return {segment(0),
            own,
            other.lines,
            group.origin + other.zero_position,
            other.lines.end,
            own.size(),
            scale_blocks_of(other.lines.size()),
            other.nan_line};
  }

  /// `index` is a group if `grouped`, and otherwise a matrix.
  INSTRIDE_PORTABLE Segment segment(int index) const {
    const GroupEnd before = grouped ? end_before(index) : GroupEnd{};
    const int matrix = grouped ? 0 : index;
    const int size = (grouped ? groups.ends[index].elements : length) - before.elements;
    Segment own{padded ? before.tiles * kTile : before.elements, size, {}, matrix, before.elements};
    if (packed) {
      // Groups have blocks of 32, so that a tile has one tile of scales.
      const std::int64_t earlier = std::int64_t{before.tiles} * tiles_across.value() * kPackedBytes;
      own.scales = ScaleMatrix::packed_at(matrix * scales.stack + earlier, blocks_in(size));
    } else {
      const int blocks = block.value() == kTile ? before.tiles : before.blocks;
      own.scales = {false, scales.index(matrix, 0, blocks), scales.line, scales.along};
    }
    return own;
  }

  /// Whether a group's scales pass the end of the buffer, which makes its values NaN. Only the
  /// offsets say how many packed scales the groups need, and the host never sees them.
  INSTRIDE_PORTABLE bool lacks_scales(const Segment& in) const {
    return grouped && packed && in.length > 0 &&
           in.scales.first + tiles_across.value() * in.scales.line_stride > scale_count;
  }

  /// Whether that could be so under any offsets.
  bool may_lack_scales() const {
    const std::int64_t most = tiles_for_groups(length, groups.count) * tiles_across.value();
    return grouped && packed && most * kPackedBytes > scale_count;
  }

  /// For an int4 format: whether each line is a run of words, and each run starts on 16 bytes.
  bool has_words_along() const {
    return !info_of(format).packs_lines && data.along == (length > 8 ? 1 : 0) &&
           (data.line | data.stack) % 4 == 0;
  }

  /// Whether a kernel must convert its scales, and cannot copy them as they are.
  INSTRIDE_PORTABLE bool converts_scales() const {
    return is_int4(format) || (has_float_scales(format) && scale_dtype != DType::float32);
  }

  /// Of a line's data.
  std::int64_t line_bytes() const {
    return padded ? tiles_for_groups(length, groups.count) * kTile
                  : quant::line_bytes(format, length);
  }

  INSTRIDE_PORTABLE int blocks_in(int elements) const {
    return block.divide(elements + block.value() - 1);
  }

  // In these two, positions and blocks count from the segment's start.
  INSTRIDE_PORTABLE std::int64_t value_index(const Segment& in, int line, int position) const {
    position += in.origin;
    if (sources == nullptr) return values.index(in.matrix, line, position);
    return grouped ? values.index(0, line, sources[position])
                   : values.index(in.matrix, sources[line], position);
  }

  INSTRIDE_PORTABLE std::int64_t scale_index(const Segment& in, int line, int which) const {
    return in.scales.index(squares ? static_cast<unsigned>(line) / kTile : line, which);
  }

  /// With groups, the tiles leave some scales unwritten, so all of them are cleared first.
  INSTRIDE_PORTABLE void clear_scale(int line, std::int64_t position) const {
    const std::int64_t index = line * scales.line + position * scales.along;
    if (has_float_scales(format)) {
      static_cast<float*>(scales.data)[index] = 0;
    } else {
      static_cast<std::uint8_t*>(scales.data)[index] = 0;
    }
  }

 private:
  INSTRIDE_PORTABLE GroupEnd end_before(int group) const {
    return group > 0 ? groups.ends[group - 1] : GroupEnd{};
  }

  INSTRIDE_PORTABLE int scale_blocks_of(int elements) const {
    const int blocks = blocks_in(elements);
    return packed ? ceil_div(blocks, kPackedBlocks) * kPackedBlocks : blocks;
  }

  /// The first group that ends after tile `along` of a line.
  INSTRIDE_PORTABLE int group_of(int along) const {
    int low = 0, high = groups.count + 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (groups.ends[middle].tiles > along) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

}  // namespace instride::quant
