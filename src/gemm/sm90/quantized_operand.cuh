// How Hopper's kernels bring a quantised operand's data and scales into shared memory.
//
// A slab is one step of 64 lines, as the data lie in global memory. K-major, it has a row for each
// line. MN-major, it has rows of 64 bytes, one from each line. Rows of 128 or 64 bytes are
// swizzled. GGUF's rows are not, and are an odd number of chunks apart instead. MN-major, an int4
// format has rows of its own words.
#pragma once

#include <numeric>

#include "device/chunk.cuh"
#include "device/copy.cuh"
#include "gemm/sm90/tile_scheduler.cuh"
#include "quant/dequantize.hpp"

namespace instride::gemm::sm90 {

inline constexpr int kSlabLines = 64;

constexpr int step_bytes_of(Format format) {
  const quant::BlockShape block = quant::info_of(format).block;
  return max(kQuantizedStepK / block.elements, 1) * block.bytes;
}

/// A slab's bytes for each line. A box starts on a chunk, so GGUF's may start early.
constexpr int pitch_of(Format format) {
  const int bytes = step_bytes_of(format);
  return quant::is_gguf(format) ? (ceil_div(bytes + 16 - std::gcd(bytes, 16), 16) | 1) * 16 : bytes;
}

/// The scales of one step for 128 lines: a word for each line, or two with blocks of 16.
struct alignas(16) StepScales {
  std::uint32_t words[2][kBlockColumns];

  /// Of one `half` of the step's 32 elements with the number `index`.
  template <class Traits>
  INSTRIDE_DEVICE typename Traits::Scale at(unsigned line, unsigned index, unsigned half) const {
    constexpr int kBlock = Traits::kBlockElements;
    static_assert(Traits::kScaleBytes == 4 ? kBlock == kQuantizedStepK
                                           : kBlock == 16 || kBlock == 32);
    const unsigned word = kBlock == 16 ? index / 2 : 0;
    return reinterpret_cast<const typename Traits::Scale*>(
        &words[word][line])[kBlock == 16   ? index % 2 * 2 + half
                            : kBlock == 32 ? index
                                           : 0];
  }
};

struct QuantizedSource {
  quant::Problem problem;
  int step_bytes = 0, slab_bytes = 0;  ///< MN-major, the first counts rows.
  int two_lines_bytes = 2;             ///< MN-major: what two lines take of a row.
  int scale_words = 0;                 ///< Of a line's `StepScales`. GGUF has none.
  bool word_scales = false;            ///< Each is an aligned word of global memory.
  bool by_group = false;               ///< A tile's group picks the segment.
  bool may_lack_scales = false;
  std::int64_t word_stride = 0, byte_stride = 0;  ///< Of the scales in global memory, in bytes.

