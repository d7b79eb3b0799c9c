// How the kernels may access an operand's rows.
#pragma once

#include "attention/common/problem.hpp"
#include "device/tile.cuh"

namespace instride::attention {

using namespace device;

INSTRIDE_PORTABLE RowFormat format_of(const Operand& operand, int columns) {
  return {columns, operand.stride[kColumn], operand.has_aligned_rows(2)};
}

struct ResultFormat : RowFormat {
  bool in_chunks;  ///< Its rows are whole, aligned chunks of eight 16-bit elements.
  bool float32;    ///< A test of the operand's type would not be known to be warp-uniform.

  static ResultFormat of(const Operand& result, int columns) {
    return {format_of(result, columns),
            !result.is_float32() && result.has_aligned_rows(2) && columns % 8 == 0,
            result.is_float32()};
  }
};

}  // namespace instride::attention
