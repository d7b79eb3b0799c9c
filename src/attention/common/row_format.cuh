// How the kernels may access an operand's rows.
#pragma once

#include "attention/common/problem.hpp"
#include "device/tile.cuh"

namespace instride::attention {

INSTRIDE_PORTABLE device::RowFormat format_of(const Operand& operand, int columns) {
  return {columns, operand.column, operand.has_aligned_rows()};
}

struct ResultFormat : device::RowFormat {
  bool in_chunks;  ///< Its rows are whole, aligned chunks of eight 16-bit elements.

  static ResultFormat of(const Operand& result, int columns) {
    return {format_of(result, columns),
            !result.wide && result.has_aligned_rows() && columns % 8 == 0};
  }
};

}  // namespace instride::attention
