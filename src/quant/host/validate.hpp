// What makes a quantised view, and a call on one, valid.
#pragma once

#include <instride/quant.hpp>

#include "core/arguments.hpp"
#include "core/tensor.hpp"
#include "quant/formats/list.hpp"

namespace instride::quant {

/// Of a matrix's axes, and of the tiles of a call.
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxGroups = std::int64_t{1} << 20;

/// "a, b or c": the formats that have a property, for a message.
std::string names_with(bool FormatInfo::*property);

/// For a message about a format that cannot be made.
inline const char* why_read_only(Format format) {
  return is_gguf(format) ? "GGUF's formats can be read, but not made"
                         : "it can be read, but not made";
}

/// The axes that run along a line, and from line to line, counted from the last.
inline int along_axis(const Quantized& q) { return q.axis == BlockAxis::column ? -2 : -1; }
inline int across_axis(const Quantized& q) { return q.axis == BlockAxis::column ? -1 : -2; }

/// Of a matrix, whose data have a valid rank.
inline std::int64_t count_lines(const Quantized& q) {
  const std::int64_t size = size_at(q.data, across_axis(q));
  return is_valid(q.format) && info_of(q.format).packs_lines ? 8 * min(size, kMaxSize) : size;
}

/// Plain scales with the axes of the data, where a lower rank leaves some out.
Tensor with_every_axis(const Tensor& scales, const Quantized& q);

/// Of a valid matrix in an int4 format, where `q.group_size` may be 0.
std::int64_t group_size_of(const Quantized& q);

/// The most tiles that a line is cut into, whatever the offsets hold.
std::int64_t tiles_along(std::int64_t length, std::int64_t groups);

/// That a stack has few enough tiles. Each of its sizes is within its own limit.
Status check_tiles(const char* name, std::int64_t matrices, std::int64_t lines, std::int64_t length,
                   std::int64_t groups);

enum class Use : std::uint8_t { read, write };

/// The message opens with the name of the member at fault.
Status check_quantized(const Quantized& q, Device device, Use use);

/// The shape that a valid `q` stands for, as a view with null data.
Tensor values_like(const Quantized& q, DType dtype);

inline auto arguments_of(const QuantizeTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"x", t.x},
                                               {"offsets", t.out.offsets},
                                               {"data", t.out.data},
                                               {"scales", t.out.scales},
                                               {"tensor_scale", t.out.tensor_scale}}),
                      /*outputs=*/3};
}

inline auto arguments_of(const DequantizeTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"data", t.x.data},
                                               {"scales", t.x.scales},
                                               {"tensor_scale", t.x.tensor_scale},
                                               {"offsets", t.x.offsets},
                                               {"zeros", t.x.zeros},
                                               {"out", t.out}}),
                      /*outputs=*/1};
}

/// Ranks, types, devices and shapes: all that lowering relies on.
Status check_views(const QuantDescription& description, const QuantizeTensors& tensors);
Status check_views(const QuantDescription& description, const DequantizeTensors& tensors);

}  // namespace instride::quant
