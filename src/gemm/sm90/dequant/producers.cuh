// The roles that bring a into the expanding kernel: by TMA, by gathering, and from codes.
#pragma once

#include "gemm/sm90/dequant/a_dequantizer.cuh"
#include "gemm/sm90/dequant/storage.cuh"
#include "gemm/sm90/tma_operand.cuh"
#include "quant/decode.hpp"

namespace instride::gemm::sm90::expanding {

/// A whole warp. Each block loads half of a, for both.
template <class T>
INSTRIDE_DEVICE void load_plain_a(const Params& params, Storage<T>& shared) {
  const Work& work = params.work;
  PipelineState<TileFeed::kSlots> tile_cursor;
  PipelineState<kAStages> cursor;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    const Range steps = steps_of_a(work.schedule, tile);
    const int rows = (tile.rows + params.a_box - 1) & -params.a_box;
    for (int depth = steps.begin * kScaledStepDepth; depth < steps.end * kScaledStepDepth;
         depth += 64, cursor.advance()) {
      Barrier& full = shared.a_ring.acquire(cursor);
      __syncwarp();
      if (!elect_one()) continue;
      full.arrive_expecting(rows * kPanelRowBytes);
      load_shared_rows(params.a, work.a, shared.a[cursor.stage()].squares->address(),
                       {tile.first_row, tile.first_row + rows}, params.a_box, depth, 0, full);
    }
  }
  shared.a_ring.drain(cursor, kAStages);
}

/// A whole warp. It loads the slabs that this block expands.
template <class T>
INSTRIDE_DEVICE void load_a_codes(const Params& params, Storage<T>& shared) {
  PipelineState<TileFeed::kSlots> tile_cursor;
  PipelineState<kCodeStages> cursor;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    const Range steps = steps_of_a(params.work.schedule, tile);
    const quant::Stretch stretch = params.a_side.stretch_of(tile);
    const SlabLoader loader(params.a_side, params.a, params.work.a, stretch);
    const int2 lines = own_lines_of_a(tile);
    const int slabs = own_slabs_of_a(tile), slab_bytes = params.a_side.slab_bytes;
    ScaleLoader scales(params.a_side, stretch, lines, tile.first_row + tile.rows, steps.begin);
    for (int step = steps.begin; step < steps.end; ++step, cursor.advance()) {
      Barrier& full = shared.code_ring.acquire(cursor);
      __syncwarp();
      if (elect_one()) {
        full.arrive_expecting(slabs * slab_bytes);
        loader.load<false>(shared_address(shared.a_codes(cursor)), slab_bytes, lines, slabs, step,
                           full);
      }
      __syncwarp();
      scales.load(shared.a_scales[cursor.stage()].words[0] + lane_index(), full);
    }
  }
  wait_for_copies();
}

/// A stage is announced two later, once its copies have landed.
template <class T>
INSTRIDE_DEVICE void gather_a(const Params& params, Storage<T>& shared) {
  constexpr int kLag = 2;
  const Work& work = params.work;
  PipelineState<TileFeed::kSlots> tile_cursor;
  PipelineState<kAStages> cursor, announced;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    const int stages = 2 * steps_of_a(work.schedule, tile).size();
    if (stages == 0) continue;
    TokenCopier<T> copier(work.a, tile, threadIdx.x % kWarpgroupThreads);
#pragma unroll 1
    for (int done = 0; done < stages + kLag; ++done) {
      if (done < stages) {
        shared.a_ring.acquire(cursor);
        copier.copy(shared.a[cursor.stage()].squares);
        cursor.advance();
      }
      wait_for_earlier_copies<kLag>();
      if (done < kLag) continue;
      warp_publish_stores();
      shared.a_ring.warp_commit(announced);
      announced.advance();
    }
  }
}

/// Each block expands every other square of a stage, and copies it to the other.
template <class T, class Codec, bool Across>
INSTRIDE_DEVICE void expand_a(const Params& params, Storage<T>& shared, unsigned warp) {
  using Expander = AExpander<T, Codec, Across>;
  constexpr int kStages = kAStages - 1;
  const Expander expander(warp, threadIdx.x % 32);
  const int square = warp % 4 / 2 * 2 + cluster_rank();
  PipelineState<TileFeed::kSlots> tile_cursor;
  PipelineState<kCodeStages> code_cursor;
  PipelineState<kAStages> cursor;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    const bool expands = 64 * square < tile.rows, receives = 64 * (square ^ 1) < tile.rows;
#pragma unroll 1
    for (int left = steps_of_a(params.work.schedule, tile).size(); left > 0; --left) {
      shared.code_ring.wait(code_cursor);
#pragma unroll 1
      for (unsigned half = 0; half < 2; ++half, cursor.advance_within(kStages)) {
        const auto loaded =
            expander.load(shared.a_codes(code_cursor), shared.a_scales[code_cursor.stage()], half);
        Barrier& full = shared.a_ring.acquire(cursor);
        unsigned char* own =
            shared.a[cursor.stage()].squares[square].bytes + warp % 2 * Expander::kWarpBytes;
        if (expands) expander.expand(loaded, own, half);
        warp_publish_stores();
        if (elect_one()) {
          full.arrive_expecting(receives ? Expander::kWarpBytes : 0);
          if (expands) copy_to_other_block(shared_address(own), Expander::kWarpBytes, full);
        }
        __syncwarp();
      }
      shared.code_ring.template warp_release<true>(code_cursor);
    }
  }
  shared.a_ring.drain(cursor, kStages);
}

template <class T>
INSTRIDE_DEVICE void expand_a(const Params& params, Storage<T>& shared, int warp) {
  quant::with_decoder(params.a_side.codes.format, [&]<class Codec>() {
    if constexpr (!quant::is_gguf(Codec::kFormat)) {
      params.work.a.depth_outer
          ? expand_a<T, Codec, Codec::Element::kBits == 8>(params, shared, warp)
          : expand_a<T, Codec, false>(params, shared, warp);
    }
  });
}

}  // namespace instride::gemm::sm90::expanding
