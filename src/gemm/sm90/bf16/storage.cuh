// What the roles of Hopper's 16-bit GEMM kernel share.
#pragma once

#include "gemm/epilogue/tile_epilogue.cuh"
#include "gemm/sm90/tile_scheduler.cuh"

namespace instride::gemm::sm90::bf16 {

inline constexpr int kMaxStages = 8;
inline constexpr int kGatherWarps = 2, kEpilogueWarps = kEpilogueThreads / 32;

struct Params {
  CUtensorMap a, b;  ///< Unset for an operand that is gathered.
  Work work;
  int a_box;  ///< The rows of a that one copy takes.
  bool gathers;
  /// No cluster has a second tile, so the stages may reach over the subtile that follows them.
  bool one_tile_each;
  /// The blocks of a cluster divide a tile's rows instead of its columns, and so share b instead of
  /// a. Only TMA can load for both, so this is how a is gathered.
  bool divides_rows;

  /// The rows that each block multiplies, out of a tile's.
  INSTRIDE_DEVICE int block_rows(int rows) const {
    const int unit = work.a.mn_major ? kMMajorUnit : kUnit;
    return divides_rows ? ((rows + 1) / 2 + unit - 1) & -unit : rows;
  }

  /// With this block's rows alone, of which there may be none.
  INSTRIDE_DEVICE Tile own_part(Tile tile) const {
    const int share = block_rows(tile.rows), skipped = divides_rows ? cluster_rank() * share : 0;
    tile.first_row += skipped;
    tile.rows = clamp(tile.rows - skipped, 0, share);
    return tile;
  }

  INSTRIDE_DEVICE int panels_of_b() const { return divides_rows ? 4 : 2; }
};

/// A pipeline state whose stages have a size that is set at run time. A stage holds the panels of b
/// and then the rows of a, so the shorter a GEMM's tiles, the more stages there are to cover the
/// latency of memory.
class StageState {
 public:
  static constexpr int kPipelineBytes = 4 * (kBlockColumns + kMaxRows) * kPanelRowBytes;
  static constexpr int kSubtileBytes = sizeof(Subtile<Float16>);

  /// Every tile of a GEMM gives the same stages.
  INSTRIDE_DEVICE void fit(const Params& params, const Tile& tile) {
    const int rows = (params.block_rows(tile.tallest) + params.a_box - 1) & -params.a_box;
    bytes_ = (64 * params.panels_of_b() + rows) * kPanelRowBytes;
    const int room = kPipelineBytes + (params.one_tile_each ? kSubtileBytes : 0);
    stages_ = 4;
#pragma unroll
    for (int more = 5; more <= kMaxStages; ++more) stages_ += more * bytes_ <= room ? 1 : 0;
  }

  INSTRIDE_DEVICE operator PipelineState<kMaxStages>() const { return state_; }
  INSTRIDE_DEVICE int stages() const { return stages_; }
  INSTRIDE_DEVICE int offset() const { return state_.stage() * bytes_; }
  INSTRIDE_DEVICE void advance() { state_.advance_within(stages_); }

 private:
  PipelineState<kMaxStages> state_;
  int bytes_ = 0, stages_ = 0;
};

template <class T>
struct Storage {
  alignas(1024) unsigned char stages[StageState::kPipelineBytes];
  Subtile<T> subtile;
  /// For the gathering threads: four passes, by row of a pass.
  int4 tokens[kMaxRows / 2 / 32][8];
  TileScheduler tiles;
  Pipeline<kMaxStages> stage_pipeline;
  Pipeline<1> subtile_pipeline;

  INSTRIDE_DEVICE Tile64<T>* b(const StageState& state) {
    return reinterpret_cast<Tile64<T>*>(stages + state.offset());
  }

  INSTRIDE_DEVICE void initialize(bool gathers) {
    tiles.initialize(1 + (gathers ? kGatherWarps : 0) + kEpilogueWarps + kConsumerWarps);
    stage_pipeline.initialize(2 * kConsumerWarps, 1 + (gathers ? 32 * kGatherWarps : 0));
    subtile_pipeline.initialize(kEpilogueWarps, kConsumerWarps);
    publish_barriers();
  }
};

}  // namespace instride::gemm::sm90::bf16
