// The Hopper forward kernel's producers for a paged or E4M3 KV cache. One warp locates each key
// block's rows and loads Q, one loads K, and one V. They use TMA where a block is whole boxes of
// pages, and otherwise cp.async.
#pragma once

#include "attention/sm90/forward/producer.cuh"

namespace instride::attention::sm90 {

template <class Config>
INSTRIDE_DEVICE void locate_kv_rows(const Params& params, Storage<Config>& shared) {
  constexpr int kPerLane = Config::kBlockN / 32;
  auto& located = shared.located;
  PipelineState<Config::kQueryStages> q_state;
  PipelineState<kLocatedSlots> state;
  for (unsigned nth = 0;; ++nth, q_state.advance()) {
    const Tile& tile = shared.tiles.wait(nth);
    const int steps = __reduce_max_sync(kWholeWarp, tile.steps);
    if (steps == 0) break;
    const KvSource keys(params.problem, params.schedule, tile);
    auto blocks = KeyBlocks<Config::kBlockN>::before(tile);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      if (step == max(steps - kPrefetchSteps, 0)) shared.tiles.prefetch_next();
      blocks.advance();
      const int first_key = blocks.current().first_key;
      Pages::Place places[kPerLane];
      keys.locate(places, first_key + lane_index());
      located.pipeline.acquire(state);
      auto& slot = located.slots[state.stage()];
      bool lacks_page = false;
#pragma unroll
      for (const Pages::Place& place : places) lacks_page |= !place.exists();
      const bool in_boxes = !warp_any(lacks_page) && params.page_boxes && keys.has(first_key) &&
                            keys.has(first_key + Config::kBlockN - 1);
      if (in_boxes) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (lane_index() % kBoxKeys == 0)
            slot.boxes[(32 * i + lane_index()) / kBoxKeys] = places[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kPerLane; ++i) {
          slot.rows[i % 2][lane_index() % 4][i / 2 * 8 + lane_index() / 4] =
              keys.row(i % 2 == 0 ? params.k_rows : params.v_rows, places[i / 2],
                       first_key + i / 2 * 32 + lane_index());
        }
      }
      if (lane_index() == 0)
        slot.kv_head = tile.kv_head, slot.exists = true, slot.in_boxes = in_boxes;
      located.pipeline.commit(state);
      __syncwarp();
      if (step == 0 && elect_one()) load_queries(params, shared, tile, q_state);
      __syncwarp();
    }
  }
  if (elect_one()) {
    located.pipeline.acquire(state);
    located.slots[state.stage()].exists = false;
    for (auto& pipeline : shared.q_pipeline) pipeline.acquire(q_state).arrive();
  }
  __syncwarp();
  located.pipeline.commit(state);
}

/// Every lane arrives at `full`.
template <class Shared, class Slot>
INSTRIDE_DEVICE void load_boxes(Shared& target, const CUtensorMap& map, const Slot& slot,
                                Barrier& full) {
  __syncwarp();
  if (elect_one()) {
    full.arrive_expecting(sizeof(Shared));
#pragma unroll
    for (int i = 0; i < Shared::kRows / kBoxKeys; ++i) {
      const int3 at{slot.kv_head, slot.boxes[i].row, slot.boxes[i].outer};
#pragma unroll
      for (int panel = 0; panel < Shared::kPanels; ++panel) {
        load_box(target.address() + target.offset(i * kBoxKeys, 8 * panel), map,
                 panel * kPanelColumns, at, full);
      }
    }
  } else {
    full.arrive();
  }
  __syncwarp();
}

/// `Which` is 0 for K, and 1 for V. A block stays in flight under the next one's copies, unless the
/// warp would be idle.
template <int Which, class Config, class Shared>
INSTRIDE_DEVICE void copy_kv_rows(const Params& params, Storage<Config>& shared,
                                  Shared (&stages)[Config::kStages],
                                  Pipeline<Config::kStages>& pipeline) {
  auto& located = shared.located;
  const WarpKvCopy<Config::kBlockN, false> rows{Config::kGeneral && params.problem.e4m3};
  PipelineState<kLocatedSlots> located_state;
  PipelineState<Config::kStages> state, due;
  bool is_due = false;
  const auto announce = [&] {
    if (!is_due) return;
    rows.dequantize(stages[due.stage()]);
    fence_for_async_reads();
    pipeline.commit(due);
  };
  const auto finish = [&] {
    wait_for_copies();
    announce();
    is_due = false;
  };
#pragma unroll 1
  for (;; state.advance()) {
    if (warp_any(!pipeline.is_free(state) || !located.pipeline.is_full(located_state))) {
      finish();
      located.pipeline.wait(located_state);
      pipeline.acquire(state);
      __syncwarp();
    }
    const auto& slot = located.slots[located_state.stage()];
    if (!warp_any(slot.exists)) return finish();
    if (warp_any(slot.in_boxes)) {
      load_boxes(stages[state.stage()], Which == 0 ? params.k : params.v, slot,
                 pipeline.acquire(state));
      located.pipeline.template warp_release<true>(located_state);
      if (is_due) finish();
      continue;
    }
    const auto* own = static_cast<const char* const*>(
        __builtin_assume_aligned(slot.rows[Which][lane_index() / 8], 16));
    rows.copy(stages[state.stage()], Which == 0 ? params.k_rows : params.v_rows,
              [&](int i) { return own[i]; });
    located.pipeline.template warp_release<true>(located_state);
    wait_for_earlier_copies<1>();
    announce();
    due = state;
    is_due = true;
  }
}

}  // namespace instride::attention::sm90
