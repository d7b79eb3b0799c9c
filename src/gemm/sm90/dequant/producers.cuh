// The dequantising kernel's producers. a comes by TMA, by gathering, or from quants.
#pragma once

#include "gemm/sm90/dequant/a_dequantizer.cuh"
#include "gemm/sm90/dequant/storage.cuh"
#include "gemm/sm90/tma_operand.cuh"
#include "quant/dequantize.hpp"

namespace instride::gemm::sm90::dequant {

/// A whole warp.
template <class ScalesLoader, class T>
INSTRIDE_DEVICE void load_b(const Params& params, Storage<T>& shared) {
  using State = PipelineState<kMaxBStages>;
  load_quantized_b<ScalesLoader>(
      params, shared.tiles, shared.b_pipeline, params.b_stages,
      [&](State at) { return shared_address(shared.b_slabs(params, at)); },
      [&](State at) { return shared.b_scales(params, at) + lane_index(); });
}

/// A whole warp. Each block loads half of a, for both.
template <class T>
INSTRIDE_DEVICE void load_plain_a(const Params& params, Storage<T>& shared) {
  const Work& work = params.work;
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<kAStages> state;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    const Range steps = steps_of_a(work.schedule, tile);
    const int rows = (tile.rows + params.a_box - 1) & -params.a_box;
    for (int k = steps.begin * kQuantizedStepK; k < steps.end * kQuantizedStepK;
         k += 64, state.advance()) {
      Barrier& full = shared.a_pipeline.acquire(state);
      __syncwarp();
      if (!elect_one()) continue;
      full.arrive_expecting(rows * kPanelRowBytes);
      load_shared_rows(params.a, work.a, shared.a[state.stage()].panels->address(),
                       {tile.first_row, tile.first_row + rows}, params.a_box, k, 0, full);
    }
  }
  shared.a_pipeline.drain(state, kAStages);
}

/// A whole warp. It loads the slabs that this block dequantises.
template <class T>
INSTRIDE_DEVICE void load_quantized_a(const Params& params, Storage<T>& shared) {
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<kAQuantStages> state;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    const Range steps = steps_of_a(params.work.schedule, tile);
    const quant::Segment segment = params.a_quant.segment_of(tile);
    const SlabLoader loader(params.a_quant, params.a, params.work.a, segment);
    const int2 lines = own_lines_of_a(tile);
    const int slabs = own_slabs_of_a(tile), slab_bytes = params.a_quant.slab_bytes;
    ScaleLoader scales(params.a_quant, segment, lines, tile.first_row + tile.rows, steps.begin);
    for (int step = steps.begin; step < steps.end; ++step, state.advance()) {
      Barrier& full = shared.a_quant_pipeline.acquire(state);
      __syncwarp();
      if (elect_one()) {
        full.arrive_expecting(slabs * slab_bytes);
        loader.load<false>(shared_address(shared.a_quant(state)), slab_bytes, lines, slabs, step,
                           full);
      }
      __syncwarp();
      scales.load(shared.a_scales[state.stage()].words[0] + lane_index(), full);
    }
  }
  wait_for_copies();
}

/// Copies the rows of a that are one tile's tokens. In a pass a thread takes a chunk of a row.
template <class T>
class TokenCopier {
 public:
  INSTRIDE_DEVICE TokenCopier(const Operand& a, const Tile& tile, int thread)
      : row_(thread / 8),
        chunk_(thread % 8),
        rows_(tile.rows),
        left_(a.matrix.columns - 8 * chunk_) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = a.tokens[tile.first_row + min(16 * pass + row_, tile.rows - 1)];
      sources_[pass] = a.matrix.at<T>(0, token, 0) + 8 * chunk_;
    }
  }

  /// The next 64 of K.
  INSTRIDE_DEVICE void copy(const Tile64<T>* panels) {
    const std::uint32_t target = panels->address() + panels->offset(row_, chunk_);
    const int bytes = 2 * clamp(left_, 0, 8);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass % 2 == 0 && 16 * pass >= rows_) break;
      copy_async(target + 16 * pass * kPanelRowBytes, sources_[pass], bytes);
    }
#pragma unroll
    for (const T*& source : sources_) source = unhoisted(source + 64);
    left_ -= 64;
  }

 private:
  static constexpr int kPasses = kMaxRows / 16;

  const int row_, chunk_, rows_;
  int left_;
  const T* sources_[kPasses];
};

/// A stage is committed two later, once its copies have landed.
template <class T>
INSTRIDE_DEVICE void gather_a(const Params& params, Storage<T>& shared) {
  constexpr int kLag = 2;
  const Work& work = params.work;
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<kAStages> state, announced;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    const int stages = 2 * steps_of_a(work.schedule, tile).size();
    if (stages == 0) continue;
    TokenCopier<T> copier(work.a, tile, threadIdx.x % kWarpgroupThreads);
#pragma unroll 1
    for (int done = 0; done < stages + kLag; ++done) {
      if (done < stages) {
        shared.a_pipeline.acquire(state);
        copier.copy(shared.a[state.stage()].panels);
        state.advance();
      }
      wait_for_earlier_copies<kLag>();
      if (done < kLag) continue;
      warp_publish_stores();
      shared.a_pipeline.warp_commit(announced);
      announced.advance();
    }
  }
}

/// Each block dequantises every other panel of a stage, and copies it to the other.
template <class T, class Traits, bool Across>
INSTRIDE_DEVICE void dequantize_a(const Params& params, Storage<T>& shared, unsigned warp) {
  using Dequantizer = ADequantizer<T, Traits, Across>;
  constexpr int kStages = kAStages - 1;
  const Dequantizer dequantizer(warp, threadIdx.x % 32);
  const int panel = warp % 4 / 2 * 2 + cluster_rank();
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<kAQuantStages> quant_state;
  PipelineState<kAStages> state;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    const bool dequantizes = 64 * panel < tile.rows, receives = 64 * (panel ^ 1) < tile.rows;
#pragma unroll 1
    for (int left = steps_of_a(params.work.schedule, tile).size(); left > 0; --left) {
      shared.a_quant_pipeline.wait(quant_state);
#pragma unroll 1
      for (unsigned half = 0; half < 2; ++half, state.advance_within(kStages)) {
        const auto loaded = dequantizer.load(shared.a_quant(quant_state),
                                             shared.a_scales[quant_state.stage()], half);
        Barrier& full = shared.a_pipeline.acquire(state);
        unsigned char* own =
            shared.a[state.stage()].panels[panel].bytes + warp % 2 * Dequantizer::kWarpBytes;
        if (dequantizes) dequantizer.dequantize(loaded, own, half);
        warp_publish_stores();
        if (elect_one()) {
          full.arrive_expecting(receives ? Dequantizer::kWarpBytes : 0);
          if (dequantizes) copy_to_other_block(shared_address(own), Dequantizer::kWarpBytes, full);
        }
        __syncwarp();
      }
      shared.a_quant_pipeline.template warp_release<true>(quant_state);
    }
  }
  shared.a_pipeline.drain(state, kStages);
}

template <class T>
INSTRIDE_DEVICE void dequantize_a(const Params& params, Storage<T>& shared, int warp) {
  quant::with_format(params.a_quant.problem.format, [&]<class Traits>() {
    if constexpr (Traits::kCanQuantize) {
      params.work.a.mn_major
          ? dequantize_a<T, Traits, Traits::Element::kBits == 8>(params, shared, warp)
          : dequantize_a<T, Traits, false>(params, shared, warp);
    }
  });
}

}  // namespace instride::gemm::sm90::dequant
