// The rows and columns of a tile, in the kernels for few rows.
#pragma once

#include "gemm/common/work.hpp"

namespace instride::gemm::decode {

inline constexpr int kFewRows = 16, kMostRows = 64;

inline constexpr int kLargestCluster = 8;

/// The blocks of one wave. Clusters of more than two cannot cover the whole GPU.
constexpr int room_for_clusters(int sm_count) { return sm_count * 3 / 4; }

inline int mean_rows(const Gemm& gemm) {
  return gemm.grouping == Grouping::m ? ceil_div(gemm.rows, max(gemm.groups, 1)) : gemm.rows;
}

/// A group that overflows its tile reads its weights again, so there is room for twice the mean.
inline int tile_rows(const Gemm& gemm) {
  const int wanted = min(2 * min(mean_rows(gemm), kMostRows), gemm.rows);
  return static_cast<int>(std::bit_ceil<unsigned>(clamp(wanted, kFewRows, kMostRows)));
}

/// Grouped, as many as there may be if the rows are spread evenly.
inline std::int64_t tile_count(const Gemm& gemm, int rows, int columns) {
  const std::int64_t groups = gemm.grouping == Grouping::m ? clamp(gemm.groups, 1, gemm.rows) : 1;
  return groups * ceil_div(mean_rows(gemm), rows) * ceil_div(gemm.columns, columns);
}

/// Which column of b each of a tile's is. A gated activation needs each gate's up in its tile.
struct Columns {
  int count = 0;  ///< Of b.
  int width = 0;  ///< Of a tile.
  /// The tile's first half has gates and its second their ups. Otherwise its columns are adjacent.
  bool spread = false;
  Glu glu;

  static Columns of(const Gemm& gemm, const EpilogueParams& epilogue, int width) {
    const bool gated = epilogue.epilogue_kind == Epilogue::glu && epilogue.glu.gated;
    return {gemm.columns, width, gated && width / 2 % epilogue.glu.run.value() != 0, epilogue.glu};
  }

  /// May be `count` or more in the last tile.
  INSTRIDE_PORTABLE int at(int tile, int own) const {
    if (!spread) return tile * width + own;
    const int half = width / 2;
    return glu.gate_column(tile * half + (own & (half - 1))) + (own < half ? 0 : glu.run.value());
  }

  INSTRIDE_PORTABLE int existing(int tile, int own) const { return min(at(tile, own), count - 1); }
};

struct BlockTile {
  int column;  ///< Counts tiles.
  int first_row, rows;
  int group;
  Range steps;  ///< None if its rows belong to no group.
};

/// How the rows fall into tiles. Each group's are full but for its last.
struct RowTiles {
  int rows, height, groups;
  const int *ends, *tile_ends;  ///< As in `Schedule`. Null with no groups.

  static RowTiles of(const Schedule& schedule, int height) {
    return {schedule.rows, height, schedule.groups,
            schedule.grouping == Grouping::m ? schedule.ends : nullptr, schedule.tile_ends};
  }

#ifdef __CUDACC__
  /// It has no rows if there is no such tile.
  __device__ __forceinline__ BlockTile warp_find(int row_tile, int column, Range steps) const {
    constexpr unsigned kWholeWarp = ~0U;
    BlockTile tile{column, row_tile * height, 0, 0, steps};
    int end = rows;
    if (ends != nullptr) {
      // The groups that end before this tile, and the tiles and rows that they have.
      int before = 0, tiles = 0, begin = 0;
#pragma unroll 4
      for (int group = threadIdx.x % 32; group <= groups; group += 32) {
        const int tile_end = tile_ends[group], row_end = group < groups ? ends[group] : rows;
        if (tile_end <= row_tile) {
          ++before, tiles = tile_end, begin = row_end;
        } else {
          end = min(end, row_end);
        }
      }
      tile.group = __reduce_add_sync(kWholeWarp, before);
      tile.first_row = __reduce_max_sync(kWholeWarp, begin) +
                       (row_tile - __reduce_max_sync(kWholeWarp, tiles)) * height;
      end = __reduce_min_sync(kWholeWarp, end);
      if (tile.group >= groups) tile.steps = {};
    }
    tile.rows = min(end - tile.first_row, height);
    return tile;
  }
#endif
};

/// Stands in for the traits of a format.
struct SixteenBit : quant::DefaultTraits {
  static constexpr int kBlockElements = 1, kBlockBytes = 2;
};

/// What the address of a GGUF block in shared memory is a multiple of.
INSTRIDE_PORTABLE constexpr int alignment_of(int block_bytes) {
  return min(block_bytes & -block_bytes, 16);
}

/// The least odd multiple of `unit` that holds `bytes`. Lines so far apart meet different banks.
INSTRIDE_PORTABLE constexpr int odd_pitch(int bytes, int unit) {
  return (ceil_div(bytes, unit) | 1) * unit;
}

}  // namespace instride::gemm::decode
