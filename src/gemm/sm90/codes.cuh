// How Hopper's kernels bring a quantised factor's codes and scales into shared memory.
//
// A slab is one step of 64 lines, as the codes lie in global memory. Stored along the depth, it has
// a row for each line. Stored across, it has rows of 64 bytes, one from each line. Rows of 128 or
// 64 bytes are swizzled. GGUF's rows are not, and are an odd number of chunks apart instead.
#pragma once

#include <numeric>

#include "device/chunk.cuh"
#include "device/copy.cuh"
#include "gemm/sm90/feed.cuh"

namespace instride::gemm::sm90 {

inline constexpr int kSlabLines = 64;

INSTRIDE_PORTABLE constexpr int step_bytes_of(Format format) {
  const quant::Blocks blocks = quant::blocks_of(format);
  return greater(kScaledStepDepth / blocks.elements, 1) * blocks.bytes;
}

/// A slab's bytes for each line. A box starts on a chunk, so GGUF's may start early.
constexpr int pitch_of(Format format) {
  const int bytes = step_bytes_of(format);
  return quant::is_gguf(format) ? (ceil_div(bytes + 16 - std::gcd(bytes, 16), 16) | 1) * 16 : bytes;
}

/// The scales of one step for 128 lines: a word for each line, or two in nvfp4.
struct alignas(16) StepScales {
  std::uint32_t words[2][kBlockColumns];

  /// Of the step's run of 16 elements with that number.
  template <class Codec>
  INSTRIDE_DEVICE typename Codec::Scale at(unsigned line, unsigned run) const {
    const unsigned block = run * 16 / quant::blocks_of(Codec::kFormat).elements;
    constexpr unsigned kInWord = 4 / sizeof(typename Codec::Scale);
    return reinterpret_cast<const typename Codec::Scale*>(
        &words[block / kInWord][line])[block % kInWord];
  }
};

struct QuantizedSide {
  quant::Problem codes;
  int step_bytes = 0, slab_bytes = 0;
  bool word_scales = false;  ///< Each word of `StepScales` is an aligned word of global memory.
};

struct ScaledParams {
  CUtensorMap a, b;  ///< Unset for an a that is gathered, and with no depth.
  Work work;
  QuantizedSide a_side, b_side;  ///< The first is unset for a 16-bit a.
};

/// With groups down the depth a box is 32 rows, and the outer axis is the box's first row. A group's
/// last box then starts at a negative row, so that it loads zeros instead of the next group.
inline constexpr int kGroupedBoxRows = 32;

inline Status set_side(QuantizedSide& side, CUtensorMap& map, const Codes& codes,
                       const Operand& operand, const Schedule& schedule) {
  const quant::Problem& p = side.codes = codes.problem;
  side.step_bytes = step_bytes_of(p.format);
  side.slab_bytes = kSlabLines * pitch_of(p.format);
  const bool in_words =
      p.packed || (!p.grouped && p.scales.along == 1 && (p.scales.line | p.scales.stack) % 4 == 0);
  side.word_scales = p.format == Format::fp8_block ||
                     (in_words && reinterpret_cast<std::uintptr_t>(p.scales.data) % 4 == 0);
  if (schedule.depth == 0) return {};

  const std::int64_t bytes = p.padded ? (p.length / quant::kTile + p.groups.count) *
                                            std::int64_t{quant::kTile}
                                      : quant::line_bytes(p.format, p.length);
  const MapAxis stack{greater(schedule.groups, 1), p.data.stack, 1}, none{1, 0, 1};
  if (!operand.depth_outer) {
    return make_tensor_map(map, p.data.data, {bytes, 1, pitch_of(p.format)},
                           {{{p.lines, p.data.line, kSlabLines}, stack, none}}, true);
  }
  const MapAxis rows = p.grouped ? MapAxis{kGroupedBoxRows, p.data.along, kGroupedBoxRows}
                                 : MapAxis{bytes, p.data.along, side.step_bytes};
  return make_tensor_map(map, p.data.data, {p.lines, 1, kSlabLines},
                         {{rows, p.grouped ? MapAxis{bytes, p.data.along, 1} : stack, none}}, true);
}

/// A tile's steps, counted from the start of its group or of the depth. Unlike 16-bit steps they are
/// flush with that start, as the blocks are. With no depth there are none.
INSTRIDE_DEVICE Range steps_of(const Schedule& schedule, const Tile& tile) {
  const int first = greater(tile.first_depth, 0) >> floor_log2(schedule.step_depth);
  return {first, first + (tile.first_depth == -schedule.step_depth ? 0 : tile.steps)};
}

/// Of the factor's stack, or of its groups. a has no stack.
INSTRIDE_DEVICE int stretch_index(const Schedule& schedule, const Tile& tile, bool is_b) {
  return schedule.split == Split::depth || (is_b && schedule.split == Split::rows) ? tile.group : 0;
}

/// Serves one tile, from a whole warp.
class CodeLoader {
 public:
  INSTRIDE_DEVICE CodeLoader(const ScaledParams& params, const Tile& tile, bool is_b)
      : side_(is_b ? params.b_side : params.a_side),
        map_(is_b ? params.b : params.a),
        across_((is_b ? params.work.b : params.work.a).depth_outer),
        index_(stretch_index(params.work.schedule, tile, is_b)),
        stretch_(side_.codes.stretch(index_)) {}

