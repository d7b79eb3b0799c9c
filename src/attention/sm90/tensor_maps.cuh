// The TMA tensor maps of attention's operands.
#pragma once

#include "attention/common/row_format.cuh"
#include "attention/common/schedule.hpp"
#include "device/tma.cuh"

namespace instride::attention::sm90 {

/// The outer axes of an operand's map are head, row of the sequence, and Sequence::outer. The last
/// is an axis of its own also in a varlen batch, so that a sequence's negative rows fall outside
/// the map instead of in the sequence before.
struct OperandMapper {
  const Problem& problem;
  const Schedule& schedule;
  void* any_address;  ///< With no keys nothing is read, but a map needs a valid one.

  /// For loads of 64 rows of a tile.
  Status map_resident(CUtensorMap& map, const Operand& operand, int columns) const {
    const int pack = 1 << schedule.pack_shift;
    return make(map, operand, problem.queries, columns, problem.heads, pack, 64 / pack);
  }

  /// For loads of one key block.
  Status map_streamed(CUtensorMap& map, const Operand& operand, int columns, int heads) const {
    return make(map, problem.keys.rows == 0 ? Operand{any_address} : operand, problem.keys, columns,
                heads, 1, schedule.block_n.value());
  }

  /// For loads of `rows` of one page.
  Status map_pages(CUtensorMap& map, const Operand& operand, int columns, int rows) const {
    return make_tensor_map(map, operand.data, {columns},
                           {{{problem.kv_heads, operand.stride[kHead], 1},
                             {problem.pages.size.value(), operand.stride[kRow], rows},
                             {problem.pages.count, operand.stride[kOuter], 1}}});
  }

 private:
  Status make(CUtensorMap& map, const Operand& operand, const Side& side, int columns, int heads,
              int box_heads, int box_rows) const {
    const int rows = max(side.rows, 1);
    return make_tensor_map(map, operand.data, {columns},
                           {{{heads, operand.stride[kHead], box_heads},
                             {rows, operand.stride[kRow], box_rows},
                             {side.varlen() ? rows : problem.batch, operand.stride[kOuter], 1}}});
  }
};

}  // namespace instride::attention::sm90
