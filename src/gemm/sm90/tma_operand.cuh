// How TMA loads a 16-bit operand.
#pragma once

#include "gemm/sm90/tile_scheduler.cuh"

namespace instride::gemm::sm90 {

/// A map's outer axes are the operand's rows and then its group. Grouped along K, the second is the
/// group's first row instead, so that rows before the group fall outside the map.
inline Status map_operand(CUtensorMap& map, const Operand& operand, const Work& work,
                          int box_rows) {
  if (operand.tokens != nullptr) return {};
  const Schedule& schedule = work.schedule;
  // With K = 0 nothing is read, and the operand may have no memory.
  const auto mapped = reinterpret_cast<std::uintptr_t>(work.epilogue.out.data) / 16 * 16;
  const Matrix m =
      schedule.k > 0 ? operand.matrix : Matrix{{reinterpret_cast<void*>(mapped), {}}, 1, 1};
  const MapAxis outer = schedule.grouping == Grouping::k
                            ? MapAxis{m.rows, m.row_stride(), 1}
                            : MapAxis{max(schedule.groups, schedule.splits), m.group_stride(), 1};
  return make_tensor_map(map, m.data, {m.columns},
                         {{{m.rows, m.row_stride(), box_rows}, outer, {1, 0, 1}}}, true);
}

/// From one thread: this block's half of the boxes for one step of a's `rows`, for both blocks.
INSTRIDE_DEVICE void load_shared_rows(const CUtensorMap& map, const Operand& a,
                                      std::uint32_t target, Range rows, int box, int k, int origin,
                                      Barrier& full) {
#pragma unroll 1
  for (int row = cluster_rank() * box; row < rows.size(); row += 2 * box) {
    const int line = rows.begin + row;
    load_box<true>(target + row * kPanelRowBytes, map, a.mn_major ? line : k,
                   {a.mn_major ? k : line, origin, 0}, full);
  }
}

}  // namespace instride::gemm::sm90
