// What the roles of the expanding kernel share.
#pragma once

#include "gemm/sm90/consumer_epilogue.cuh"

namespace instride::gemm::sm90::expanding {

inline constexpr int kAStages = 4, kCodeStages = 2, kMostBStages = 8, kBRoom = 62 * 1024;

/// A stage of b is two slabs, and then their scales.
constexpr int b_stage_bytes_of(Format format) {
  return 2 * kSlabLines * pitch_of(format) + (quant::is_gguf(format) ? 0 : sizeof(StepScales));
}

constexpr int b_stages_of(Format format) {
  return min(kBRoom / b_stage_bytes_of(format), kMostBStages);
}

struct Params : ScaledParams {
  enum class Source : std::uint8_t { plain, gathered, quantized };

  Source a_source;
  int a_box;  ///< The rows of a plain a that one copy takes.
  int a_stages, b_stages, b_stage_bytes;
  CopyTargets targets[2];  ///< Of `out`, and of `activations`, if `Work::copies`.
};

/// a's codes come in steps of 128, also where b's are longer.
INSTRIDE_DEVICE Range steps_of_a(const Schedule& schedule, const Tile& tile) {
  const Range steps = steps_of(schedule, tile);
  const int times = schedule.step_depth / kScaledStepDepth;
  return {times * steps.begin, times * steps.end};
}

template <class T>
struct Storage {
  /// a's codes take the last one.
  union AStage {
    Tile64<T> squares[kMostRows / 64];
    unsigned char codes[kCodeStages][2][kSlabLines * kScaledStepDepth];
  };

  AStage a[kAStages];
  alignas(1024) unsigned char b[kBRoom];
  ShortPiece<T> pieces[2];
  StepScales a_scales[kCodeStages];
  TileFeed tiles;
  Pipeline<kAStages> a_ring;
  Pipeline<kCodeStages> code_ring;
  Pipeline<kMostBStages> b_ring;

  INSTRIDE_DEVICE unsigned char* a_codes(PipelineState<kCodeStages> at) {
    return a[kAStages - 1].codes[at.stage()][0];
  }

  INSTRIDE_DEVICE unsigned char* b_slabs(const Params& params, PipelineState<kMostBStages> at) {
    return b + at.stage() * params.b_stage_bytes;
  }

  INSTRIDE_DEVICE StepScales& b_scales(const Params& params, PipelineState<kMostBStages> at) {
    return *reinterpret_cast<StepScales*>(b_slabs(params, at) + 2 * params.b_side.slab_bytes);
  }

  INSTRIDE_DEVICE void initialize(const Params& params) {
    const bool plain = params.a_source == Params::Source::plain;
    const bool gathered = params.a_source == Params::Source::gathered;
    tiles.initialize(1 + kProductWarps + (plain ? 1 : gathered ? 4 : 5));
    a_ring.initialize((gathered ? 1 : 2) * kProductWarps, plain ? 1 : 4);
    code_ring.initialize(kWarpgroupThreads, 1 + 32);
    b_ring.initialize(kProductWarps, quant::is_gguf(params.b_side.codes.format) ? 1 : 1 + 32);
    publish_barriers();
  }
};

}  // namespace instride::gemm::sm90::expanding
