// What the roles of the dequantising kernel share.
#pragma once

#include "gemm/sm90/consumer_epilogue.cuh"

namespace instride::gemm::sm90::dequant {

inline constexpr int kAStages = 4, kAQuantStages = 2, kMaxBStages = 8, kBRoom = 62 * 1024;

/// A stage of b is two slabs, and then their scales.
constexpr int b_stage_bytes_of(Format format) {
  const int scales = quant::is_gguf(format) ? 0 : quant::is_int4(format) ? 2 : 1;
  return 2 * kSlabLines * pitch_of(format) + scales * sizeof(StepScales);
}

constexpr int b_stages_of(Format format) {
  return min(kBRoom / b_stage_bytes_of(format), kMaxBStages);
}

struct Params : QuantizedParams {
  enum class Source : std::uint8_t { plain, gathered, quantized };

  Source a_source;
  int a_box;  ///< The rows of a plain a that one copy takes.
  int a_stages, b_stages, b_stage_bytes;
  CopyTargets targets[2];  ///< Of `out`, and of `activations`, if `Work::copies`.
};

/// a's quants come in steps of 128, also where b's are longer.
INSTRIDE_DEVICE Range steps_of_a(const Schedule& schedule, const Tile& tile) {
  const Range steps = steps_of(schedule, tile);
  const int times = schedule.step_k / kQuantizedStepK;
  return {times * steps.begin, times * steps.end};
}

template <class T>
struct Storage {
  /// a's quants take the last one.
  union AStage {
    Tile64<T> panels[kMaxRows / 64];
    unsigned char quants[kAQuantStages][2][kSlabLines * kQuantizedStepK];
  };

  AStage a[kAStages];
  alignas(1024) unsigned char b[kBRoom];
  ShortSubtile<T> subtiles[2];
  StepScales a_scales[kAQuantStages];
  TileScheduler tiles;
  Pipeline<kAStages> a_pipeline;
  Pipeline<kAQuantStages> a_quant_pipeline;
  Pipeline<kMaxBStages> b_pipeline;

  INSTRIDE_DEVICE unsigned char* a_quant(PipelineState<kAQuantStages> at) {
    return a[kAStages - 1].quants[at.stage()][0];
  }

  INSTRIDE_DEVICE unsigned char* b_slabs(const Params& params, PipelineState<kMaxBStages> at) {
    return b + at.stage() * params.b_stage_bytes;
  }

  INSTRIDE_DEVICE std::uint32_t* b_scales(const Params& params, PipelineState<kMaxBStages> at) {
    return reinterpret_cast<std::uint32_t*>(b_slabs(params, at) + 2 * params.b_quant.slab_bytes);
  }

  INSTRIDE_DEVICE void initialize(const Params& params) {
    const bool plain = params.a_source == Params::Source::plain;
    const bool gathered = params.a_source == Params::Source::gathered;
    tiles.initialize(1 + kConsumerWarps + (plain ? 1 : gathered ? 4 : 5));
    a_pipeline.initialize((gathered ? 1 : 2) * kConsumerWarps, plain ? 1 : 4);
    a_quant_pipeline.initialize(kWarpgroupThreads, 1 + 32);
    b_pipeline.initialize(kConsumerWarps,
                          quant::is_gguf(params.b_quant.problem.format) ? 1 : 1 + 32);
    publish_barriers();
  }
};

}  // namespace instride::gemm::sm90::dequant