  INSTRIDE_DEVICE quant::Segment segment_of(const Tile& tile) const {
    return problem.segment(by_group ? tile.group : 0);
  }
};

struct QuantizedParams {
  CUtensorMap a, b;  ///< Unset for an a that is gathered, and for data with K = 0.
  CUtensorMap out;   ///< Set if `stores_boxes`.
  Work work;
  bool stores_boxes;                 ///< The epilogue only copies, and TMA can address `out`.
  QuantizedSource a_quant, b_quant;  ///< The first is unset for a 16-bit a.
};

/// With groups along K a box is 32 rows, and the outer axis is the box's first row. A group's last
/// box then starts at a negative row, so that it loads zeros instead of the next group.
inline constexpr int kGroupedBoxRows = 32;

inline Status set_source(QuantizedSource& side, CUtensorMap& map, const QuantizedOperand& quantized,
                         const Operand& operand, const Schedule& schedule) {
  const quant::Problem& p = side.problem = quantized.problem;
  side.may_lack_scales = p.may_lack_scales();
  side.step_bytes = step_bytes_of(p.format);
  side.slab_bytes = kSlabLines * pitch_of(p.format);
  side.scale_words = kQuantizedStepK / p.block.value() * quant::info_of(p.format).scale_bytes / 4;
  side.byte_stride = p.packed ? 1 : p.scales.along;
  side.word_stride = p.packed ? quant::kPackedBytes : 4 * p.scales.along;
  const bool in_words =
      p.packed || (!p.grouped && p.scales.along == 1 && (p.scales.line | p.scales.stack) % 4 == 0);
  side.word_scales = quant::has_float_scales(p.format) ||
                     (in_words && reinterpret_cast<std::uintptr_t>(p.scales.data) % 4 == 0);
  if (schedule.k == 0) return {};

  const std::int64_t bytes = p.line_bytes();
  const quant::FormatInfo& format = quant::info_of(p.format);
  const int word = format.is_int4 ? 4 : 1;
  const MapAxis stack{max(schedule.groups, 1), word * p.data.stack, 1}, none{1, 0, 1};
  if (!operand.mn_major) {
    return make_tensor_map(map, p.data.data, {bytes, 1, pitch_of(p.format)},
                           {{{p.lines, word * p.data.line, kSlabLines}, stack, none}}, true);
  }
  if (format.is_int4) {
    const int in_word = format.packs_lines ? 1 : 8, two_lines = side.two_lines_bytes = in_word;
    side.step_bytes = kQuantizedStepK / in_word;
    const MapAxis rows{ceil_div(p.length, in_word), word * p.data.along, side.step_bytes};
    return make_tensor_map(map, p.data.data,
                           {std::int64_t{p.lines} * two_lines / 2, 1, kSlabLines * two_lines / 2},
                           {{rows, stack, none}}, true);
  }
  const MapAxis rows = p.grouped ? MapAxis{kGroupedBoxRows, p.data.along, kGroupedBoxRows}
                                 : MapAxis{bytes, p.data.along, side.step_bytes};
  return make_tensor_map(map, p.data.data, {p.lines, 1, kSlabLines},
                         {{rows, p.grouped ? MapAxis{bytes, p.data.along, 1} : stack, none}}, true);
}

/// Of the operands that are quantised, as b always is.
inline Status set_sources(QuantizedParams& params, const Gemm& gemm) {
  const Work& work = params.work;
  if (gemm.a_quant) {
    params.a_quant.by_group = gemm.has_a_by_group();
    INSTRIDE_TRY(set_source(params.a_quant, params.a, *gemm.a_quant, work.a, work.schedule));
  }
  params.b_quant.by_group = gemm.has_b_by_group();
  return set_source(params.b_quant, params.b, *gemm.b_quant, work.b, work.schedule);
}

/// A tile's steps, counted from the start of its group or of K. Unlike 16-bit steps they are flush
/// with that start, as the blocks are. With K = 0 there are none.
INSTRIDE_DEVICE Range steps_of(const Schedule& schedule, const Tile& tile) {
  const int first = max(tile.first_k, 0) >> floor_log2(schedule.step_k);
  return {first, first + (tile.first_k == -schedule.step_k ? 0 : tile.steps)};
}

/// Loads one tile's slabs. A lone warp is slow at arithmetic, so little is left for each step.
class SlabLoader {
 public:
  INSTRIDE_DEVICE SlabLoader(const QuantizedSource& side, const CUtensorMap& map,
                             const Operand& operand, const quant::Segment& segment)
      : map_(map),
        across_(operand.mn_major),
        in_boxes_(across_ && side.problem.grouped),
        step_bytes_(side.step_bytes),
        matrix_(segment.matrix),
        first_(segment.first),
        length_(segment.length) {}

  /// From one thread: the slabs from the first `count` of two lines.
  template <bool Multicast>
  INSTRIDE_DEVICE void load(std::uint32_t target, int apart, int2 lines, int count, int step,
                            Barrier& full) const {
    const auto load_both = [&](std::uint32_t first, int byte, int outer) {
      if (count == 0) return;
      load_box<Multicast>(first, map_, across_ ? lines.x : byte,
                          {across_ ? byte : lines.x, outer, 0}, full);
      if (count == 1) return;
      load_box<Multicast>(first + apart, map_, across_ ? lines.y : byte,
                          {across_ ? byte : lines.y, outer, 0}, full);
    };
    const int byte = step * step_bytes_;
    if (!in_boxes_) return load_both(target, (first_ + byte) & -16, matrix_);
#pragma unroll 1
    for (int row = 0; row < kQuantizedStepK; row += kGroupedBoxRows) {
      load_both(target + row * kSlabLines, min(length_ - byte - row - kGroupedBoxRows, 0),
                first_ + byte + row);
    }
  }

