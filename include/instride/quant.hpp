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
};

const char* name(Format format);

/// The way that the elements of one block run. A last partial block is valid, except in GGUF.
enum class BlockAxis : std::uint8_t {
  row,     ///< Along the last axis. A line is a row.
  column,  ///< Along the axis before it. A line is a column.
  both,    ///< 128 x 128, for `fp8_block` alone.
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
  /// 4-bit formats the even elements of a line take the low halves.
  Tensor data;
  std::optional<Tensor> scales = {};  ///< uint8, or float32 for `fp8_block`. Absent for GGUF.
  ScaleLayout scale_layout = ScaleLayout::plain;
  std::optional<Tensor> tensor_scale = {};  ///< One float32, for `nvfp4` alone.
  /// For a matrix in an 8-bit format, not in 128 x 128 blocks: (G,) int32 or int64 on the device,
  /// the ends of groups along the blocked axis. Blocks restart at each group, and the groups'
  /// scales follow one another: `length / block + G` for each line, or one packed matrix for each
  /// group. What lies past the last group is 0. From the first offset that falls or lies outside
  /// the axis on, the values are NaN.
  std::optional<Tensor> offsets = {};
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
