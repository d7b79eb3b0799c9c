// What the roles of Hopper's 16-bit product kernel share.
#pragma once

#include "gemm/epilogue/tile_epilogue.cuh"
#include "gemm/sm90/tile_scheduler.cuh"

namespace instride::gemm::sm90::plain {

inline constexpr int kMostStages = 8;
inline constexpr int kGatherWarps = 2, kFinishWarps = kFinishThreads / 32;

struct Params {
  CUtensorMap a, b;  ///< Unset for an operand that is gathered.
  Work work;
  int a_box;  ///< The rows of a that one copy takes.
  bool gathers;
  /// No pair has a second tile, so the ring of stages may reach over the piece that follows it.
  bool one_tile_each;
  /// The blocks of a pair divide a tile's rows instead of its columns, and so share b instead of a.
  /// Only TMA can load for both, so this is how a is gathered.
  bool divides_rows;

  /// The rows that each block multiplies, out of a tile's.
  INSTRIDE_DEVICE int block_rows(int rows) const {
    const int unit = work.a.depth_outer ? kTransposedUnit : kUnit;
    return divides_rows ? ((rows + 1) / 2 + unit - 1) & -unit : rows;
  }

  /// With this block's rows alone, of which there may be none.
  INSTRIDE_DEVICE Tile own_part(Tile tile) const {
    const int share = block_rows(tile.rows), skipped = divides_rows ? cluster_rank() * share : 0;
    tile.first_row += skipped;
    tile.rows = clamp(tile.rows - skipped, 0, share);
    return tile;
  }

  INSTRIDE_DEVICE int squares_of_b() const { return divides_rows ? 4 : 2; }
};

/// A place in the ring of stages. A stage holds the squares of b and then the rows of a, so the
/// shorter a product's tiles, the more stages there are to cover the latency of memory.
class StageCursor {
 public:
  static constexpr int kRingBytes = 4 * (kBlockColumns + kMostRows) * kPanelRowBytes;
  static constexpr int kPieceBytes = sizeof(Piece<Float16>);

  /// Every tile of a product gives the same ring.
  INSTRIDE_DEVICE void fit(const Params& params, const Tile& tile) {
    const int rows = (params.block_rows(tile.tallest) + params.a_box - 1) & -params.a_box;
    bytes_ = (64 * params.squares_of_b() + rows) * kPanelRowBytes;
    const int room = kRingBytes + (params.one_tile_each ? kPieceBytes : 0);
    stages_ = 4;
#pragma unroll
    for (int more = 5; more <= kMostStages; ++more) stages_ += more * bytes_ <= room ? 1 : 0;
  }

  INSTRIDE_DEVICE operator PipelineState<kMostStages>() const { return cursor_; }
  INSTRIDE_DEVICE int stages() const { return stages_; }
  INSTRIDE_DEVICE int offset() const { return cursor_.stage() * bytes_; }
  INSTRIDE_DEVICE void advance() { cursor_.advance_within(stages_); }

 private:
  PipelineState<kMostStages> cursor_;
  int bytes_ = 0, stages_ = 0;
};

template <class T>
struct Storage {
  alignas(1024) unsigned char stages[StageCursor::kRingBytes];
  Piece<T> piece;
  /// For the gathering threads: four passes, by row of a pass.
  int4 tokens[kMostRows / 2 / 32][8];
  TileFeed tiles;
  Pipeline<kMostStages> stage_ring;
  Pipeline<1> piece_ring;

  INSTRIDE_DEVICE Tile64<T>* b(const StageCursor& cursor) {
    return reinterpret_cast<Tile64<T>*>(stages + cursor.offset());
  }

  INSTRIDE_DEVICE void initialize(bool gathers) {
    tiles.initialize(1 + (gathers ? kGatherWarps : 0) + kFinishWarps + kProductWarps);
    stage_ring.initialize(2 * kProductWarps, 1 + (gathers ? 32 * kGatherWarps : 0));
    piece_ring.initialize(kFinishWarps, kProductWarps);
    publish_barriers();
  }
};

}  // namespace instride::gemm::sm90::plain
