// What the roles of the Hopper product kernel share, and how they learn of their tiles.
#pragma once

#include "device/launch.cuh"
#include "device/tma.cuh"
#include "gemm/gpu/piece.cuh"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm::sm90 {

inline constexpr int kMostStages = 8;
inline constexpr int kGatherWarps = 2, kFinishWarps = kFinishThreads / 32, kProductWarps = 8;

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
    const int share = block_rows(tile.rows), skipped = divides_rows ? rank_in_pair() * share : 0;
    tile.first_row += skipped;
    tile.rows = clamped(tile.rows - skipped, 0, share);
    return tile;
  }

  INSTRIDE_DEVICE int squares_of_b() const { return divides_rows ? 4 : 2; }
};

/// The block of columns that this block loads, of the two in a pair's tile.
INSTRIDE_DEVICE int own_block(const Tile& tile) { return 2 * tile.column + rank_in_pair(); }

/// The tiles of a pair, the last of which has no rows. One thread of the first block writes them
/// to both, and each warp that reads keeps its own cursor.
class TileFeed {
 public:
  static constexpr int kSlots = 4;
  /// The loader asks for the next tile with this many steps left: soon enough to hide the claim,
  /// and no sooner, since a tile claimed early may wait while another pair is idle.
  static constexpr int kClaimSteps = 6;

  INSTRIDE_DEVICE void initialize(int reading_warps) {
    ring_.initialize(2 * reading_warps);
    asked_.initialize(1);
  }

  INSTRIDE_DEVICE Tile warp_take(Cursor<kSlots>& cursor) {
    ring_.wait(cursor);
    Tile tile = tiles_[cursor.stage()];
    // A reduction's result lies in a uniform register, and so does all that follows from it.
    const auto make_uniform = [](auto&... fields) {
      ((fields = __reduce_max_sync(kWholeWarp, fields)), ...);
    };
    auto& [rows, first_row, column, group, tallest, steps, first_depth, depth_origin] = tile;
    make_uniform(rows, first_row, column, group, tallest, steps, first_depth, depth_origin);
    __syncwarp();
    if (lane_index() == 0) ring_.release_in(0, cursor);
    cursor.advance();
    return tile;
  }

  /// From one thread of the first block, once for each tile that has rows.
  INSTRIDE_DEVICE void ask_for_next() { asked_.arrive(); }

  /// A pair's first tile is its own index. Without a counter the pairs then take turns.
  INSTRIDE_DEVICE void run(const Work& work, Tile tile) {
    const int pairs = static_cast<int>(gridDim.x / 2);
    int number = static_cast<int>(blockIdx.x / 2);
    Cursor<kSlots> cursor;
    for (;; cursor.advance()) {
      Barrier& full = ring_.acquire(cursor);
      for (int rank = 0; rank < 2; ++rank) full.send_to(rank, tiles_[cursor.stage()], tile);
      if (tile.rows == 0) break;
      asked_.wait_idly(cursor.stage() % 2);
      number = pairs + (work.counter != nullptr ? atomicAdd(work.counter, 1) : number);
      tile = work.schedule.tile(number);
    }
    // This block must outlive the other's last signal to it.
    ring_.acquire_idly(Cursor<kSlots>(cursor.stage() + kSlots * (cursor.parity() + 1)));
  }

 private:
  Tile tiles_[kSlots];
  Ring<kSlots> ring_;
  Barrier asked_;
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

  INSTRIDE_DEVICE operator Cursor<kMostStages>() const { return cursor_; }
  INSTRIDE_DEVICE int stages() const { return stages_; }
  INSTRIDE_DEVICE int offset() const { return cursor_.stage() * bytes_; }
  INSTRIDE_DEVICE void advance() { cursor_.advance_within(stages_); }

 private:
  Cursor<kMostStages> cursor_;
  int bytes_ = 0, stages_ = 0;
};

template <class T>
struct Storage {
  alignas(1024) unsigned char stages[StageCursor::kRingBytes];
  Piece<T> piece;
  /// For the gathering threads: four passes, by row of a pass.
  int4 tokens[kMostRows / 2 / 32][8];
  TileFeed tiles;
  Ring<kMostStages> stage_ring;
  Ring<1> piece_ring;

  INSTRIDE_DEVICE Square<T>* b(const StageCursor& cursor) {
    return reinterpret_cast<Square<T>*>(stages + cursor.offset());
  }

  INSTRIDE_DEVICE void initialize(bool gathers) {
    tiles.initialize(1 + (gathers ? kGatherWarps : 0) + kFinishWarps + kProductWarps);
    stage_ring.initialize(2 * kProductWarps, 1 + (gathers ? 32 * kGatherWarps : 0));
    piece_ring.initialize(kFinishWarps, kProductWarps);
    publish_barriers();
  }
};

}  // namespace instride::gemm::sm90