  /// From one thread.
  template <bool ToPair>
  INSTRIDE_DEVICE void load_slab(std::uint32_t target, int line, int step, Barrier& full) const {
    const int byte = step * side_.step_bytes;
    const bool grouped = side_.codes.grouped;
    if (!across_) {
      const int3 at{line, grouped ? 0 : index_, 0};
      load_box<ToPair>(target, map_, (stretch_.first + byte) & -16, at, full);
    } else if (!grouped) {
      load_box<ToPair>(target, map_, line, {byte, index_, 0}, full);
    } else {
#pragma unroll 1
      for (int row = 0; row < kScaledStepDepth; row += kGroupedBoxRows) {
        const int missing = clamped(byte + row + kGroupedBoxRows - stretch_.length, 0, kGroupedBoxRows);
        load_box<ToPair>(target + row * kSlabLines, map_, line,
                         {-missing, stretch_.first + byte + row, 0}, full);
      }
    }
  }

  /// For two slabs, of which `lines` gives the first lines. Slot `place(i)` of `words` gets those of
  /// line i of the two, or zeros for what does not exist. Every lane then arrives at `full`.
  template <class Place>
  INSTRIDE_DEVICE void load_scales(std::uint32_t* words, int2 lines, int step, Barrier& full,
                                   Place place) const {
    const quant::Problem& p = side_.codes;
    const bool floats = p.format == Format::fp8_block;
    const int blocks = p.blocks_in(stretch_.length), count = p.format == Format::nvfp4 ? 2 : 1;
#pragma unroll 1
    for (int word = 0; word < count; ++word, words += kBlockColumns) {
      const int block = floats ? step : 4 * (step * count + word);
      const int present = floats ? 4 : clamped(blocks - block, 0, 4);
      // Only the offsets say how many packed scales the groups need, and the host never sees them.
      const auto each_line = [&](auto use) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = unhoisted(lane_index()) + 32 * i;
          const int line = (i < 2 ? lines.x : lines.y - kSlabLines) + own;
          const std::int64_t index = stretch_.scales.index(p.squares ? line / 128 : line, block);
          const bool exists = line < p.lines && !(p.packed && index + present > p.scale_count);
          use(words[place(own)], static_cast<const std::uint8_t*>(p.scales.data) + (floats ? 4 * index : index),
              exists ? present : 0, i);
        }
      };
      if (side_.word_scales) {
        each_line([](std::uint32_t& slot, const std::uint8_t* source, int bytes, int /*i*/) {
          copy_word_async(&slot, source, bytes);
        });
        continue;
      }
      const std::int64_t stride = p.packed ? 1 : p.scales.along;
      std::uint32_t got[4][4];
      each_line([&](std::uint32_t& /*slot*/, const std::uint8_t* source, int bytes, int i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) got[i][j] = j < bytes ? source[j * stride] : 0;
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[place(lane_index() + 32 * i)] =
            got[i][0] | got[i][1] << 8 | got[i][2] << 16 | got[i][3] << 24;
      }
    }
    side_.word_scales ? full.arrive_after_copies() : full.arrive();
  }

  INSTRIDE_DEVICE const quant::Stretch& stretch() const { return stretch_; }

 private:
  const QuantizedSide& side_;
  const CUtensorMap& map_;
  const bool across_;
  const int index_;
  const quant::Stretch stretch_;
};

