// From a GEMM to the parameters and the grid of `gemm_stream_k`.
#include "gemm/decode/sm90/stream_k/params.cuh"

#include "core/tensor.hpp"
#include "gemm/decode/stream_k.hpp"

namespace instride::gemm::stream_k {
namespace {

const std::uint8_t* bytes_of(const void* data) { return static_cast<const std::uint8_t*>(data); }

Status map_weights(const KernelCall& call, Params& p) {
  const auto& [work, gemm, config] = call;
  const quant::BlockShape block = block_of(gemm);
  quant::Lines data{gemm.b.data, gemm.b.group_stride(), gemm.b.column_stride(),
                    gemm.b.row_stride()};
  int unit = 2, line_bits = 16;
  if (gemm.b_quant) {
    const quant::FormatInfo& format = quant::info_of(gemm.b_quant->problem.format);
    data = gemm.b_quant->problem.data;
    unit = format.is_int4 ? 4 : 1;
    line_bits = format.packs_lines ? 4 : 8 * unit;
    if (format.is_gguf) p.boxes.row_bytes = gguf_pitch(block);
  }
  const auto line_bytes =
      ceil_div<std::int64_t>(std::int64_t{gemm.k} * block.bytes, block.elements);
  const MapAxis groups{gemm.grouping == Grouping::m ? max(gemm.groups, 1) : 1,
                       gemm.grouping == Grouping::m ? unit * data.stack : 0, 1};
  const decode::Columns& columns = p.epilogue.columns;
  const int adjacent = columns.spread ? columns.width / 2 : columns.width;
  if (!work.b.mn_major) {
    p.boxes.lines = adjacent;
    return make_tensor_map(p.weights, data.data,
                           {ceil_div<std::int64_t>(line_bytes, unit) * unit, 1, p.boxes.row_bytes},
                           {{{gemm.columns, unit * data.line, adjacent}, groups, {1, 0, 1}}},
                           false);
  }
  const int row_bytes = min(adjacent * line_bits / 8, 128);
  p.boxes = {line_bits, row_bytes, 8 * row_bytes / line_bits};
  const MapAxis rows{ceil_div<std::int64_t>(8 * line_bytes, line_bits), unit * data.along,
                     p.boxes.run_rows()};
  return make_tensor_map(p.weights, data.data,
                         {std::int64_t{gemm.columns} * line_bits / 8, 1, row_bytes},
                         {{rows, groups, {1, 0, 1}}});
}

Rows rows_of(const Work& work, const Gemm& gemm) {
  const bool aligned = !work.a.mn_major;
  Rows a{bytes_of(gemm.a.data),
         2 * gemm.a.row_stride(),
         2 * gemm.a.column_stride(),
         work.a.tokens,
         aligned ? gemm.k / slice_k_of(gemm) : 0,
         aligned,
         false};
  if (gemm.b_quant) {
    a.interleaved = run_of(block_of(gemm)) == 64 && !quant::is_gguf(gemm.b_quant->problem.format);
  }
  return a;
}

Scales scales_of(const Gemm& gemm) {
  if (!gemm.b_quant || quant::is_gguf(gemm.b_quant->problem.format)) return {};
  const quant::Problem& b = gemm.b_quant->problem;
  const auto in_bytes = [](const quant::Lines& lines, int bytes, int sharing) {
    return ScaleLines{bytes_of(lines.data), bytes * lines.stack, bytes * lines.line,
                      bytes * lines.along, floor_log2(sharing)};
  };
  const int bytes = quant::has_float_scales(b.format) ? element_bytes(b.scale_dtype) : 1;
  Scales s{in_bytes(b.scales, bytes, b.squares ? quant::kTile : 1),
           in_bytes(b.zeros, 4, 8),
           b.scale_dtype,
           b.blocks_in(b.length),
           b.blocks_in_scale,
           b.zero_offset,
           0};
  if (b.packed) {
    s.scales.packed = true;
    s.scales.line_stride = quant::ScaleMatrix::packed_at(0, s.blocks).line_stride;
    s.scales.k_stride = quant::kPackedBytes / quant::kPackedBlocks;
  }
  const std::int64_t places = reinterpret_cast<std::intptr_t>(b.scales.data) | s.blocks |
                              s.scales.group_stride | s.scales.line_stride;
  const int in_run = b.blocks_in(run_of(block_of(gemm)));
  if ((b.packed || b.scales.along == 1) && places % in_run == 0) {
    s.word_stride = static_cast<int>(4 * in_run * s.scales.k_stride);
  }
  return s;
}

int codebook_of(Format format) {
  int first = -1;
  quant::with_format(format, [&]<class Traits>() {
    if constexpr (Traits::kNeedsCodebooks) first = static_cast<int>(Traits::kCodebook);
  });
  return first;
}

}  // namespace

Status prepare(const KernelCall& call, const DeviceFacts& device, Params& p, Grid& grid) {
  const auto& [work, gemm, config] = call;
  const int height = config.tiling.max_rows;
  const bool grouped = gemm.grouping == Grouping::m;
  const int slices = kLines / config.tiling.columns;
  p.epilogue = decode::TileEpilogue::of(work, gemm, config.tiling.columns);
  INSTRIDE_TRY(map_weights(call, p));
  p.row_tiles = decode::RowTiles::of(work.schedule, height);
  p.column_tiles = Divisor(work.schedule.column_tiles);
  p.dense_tiles = grouped ? 0 : ceil_div(gemm.rows, height) * work.schedule.column_tiles;
  p.k = gemm.k;
  p.slices = slices;
  p.slice_shift = floor_log2(slices);
  p.slice_k = slice_k_of(gemm);
  p.slice_bytes = slice_bytes_of(block_of(gemm));
  p.sharing = sharing_of(gemm, config.tiling);
  p.splits = config.splits * config.cluster_splits;
  p.in_cluster = config.cluster_splits > 1;
  if (p.splits > 1) p.sharing.blocks = Divisor(p.dense_tiles);
  p.is_quantized = gemm.b_quant.has_value();
  p.is_read_once = decode::mean_rows(gemm) <= height && p.slice_bytes == 128;
  p.weights_are_ready = grouped && work.scheduled;
  p.format = gemm.b_quant ? gemm.b_quant->problem.format : Format{};
  p.codebook = codebook_of(p.format);
  // The layouts of int4 differ only in how they are read.
  if (quant::is_int4(p.format)) p.format = Format::int4;
  p.a = rows_of(work, gemm);
  p.b = scales_of(gemm);
  p.is_usual_int4 = p.format == Format::int4 && p.b.dtype == gemm.a.dtype &&
                    std::in_range<unsigned>(p.b.scales.k_stride | p.b.zeros.k_stride);
  p.partials = static_cast<unsigned char*>(work.workspace);

  // After the stages lies the codebook, or the word that a GGUF block's reader takes past its end.
  const int fixed = sizeof(Header) + (p.codebook >= 0 ? 4 * quant::kLongestCodebook : 16);
  const Boxes& boxes = p.boxes;
  const bool is_few = height == kFewRows;
  p.rows_pitch = is_few ? 2 * height * p.slice_k : height * kPanelRowBytes;
  p.rows_bytes = 2 * p.slice_k * (is_few ? slices * height : kMostRows);
  p.stage_bytes = p.rows_bytes +
                  (boxes.line_bits == 0 ? kLines * boxes.row_bytes : 4 * Boxes::kRunBytes + 1024);
  p.stage_chunks = p.stage_bytes / 16;
  grid.most_shared_bytes = device.shared_bytes - 1024;
  p.stages = min((grid.most_shared_bytes - fixed) / p.stage_bytes, kMostStages);
  grid.shared_bytes = fixed + p.stages * p.stage_bytes;
  grid.blocks = p.splits > 1 ? dim3(p.dense_tiles * p.splits) : dim3(config.tiling.slots);
  grid.cluster = config.cluster_splits;
  return {};
}

}  // namespace instride::gemm::stream_k
