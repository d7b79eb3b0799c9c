// Block-scaled formats: quantising a matrix, and reading one back.
#pragma once

#include <instride/plan.hpp>

namespace instride {

enum class Format : std::uint8_t {
  mxfp8,       ///< E4M3. 32 elements share an E8M0 scale.
  mxfp8_e5m2,  ///< The same with E5M2.
  mxfp4,       ///< The same with E2M1, two to a byte.
  nvfp4,       ///< E2M1. 16 elements share an E4M3 scale, and the tensor has a float32 one.
  fp8_block,   ///< E4M3. 128 elements, or 128 x 128, share a float32 scale.
  // GGUF's blocks, which hold their own scales. They can be read, but not made.
  q8_0,
  q4_0,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  q4_1,
  q5_0,
  q5_1,
  q2_k,
  q3_k,
  iq4_xs,
  tq2_0,
  tq1_0,
  gguf_mxfp4,
  gguf_nvfp4,
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
  iq1_s,
  iq1_m,
  // Weights as checkpoints store them. They too can only be read.
  int4,            ///< Eight of a line to an int32: compressed-tensors, and GPTQ's version 2.
  int4_gptq,       ///< GPTQ's version 1, whose `zeros` are one too small.
  int4_awq,        ///< Eight lines to an int32, in AWQ's order.
  int8,            ///< A scale for the tensor, a line, 128 elements, or 128 x 128.
  fp8,             ///< The same with E4M3.
  nvfp4_modelopt,  ///< `nvfp4`, but that the tensor scale multiplies.
};

const char* name(Format format);

/// The way that the elements of one block run. A last partial block is valid, except in GGUF.
enum class BlockAxis : std::uint8_t {
  row,     ///< Along the last axis. A line is a row.
  column,  ///< Along the axis before it. A line is a column.
  both,    ///< 128 x 128, for `fp8_block`, `fp8` and `int8`.
};

enum class ScaleLayout : std::uint8_t {
  plain,   ///< The values' shape with each blocked axis counting blocks, in any strides.
  packed,  ///< One-byte scales in tiles of 128 lines by 4 blocks: compact, in any shape.
};

/// A view of a matrix (R, C), or of a stack (G, R, C), in a block-scaled format.
struct Quantized {
  Format format = Format::mxfp8;
  BlockAxis axis = BlockAxis::row;
  std::int64_t length = 0;  ///< Of a line, in elements. With 128 x 128 blocks, of a row.
  /// uint8, in any strides. The values' shape, but that the blocked axis counts bytes. In the
  /// 4-bit formats the even elements of a line take the low halves. The int4 formats have int32,
  /// and the axis that a word runs along counts words.
  Tensor data;
  /// uint8 in the mx formats and `nvfp4`, and absent for GGUF. Otherwise float32, and for reading
  /// also 16-bit or, but for int4, E8M0 as uint8. In the int4 formats, `int8` and `fp8`, an axis of
  /// size 1 is broadcast, and a lower rank has only the first of stack, lines and blocks.
  std::optional<Tensor> scales = {};
  ScaleLayout scale_layout = ScaleLayout::plain;
  /// For the nvfp4 formats: one float32. For reading also (G,), one for each matrix, or (G, 2) or
  /// (2,), one for each half of the lines.
  std::optional<Tensor> tensor_scale = {};
  /// For a matrix in an 8-bit format, not in 128 x 128 blocks: (G,) int32 or int64 on the device,
  /// the ends of groups along the blocked axis. Blocks restart at each group, and the groups'
  /// scales follow one another: `length / block + G` for each line, or one packed matrix for each
  /// group. What lies past the last group is 0. From the first offset that falls or lies outside
  /// the axis on, the values are NaN.
  std::optional<Tensor> offsets = {};
  /// For the int4 formats: int32, with a word for eight lines of each group. Default in `int4`: 8.
  std::optional<Tensor> zeros = {};
  /// For the int4 formats: the elements that share a scale, a multiple of 32. 0 divides a line
  /// evenly among its scales, if there is one or that gives a power of two.
  std::int64_t group_size = 0;
};

/// What quantising `x` fills: row-major views with their shapes and types, and null data for the
/// caller to set. Packed scales are a vector. It reads no memory.
Result<Quantized> quantized_like(const Tensor& x, Format format, BlockAxis axis = BlockAxis::row,
                                 ScaleLayout scale_layout = ScaleLayout::plain,
                                 const std::optional<Tensor>& offsets = {});

struct QuantDescription {
  Device device;
  DType dtype = DType::bfloat16;      ///< Of the values: bfloat16, float16 or float32.
  std::optional<Engine> engine = {};  ///< Default: the fastest that serves each call.
};

/// Writes every byte of the data and the scales of `out`, padding as 0. Every engine gives the same
/// bits. A block that holds a NaN or an infinity gets a scale that is NaN.
struct QuantizeTensors {
  Tensor x;
  Quantized out;
};

struct DequantizeTensors {
  Quantized x;
  Tensor out;
};

using QuantizePlan = Plan<QuantDescription, QuantizeTensors>;
using DequantizePlan = Plan<QuantDescription, DequantizeTensors>;

}  // namespace instride