 private:
  const CUtensorMap& map_;
  const bool across_, in_boxes_;
  const int step_bytes_, matrix_, first_, length_;
};

/// A whole warp. Loads the scales of two slabs for each of a tile's steps in turn, with zeros for
/// what does not exist. A lane takes every 32nd line.
class ScaleLoader {
 public:
  INSTRIDE_DEVICE ScaleLoader(const QuantizedSource& side, const quant::Segment& segment,
                              int2 lines, int line_end, int first_step)
      : side_(side) {
    if (side.scale_words == 0) return;
    const quant::Problem& p = side.problem;
    const bool floats = quant::has_float_scales(p.format);
    const int blocks = p.blocks_in(segment.length);
    const int first = first_step * (floats ? 1 : 4 * side.scale_words);
    bytes_left_ = p.lacks_scales(segment) ? 0 : (blocks - first) * (floats ? 4 : 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = (i < 2 ? lines.x : lines.y) + i % 2 * 32 + lane_index();
      limits_[i] = line < line_end ? 4 : 0;
      sources_[i] = static_cast<const std::uint8_t*>(p.scales.data) +
                    p.scale_index(segment, line, first) * (floats ? 4 : 1);
    }
  }

  /// `own` is the place of the lane's first word. Every lane then arrives at `full`.
  INSTRIDE_DEVICE void load(std::uint32_t* own, Barrier& full) {
#pragma unroll 1
    for (int left = side_.scale_words; left > 0; --left, own += kBlockColumns) {
      const int present = max(bytes_left_, 0);
      if (side_.word_scales) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          copy_word_async(own + 32 * i, sources_[i], min(present, limits_[i]));
      } else {
        std::uint32_t got[4][4];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int line = i % 4, byte = i / 4;
          got[line][byte] =
              byte < min(present, limits_[line]) ? sources_[line][byte * side_.byte_stride] : 0;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          own[32 * i] = got[i][0] + got[i][1] * 0x100 + got[i][2] * 0x10000 + got[i][3] * 0x1000000;
        }
      }
      bytes_left_ -= 4;
#pragma unroll
      for (const std::uint8_t*& source : sources_) source = unhoisted(source + side_.word_stride);
    }
    side_.word_scales ? full.arrive_after_copies() : full.arrive();
  }

 private:
  const QuantizedSource& side_;
  const std::uint8_t* sources_[4] = {};
  int limits_[4] = {};
  int bytes_left_ = 0;
};

/// The low bits of an int4 format's word in `StepScales` have the zero point, and the others the
/// scale. A 16-bit scale loses nothing by that.
inline constexpr std::uint32_t kZeroBits = 0x1f;

/// A `ScaleLoader` for a problem that `converts_scales`. They pass through registers.
class ConvertingScaleLoader {
 public:
  INSTRIDE_DEVICE ConvertingScaleLoader(const QuantizedSource& side, const quant::Segment& segment,
                                        int2 lines, int /*line_end*/, int first_step)
      : side_(side),
        first_(segment.scales.first),
        matrix_(segment.matrix),
        lines_(lines),
        last_block_(side.problem.blocks_in(segment.length) - 1),
        block_(first_step * side.scale_words) {}

  INSTRIDE_DEVICE void load(std::uint32_t* own, Barrier& full) {
#pragma unroll 1
    for (int left = side_.scale_words; left > 0; --left, own += kBlockColumns) {
      const int which = side_.problem.blocks_in_scale.divide(min(block_++, last_block_));
      if (std::exchange(which_, which) != which) read();
#pragma unroll
      for (int i = 0; i < 4; ++i) own[32 * i] = words_[i];
    }
    full.arrive();
  }

 private:
  INSTRIDE_DEVICE void read() {
    const quant::Problem& p = side_.problem;
    const auto line = [&](int i) -> unsigned {
      return min(unhoisted(i < 2 ? lines_.x : lines_.y) + i % 2 * 32 + lane_index(), p.lines - 1);
    };
    const auto index = [&](int i) {
      return first_ + p.scales.index(0, p.squares ? line(i) / quant::kTile : line(i), which_);
    };
    quant::load_scale_bits(p.scales.data, p.scale_dtype, index, words_);
    std::uint32_t zeros[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) zeros[i] = quant::load_zeros(p.zeros, matrix_, line(i), which_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words_[i] = __float_as_uint(quant::scale_from_bits(p.scale_dtype, words_[i]));
      if (!quant::is_int4(p.format)) continue;
      const unsigned nibble = p.format == Format::int4_awq ? quant::Int4Awq::nibble_of(line(i))
                                                           : quant::Int4::nibble_of(line(i));
      words_[i] = (words_[i] & ~kZeroBits) + (zeros[i] >> 4 * nibble & 0xf) + p.zero_offset;
    }
  }

