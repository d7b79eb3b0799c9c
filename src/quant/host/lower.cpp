#include "quant/host/lower.hpp"

#include <cstdlib>

#include "core/layout.hpp"
#include "quant/host/validate.hpp"

namespace instride::quant {
namespace {

Lines lines_of(const Tensor& tensor, const Quantized& q) {
  return {data_of(tensor), stride_at(tensor, -3), stride_at(tensor, across_axis(q)),
          stride_at(tensor, along_axis(q))};
}

void lower_scales(const Tensor& scales, const Quantized& q, Problem& p) {
  if (!p.packed) {
    p.scales = lines_of(with_every_axis(scales, q), q);
    p.scale_dtype = scales.dtype;
    p.scale_lines = size_of(scales, across_axis(q));
    p.scale_count = size_at(scales, along_axis(q));
    return;
  }
  p.scales = {data_of(scales), packed_bytes(p.lines, p.blocks_in(p.length)), 0, 1};
  p.scale_lines = 1;
  p.scale_count = is_empty(scales) ? 0 : 1;
  for (const std::int64_t size : shape_of(scales)) p.scale_count *= size;
}

TensorScale lower_tensor_scale(const Tensor& scale, const Quantized& q) {
  TensorScale lowered{.data = static_cast<float*>(data_of(scale)),
                      .multiplies = q.format == Format::nvfp4_modelopt};
  if (q.data.rank == 3) lowered.stack = scale.rank > 0 ? stride_at(scale, -scale.rank) : 0;
  if (scale.rank == q.data.rank - 1 && size_at(scale, -1) == 2) {
    lowered.half = stride_at(scale, -1);
    lowered.second_half = static_cast<int>(count_lines(q) / 2);
  }
  return lowered;
}

void lower_groups_of_int4(const Quantized& q, Problem& p) {
  const std::int64_t blocks = ceil_div<std::int64_t>(group_size_of(q), Int4::kBlockElements);
  p.blocks_in_scale = Divisor(static_cast<int>(blocks));
  if (q.zeros) p.zeros = lines_of(*q.zeros, q);
  p.zero_offset = q.format == Format::int4_gptq ? 1 : 0;
}

}  // namespace

Problem lower(const Quantized& q, GroupEnd* ends) {
  Problem p;
  p.format = info_of(q.format).read_as;
  p.squares = q.axis == BlockAxis::both;
  p.packed = q.scale_layout == ScaleLayout::packed;
  p.lines = static_cast<int>(count_lines(q));
  p.length = static_cast<int>(q.length);
  p.data = lines_of(q.data, q);
  p.block = Divisor(info_of(q.format).block.elements);
  if (q.scales) lower_scales(*q.scales, q, p);
  if (q.tensor_scale) p.tensor_scale = lower_tensor_scale(*q.tensor_scale, q);
  if (is_int4(q.format)) lower_groups_of_int4(q, p);
  if (q.offsets) {
    p.grouped = true;
    p.groups = {integers_in(*q.offsets), size_of(*q.offsets, -1), ends};
  }
  cut_into_tiles(p, size_of(q.data, -3));
  return p;
}

Problem lower(const Quantized& q, const Tensor& values, void* workspace) {
  Problem p = lower(q, static_cast<GroupEnd*>(workspace));
  set_values(p, values.dtype, lines_of(values, q));
  return p;
}

void set_values(Problem& problem, DType dtype, const Lines& values) {
  problem.dtype = dtype;
  problem.values = values;
  problem.lengthwise =
      values.line == 0 || (problem.length > 1 && std::abs(values.along) <= std::abs(values.line));
}

void cut_into_tiles(Problem& problem, int matrices) {
  Problem& p = problem;
  const int along = static_cast<int>(tiles_along(p.length, p.grouped ? p.groups.count : 0));
  const int across = ceil_div(p.lines, kTile);
  p.tiles = static_cast<int>(std::int64_t{matrices} * along * across);
  p.tiles_along = Divisor(max(along, 1));
  p.tiles_across = Divisor(max(across, 1));
}

}  // namespace instride::quant
