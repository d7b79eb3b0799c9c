#include "quant/host/validate.hpp"

#include "core/checks.hpp"
#include "core/layout.hpp"
#include "quant/problem.hpp"

namespace instride {
namespace quant {
namespace {

Status check_options(const Quantized& q, Use use) {
  if (!is_valid(q.format)) {
    return invalid_value("format is ", static_cast<int>(q.format), ", which is no Format");
  }
  if (q.axis > BlockAxis::both) {
    return invalid_value("axis is ", static_cast<int>(q.axis), ", which is no BlockAxis");
  }
  if (q.scale_layout > ScaleLayout::packed) {
    return invalid_value("scale_layout is ", static_cast<int>(q.scale_layout),
                         "; it must be plain or packed");
  }
  const FormatInfo& format = info_of(q.format);
  if (use == Use::write && !format.can_quantize) {
    return unsupported("format is ", format.name, "; ", why_read_only(q.format));
  }
  if (format.needs_codebooks && !kHasCodebooks) {
    return unsupported("format is ", format.name,
                       "; it needs a build with the option INSTRIDE_GGUF_CODEBOOKS");
  }
  if (q.axis == BlockAxis::both && !format.allows_squares) {
    return invalid_value("axis asks for square blocks, which ",
                         names_with(&FormatInfo::allows_squares), " has and ", format.name,
                         " has not");
  }
  if (q.scale_layout == ScaleLayout::packed && !format.allows_packed_scales) {
    return invalid_value("scale_layout is packed, which needs one-byte scales; ", format.name,
                         " has none");
  }
  return {};
}

Status check_matrix(Argument argument) {
  const Tensor& tensor = *argument.tensor;
  if (tensor.rank == 2 || tensor.rank == 3) return {};
  return invalid_value(argument.name, " has shape ", shape_of(tensor),
                       "; it must have rank 2, (R, C), or rank 3, (G, R, C)");
}

Status check_offsets(const Quantized& q, int rank) {
  if (!q.offsets) return {};
  if (!info_of(q.format).allows_groups) {
    return invalid_value("offsets is given with ", name(q.format), "; it needs ",
                         names_with(&FormatInfo::allows_groups));
  }
  if (q.axis == BlockAxis::both) {
    return invalid_value("offsets is given with square blocks; it needs one blocked axis");
  }
  if (rank != 2)
    return invalid_value("offsets is given with a stack; it needs a matrix, of rank 2");
  INSTRIDE_TRY(check_dtype({"offsets", q.offsets}, {DType::int32, DType::int64}));
  INSTRIDE_TRY(check_rank({"offsets", q.offsets}, 1, "(G,)"));
  return check_count("offsets", q.offsets->shape[0], "groups", kMaxGroups);
}

/// `shaped` has the values' shape, but for its blocked axis.
Status check_sizes(const Quantized& q, Argument shaped) {
  const Tensor& tensor = *shaped.tensor;
  const std::int64_t matrices = size_at(tensor, -3);
  const std::int64_t lines = max(size_at(tensor, across_axis(q)), count_lines(q));
  if (q.length < 0) return invalid_value("length is ", q.length, "; it must be 0 or more");
  INSTRIDE_TRY(check_offsets(q, tensor.rank));
  INSTRIDE_TRY(check_count(shaped.name, matrices, "matrices", kMaxGroups));
  INSTRIDE_TRY(check_count(shaped.name, lines, "lines", kMaxSize));
  INSTRIDE_TRY(check_count(shaped.name, q.length, "elements in a line", kMaxSize));
  return check_tiles(shaped.name, matrices, lines, q.length, q.offsets ? q.offsets->shape[0] : 0);
}

/// A row-major view with null data, and with the stack of `like`.
Tensor lines_like(const Tensor& like, const Quantized& q, DType dtype, std::int64_t lines,
                  std::int64_t along) {
  const bool by_column = q.axis == BlockAxis::column;
  const std::int64_t rows = by_column ? along : lines, columns = by_column ? lines : along;
  return like.rank == 2
             ? Tensor::compact(nullptr, dtype, like.device, {rows, columns})
             : Tensor::compact(nullptr, dtype, like.device, {like.shape[0], rows, columns});
}

/// For a format that has scales. `like` has the values' shape, but for its blocked axis.
Tensor scales_like(const Tensor& like, const Quantized& q) {
  const std::int64_t block = info_of(q.format).block.elements,
                     lines = size_at(like, across_axis(q));
  const std::int64_t groups = q.offsets ? q.offsets->shape[0] : 0;
  if (q.scale_layout == ScaleLayout::packed) {
    const std::int64_t blocks =
        q.offsets ? kPackedBlocks * tiles_for_groups(q.length, groups) : ceil_div(q.length, block);
    return Tensor::compact(nullptr, DType::uint8, like.device,
                           {size_at(like, -3) * packed_bytes(lines, blocks)});
  }
  return lines_like(like, q, has_float_scales(q.format) ? DType::float32 : DType::uint8,
                    q.axis == BlockAxis::both ? ceil_div(lines, block) : lines,
                    q.offsets ? q.length / block + groups : ceil_div(q.length, block));
}

Status check_scale_dtype(const Quantized& q, Argument scales, Use use) {
  using enum DType;
  if (!has_float_scales(q.format)) return check_dtype(scales, {uint8});
  if (use == Use::write) return check_dtype(scales, {float32});
  return is_int4(q.format) ? check_dtype(scales, {float32, bfloat16, float16})
                           : check_dtype(scales, {float32, bfloat16, float16, uint8});
}

/// `scales` is a valid view of a valid rank.
Status check_group_size(const Quantized& q, const Tensor& scales) {
  const std::int64_t size = q.group_size,
                     count = size_at(with_every_axis(scales, q), along_axis(q));
  if (size != 0) {
    if (size >= q.length || (size > 0 && size % Int4::kBlockElements == 0)) return {};
    return invalid_value("group_size is ", size, "; it must be a multiple of 32, or a whole line");
  }
  if (count <= 1 || (q.length % count == 0 && q.length / count >= Int4::kBlockElements &&
                     std::has_single_bit(static_cast<std::uint64_t>(q.length / count)))) {
    return {};
  }
  return invalid_value("scales has shape ", shape_of(scales), ", so ", count, " for a line of ",
                       q.length, " in ", name(q.format), ", which is no power of two from 32 up ",
                       "for each. Give group_size, or the format and axis that the data have");
}

/// For a format that `shares_scales`.
Status check_shared_scales(const Quantized& q, const Tensor& scales) {
  const bool is_one = dense_count(scales) == 1;
  // Squares have no lines, so a lower rank would not say which axis it leaves out.
  if (!is_one && (scales.rank > q.data.rank || q.axis == BlockAxis::both)) {
    INSTRIDE_TRY(check_rank({"scales", scales}, q.data.rank, "as data has"));
  }
  std::int64_t block = info_of(q.format).block.elements;
  const std::int64_t lines = ceil_div(count_lines(q), q.axis == BlockAxis::both ? block : 1);
  if (is_int4(q.format)) {
    INSTRIDE_TRY(check_group_size(q, scales));
    block = group_size_of(q);
  }
  const Tensor expected = lines_like(q.data, q, scales.dtype, lines, ceil_div(q.length, block));
  const Tensor given = with_every_axis(scales, q);
  for (int axis = -given.rank; axis < 0; ++axis) {
    const bool may_be_one = axis != along_axis(q) || q.group_size == 0;
    const std::int64_t size = size_at(given, axis);
    if (size == size_at(expected, axis) || (size == 1 && may_be_one)) continue;
    return invalid_value("scales has shape ", shape_of(scales), "; data of shape ",
                         shape_of(q.data), " in ", name(q.format), " along that axis need ",
                         shape_of(expected), ", or 1 where a scale is shared");
  }
  return {};
}

Status check_zeros(const Quantized& q) {
  if (!q.zeros) return {};
  const Tensor expected =
      lines_like(q.data, q, DType::int32, ceil_div<std::int64_t>(count_lines(q), 8),
                 ceil_div(q.length, group_size_of(q)));
  INSTRIDE_TRY(check_dtype({"zeros", q.zeros}, {DType::int32}));
  return check_shape({"zeros", q.zeros}, shape_of(expected), "a word for eight lines of a group");
}

Status check_tensor_scale(const Quantized& q, Use use) {
  if (!q.tensor_scale) return {};
  const Tensor& scale = *q.tensor_scale;
  INSTRIDE_TRY(check_dtype({"tensor_scale", scale}, {DType::float32}));
  if (dense_count(scale) == 1) return {};
  const bool is_stack = q.data.rank == 3;
  const int rank = is_stack ? 2 : 1;
  if (use == Use::read && scale.rank <= rank && (!is_stack || scale.shape[0] == q.data.shape[0])) {
    const std::int64_t parts = scale.rank == rank ? scale.shape[rank - 1] : 1;
    if (parts == 1 || (parts == 2 && count_lines(q) % 2 == 0)) return {};
  }
  return invalid_value("tensor_scale has shape ", shape_of(scale), "; it must have one element",
                       use == Use::write ? ""
                       : is_stack        ? ", or be (G,), or (G, 2) for equal halves of the lines"
                                         : ", or be (2,) for equal halves of the lines");
}

/// The size of the data along a line.
Status check_line_size(const Quantized& q) {
  const FormatInfo& format = info_of(q.format);
  const std::int64_t size = size_at(q.data, along_axis(q));
  if (format.is_gguf && size % format.block.bytes != 0) {
    return invalid_value("data has lines of ", size, " bytes; ", format.name,
                         " needs whole blocks, a multiple of ", format.block.bytes);
  }
  if (format.is_gguf && q.length % format.block.elements != 0) {
    return invalid_value("length is ", q.length, "; ", format.name,
                         " needs whole blocks, a multiple of ", format.block.elements);
  }
  const std::int64_t needed = format.is_int4
                                  ? ceil_div<std::int64_t>(q.length, format.packs_lines ? 1 : 8)
                                  : line_bytes(q.format, q.length);
  if (size == needed) return {};
  return invalid_value("data has shape ", shape_of(q.data), ", so lines of ", size,
                       format.is_int4 ? " words; in " : " bytes; in ", format.name, " a length of ",
                       q.length, " takes ", needed);
}

Status check_scales(const Quantized& q, const Tensor& scales, Use use) {
  INSTRIDE_TRY(check_scale_dtype(q, {"scales", scales}, use));
  if (info_of(q.format).shares_scales) return check_shared_scales(q, scales);
  const Tensor expected = scales_like(q.data, q);
  if (q.scale_layout == ScaleLayout::plain) {
    return check_shape({"scales", scales}, shape_of(expected),
                       q.offsets ? "the values' shape with length / block + G blocks"
                                 : "the values' shape in blocks");
  }
  const std::optional<std::int64_t> bytes = dense_count(scales);
  const std::int64_t needed = expected.shape[0];
  if (!bytes) {
    return invalid_value("scales has shape ", shape_of(scales), " and strides ", strides_of(scales),
                         "; packed scales must be compact, ", needed, " bytes with no gaps");
  }
  if (q.offsets ? use == Use::read || *bytes >= needed : *bytes == needed) return {};
  return invalid_value("scales has ", *bytes, " bytes; packed, it must have ",
                       q.offsets ? "at least " : "", needed);
}

Status check_given(Argument argument, bool wanted, Format format) {
  if ((argument.tensor != nullptr) == wanted) return {};
  return invalid_value(argument.name, wanted ? " is missing; " : " is given; ", name(format),
                       wanted ? " needs it" : " has none");
}

Status check_values(const QuantDescription& description, Argument values, const Quantized& q) {
  INSTRIDE_TRY(check_view(values, description.device));
  INSTRIDE_TRY(check_dtype(values, {description.dtype}));
  const Tensor expected = values_like(q, description.dtype);
  return check_shape(values, shape_of(expected), "the shape that data and length give");
}

}  // namespace

std::string names_with(bool FormatInfo::*property) {
  std::string names, last;
  for (const FormatInfo& info : kFormats) {
    if (!(info.*property)) continue;
    names += (names.empty() ? "" : ", ") + std::exchange(last, info.name);
  }
  return names.empty() ? last : names + " or " + last;
}

Tensor with_every_axis(const Tensor& scales, const Quantized& q) {
  if (scales.rank == q.data.rank) return scales;
  Tensor whole = lines_like(q.data, q, scales.dtype, 1, 1);
  whole.data = scales.data;
  whole.shape[0] = 1;
  for (int axis = 0; axis < scales.rank && scales.rank < whole.rank; ++axis) {
    const int own = axis + 2 < whole.rank ? axis : whole.rank + across_axis(q);
    whole.shape[own] = scales.shape[axis];
    whole.strides[own] = scales.strides[axis];
  }
  return whole;
}

std::int64_t group_size_of(const Quantized& q) {
  const std::int64_t count = size_at(with_every_axis(*q.scales, q), along_axis(q));
  const std::int64_t size =
      q.group_size != 0 ? q.group_size : q.length / max<std::int64_t>(count, 1);
  return clamp<std::int64_t>(size, 1, max<std::int64_t>(q.length, 1));
}

std::int64_t tiles_along(std::int64_t length, std::int64_t groups) {
  return length == 0 ? 0 : ceil_div<std::int64_t>(length, kTile) + groups;
}

Status check_tiles(const char* name, std::int64_t matrices, std::int64_t lines, std::int64_t length,
                   std::int64_t groups) {
  const std::int64_t tiles = ceil_div<std::int64_t>(lines, kTile) * tiles_along(length, groups);
  return check_count(name, tiles > kMaxSize ? tiles : tiles * matrices, "tiles of 128 by 128",
                     kMaxSize);
}

Status check_quantized(const Quantized& q, Device device, Use use) {
  INSTRIDE_TRY(check_options(q, use));
  const FormatInfo& format = info_of(q.format);
  const Argument data{"data", q.data}, scales{"scales", q.scales}, zeros{"zeros", q.zeros};
  const Argument tensor_scale{"tensor_scale", q.tensor_scale};
  for (const Argument argument : {data, scales, zeros, tensor_scale, {"offsets", q.offsets}}) {
    INSTRIDE_TRY(check_view(argument, device));
  }
  INSTRIDE_TRY(check_dtype(data, {format.is_int4 ? DType::int32 : DType::uint8}));
  INSTRIDE_TRY(check_matrix(data));
  INSTRIDE_TRY(check_sizes(q, data));
  INSTRIDE_TRY(check_line_size(q));

  if (!q.scales && (q.format == Format::mxfp4 || q.format == Format::nvfp4)) {
    return invalid_value("scales is missing; ", format.name,
                         " needs it. GGUF's type of that name, ",
                         "whose blocks hold their scales, is gguf_", format.name);
  }
  if (!format.is_int4 && q.group_size != 0 && q.group_size != format.block.elements) {
    return invalid_value("group_size is ", q.group_size, "; ", format.name, " has blocks of ",
                         format.block.elements);
  }
  INSTRIDE_TRY(check_given(scales, format.scale_bytes > 0, q.format));
  if (q.scales) INSTRIDE_TRY(check_scales(q, *q.scales, use));
  if (q.format != Format::int4) INSTRIDE_TRY(check_given(zeros, format.is_int4, q.format));
  INSTRIDE_TRY(check_zeros(q));
  INSTRIDE_TRY(check_given(tensor_scale, format.has_tensor_scale, q.format));
  return check_tensor_scale(q, use);
}

Tensor values_like(const Quantized& q, DType dtype) {
  return lines_like(q.data, q, dtype, count_lines(q), q.length);
}

Status check_views(const QuantDescription& description, const QuantizeTensors& tensors) {
  INSTRIDE_TRY(check_quantized(tensors.out, description.device, Use::write));
  return check_values(description, {"x", tensors.x}, tensors.out);
}

Status check_views(const QuantDescription& description, const DequantizeTensors& tensors) {
  INSTRIDE_TRY(check_quantized(tensors.x, description.device, Use::read));
  return check_values(description, {"out", tensors.out}, tensors.x);
}

}  // namespace quant

const char* name(Format format) {
  return quant::is_valid(format) ? quant::info_of(format).name : "unknown";
}

Result<Quantized> quantized_like(const Tensor& x, Format format, BlockAxis axis,
                                 ScaleLayout scale_layout, const std::optional<Tensor>& offsets) {
  using namespace quant;
  Quantized q{
      .format = format, .axis = axis, .data = {}, .scale_layout = scale_layout, .offsets = offsets};
  INSTRIDE_TRY(check_options(q, Use::write));
  INSTRIDE_TRY(check_view({"x", x}, x.device));
  INSTRIDE_TRY(check_view({"offsets", offsets}, x.device));
  INSTRIDE_TRY(check_floating("x", x.dtype));
  INSTRIDE_TRY(check_matrix({"x", x}));
  q.length = size_at(x, along_axis(q));
  INSTRIDE_TRY(check_sizes(q, {"x", x}));
  q.data = lines_like(x, q, DType::uint8, size_at(x, across_axis(q)), line_bytes(format, q.length));
  q.scales = scales_like(x, q);
  if (has_tensor_scale(format))
    q.tensor_scale = Tensor::compact(nullptr, DType::float32, x.device, {});
  return q;
}

}  // namespace instride