  const QuantizedSource& side_;
  const std::int64_t first_;
  const int matrix_;
  const int2 lines_;
  const int last_block_;
  int block_, which_ = -1;
  std::uint32_t words_[4] = {};
};

/// A whole warp: asks L2 for what the epilogue of a tile will read.
INSTRIDE_DEVICE void prefetch_for_epilogue(const EpilogueParams& epilogue, const Tile& tile) {
  const Glu& glu = epilogue.glu;
  if (!has<&EpilogueTraits::reads_c>(epilogue)) return;
  const int column = own_block(tile) * kBlockColumns + lane_index() % 2 * 64;
  const bool up = lane_index() / 2 % 2 != 0;
  if (column < glu.width && (glu.gated || !up)) {
    const int own = glu.gate_column(column) + (up ? max(glu.run.value(), 64) : 0);
#pragma unroll 1
    for (int row = lane_index() / 4; row < tile.rows; row += 8) {
      prefetch_to_l2(
          epilogue.c.at<std::uint16_t>(0, tile.first_row + row, min(own, epilogue.c.columns - 1)));
    }
  }
  __syncwarp();
}

/// A whole warp. For each step it loads the block's two slabs of b to `slabs(state)`, and their
/// scales to `scales(state)`, which is the lane's first. It also sets the pace at which tiles are
/// handed out.
template <class ScalesLoader = ScaleLoader, int Stages, class Slabs, class Scales>
INSTRIDE_DEVICE void load_quantized_b(const QuantizedParams& params, TileScheduler& tiles,
                                      Pipeline<Stages>& pipeline, int stages, Slabs slabs,
                                      Scales scales) {
  const Work& work = params.work;
  const int slab_bytes = params.b_quant.slab_bytes;
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<Stages> state;
  for (Tile tile; (tile = tiles.warp_take(tile_state)).rows != 0;) {
    const Range steps = steps_of(work.schedule, tile);
    if (steps.size() < TileScheduler::kLookAheadSteps) tiles.warp_ask_for_next();
    const int2 lines{work.epilogue.b_column(own_block(tile), 0),
                     work.epilogue.b_column(own_block(tile), 1)};
    const quant::Segment segment = params.b_quant.segment_of(tile);
    const SlabLoader slab_loader(params.b_quant, params.b, work.b, segment);
    ScalesLoader scale_loader(params.b_quant, segment, lines, params.b_quant.problem.lines,
                              steps.begin);
    const int two_lines = params.b_quant.two_lines_bytes;
    const int2 starts{lines.x / 2 * two_lines, lines.y / 2 * two_lines};
    for (int step = steps.begin; step < steps.end; ++step, state.advance_within(stages)) {
      if (steps.end - step == TileScheduler::kLookAheadSteps) tiles.warp_ask_for_next();
      Barrier& full = pipeline.acquire(state);
      __syncwarp();
      if (elect_one()) {
        full.arrive_expecting(2 * slab_bytes);
        slab_loader.load<false>(slabs(state), slab_bytes, starts, 2, step, full);
      }
      __syncwarp();
      if (params.b_quant.scale_words > 0) scale_loader.load(scales(state), full);
    }
    if (steps.size() > 0) prefetch_for_epilogue(work.epilogue, tile);
  }
  wait_for_copies();
}

/// A block loads every other slab of a's. These are the first lines of its own.
INSTRIDE_DEVICE int2 own_lines_of_a(const Tile& tile) {
  const int line = tile.first_row + cluster_rank() * kSlabLines;
  return {line, line + 2 * kSlabLines};
}

INSTRIDE_DEVICE int own_slabs_of_a(const Tile& tile) {
  return (ceil_div(tile.rows, kSlabLines) + 1 - cluster_rank()) / 2;
}

}  // namespace instride::gemm::sm90
