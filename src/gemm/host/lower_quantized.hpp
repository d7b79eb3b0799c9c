// Lowers what is quantised in a call: the caller's operands and copies, and those of `precision`.
//
// Where a `program` is passed, its type, groups and routing must be set.
#pragma once

#include <instride/gemm.hpp>

#include "gemm/host/intermediates.hpp"

namespace instride::gemm {

/// `k_axis` is the way that K runs in `q`'s own shape: `row` or `column`.
QuantizedOperand lower_operand(const Quantized& q, BlockAxis k_axis, Program& program,
                               Carver& carver);

/// The caller's copies of the result `values`.
Copies lower_copies(const QuantizedCopies& copies, const Matrix& values, Program& program,
                    Carver& carver);

/// The copies that `precision` makes in the workspace, each laid out as the fastest kernels read
/// it.
class CopyMaker {
 public:
  CopyMaker(Format format, Program& program, Carver& carver)
      : format_(format), program_(program), carver_(carver) {}

  /// Of a dense GEMM's a.
  quant::Problem dense(const Matrix& values) const;

  /// Of a matrix whose rows the groups divide, with blocks along `axis`. If `gathered`, the rows of
  /// `values` are tokens, and those of the copy entries.
  quant::Problem grouped(const Matrix& values, BlockAxis axis, bool gathered = false) const;

  /// Of a stack of `matrices`, with blocks along `axis`.
  quant::Problem weight(const Matrix& values, int matrices, BlockAxis axis) const;

 private:
  enum class Order : std::uint8_t { lengthwise, across, as_values };

  quant::Problem blocked(const Matrix& values, BlockAxis axis) const;
  void place(quant::Problem& p, int matrices, Order order) const;
  void place_data(quant::Problem& p, int matrices, Order order) const;
  void place_scales(quant::Problem& p, int matrices) const;

  Format format_;
  Program& program_;
  Carver& carver_;
};

}  // namespace instride::gemm