/// A whole warp: asks L2 for what the epilogue of a tile will read.
INSTRIDE_DEVICE void prefetch_for_epilogue(const Finish& finish, const Tile& tile) {
  const Glu& glu = finish.glu;
  if (finish.kind != Epilogue::glu_backward) return;
  const int column = own_block(tile) * kBlockColumns + lane_index() % 2 * 64;
  const bool up = lane_index() / 2 % 2 != 0;
  if (column < glu.width && (glu.gated || !up)) {
    const int own = glu.gate_column(column) + (up ? greater(glu.run.value(), 64) : 0);
#pragma unroll 1
    for (int row = lane_index() / 4; row < tile.rows; row += 8) {
      prefetch_to_l2(finish.c.at<std::uint16_t>(0, tile.first_row + row, lesser(own, finish.c.columns - 1)));
    }
  }
  __syncwarp();
}

/// A whole warp. For each step it loads the block's two slabs of b to `slabs(cursor)`, and their
/// scales to `scales(cursor)`. It also sets the pace at which tiles are claimed.
template <int Stages, class Slabs, class Scales, class Place>
INSTRIDE_DEVICE void load_b_codes(const ScaledParams& params, TileFeed& tiles, Ring<Stages>& ring,
                                  int stages, Slabs slabs, Scales scales, Place place) {
  constexpr int kClaimSteps = TileFeed::kClaimSteps / 2;
  const Work& work = params.work;
  const int slab_bytes = params.b_side.slab_bytes;
  Cursor<TileFeed::kSlots> tile_cursor;
  Cursor<Stages> cursor;
  for (Tile tile; (tile = tiles.warp_take(tile_cursor)).rows != 0;) {
    const Range steps = steps_of(work.schedule, tile);
    if (steps.size() < kClaimSteps) tiles.warp_ask_for_next();
    const CodeLoader loader(params, tile, true);
    const int2 lines{work.finish.b_column(own_block(tile), 0),
                     work.finish.b_column(own_block(tile), 1)};
    for (int step = steps.begin; step < steps.end; ++step, cursor.advance_within(stages)) {
      if (steps.end - step == kClaimSteps) tiles.warp_ask_for_next();
      Barrier& full = ring.acquire(cursor);
      __syncwarp();
      if (elect_one()) {
        full.arrive_expecting(2 * slab_bytes);
        loader.load_slab<false>(slabs(cursor), lines.x, step, full);
        loader.load_slab<false>(slabs(cursor) + slab_bytes, lines.y, step, full);
      }
      __syncwarp();
      if (!quant::is_gguf(params.b_side.codes.format)) {
        loader.load_scales(scales(cursor), lines, step, full, place);
      }
      if (step + 1 == steps.end) prefetch_for_epilogue(work.finish, tile);
    }
  }
  wait_for_copies();
}

/// From one thread: arrives at `full`, and loads this block's half of a's slabs, for both blocks.
INSTRIDE_DEVICE void load_a_slabs(const ScaledParams& params, const CodeLoader& loader,
                                  const Tile& tile, int step, std::uint32_t target, Barrier& full) {
  const int slabs = ceil_div(tile.rows, kSlabLines), slab_bytes = params.a_side.slab_bytes;
  full.arrive_expecting(slabs * slab_bytes);
#pragma unroll 1
  for (int slab = rank_in_pair(); slab < slabs; slab += 2) {
    loader.load_slab<true>(target + slab * slab_bytes, tile.first_row + slab * kSlabLines, step,
                           full);
  }
}

}  // namespace instride::gemm::sm90
