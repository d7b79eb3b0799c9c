// The roles that load for the Hopper forward kernel from a paged or E4M3 cache. One warp finds
// each step's rows and loads Q, one loads K, and one V. They use TMA where a step is whole boxes of
// pages, and otherwise cp.async.
#pragma once

#include "attention/sm90/forward/producer.cuh"

namespace instride::attention::sm90 {

template <class Config>
INSTRIDE_DEVICE void find_cached_rows(const Params& params, Storage<Config>& shared) {
  constexpr int kPasses = Config::kKeys / 32;
  auto& found = shared.found;
  PipelineState<Config::kQueryStages> q_cursor;
  PipelineState<kFoundSlots> cursor;
  for (unsigned ordinal = 0;; ++ordinal, q_cursor.advance()) {
    const Tile& tile = shared.tiles.wait(ordinal);
    const int steps = __reduce_max_sync(kWholeWarp, tile.steps);
    if (steps == 0) break;
    const CachedKeys keys(params.problem, params.schedule, tile);
    int first_key = tile.key_end;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      if (step == max(steps - kClaimSteps, 0)) shared.tiles.ask_for_next();
      first_key -= Config::kKeys;
      Pages::Place places[kPasses];
      keys.find(places, first_key + lane_index());
      found.acquire(cursor);
      auto& slot = found.slots[cursor.stage()];
      bool lacks_page = false;
#pragma unroll
      for (const Pages::Place& place : places) lacks_page |= !place.exists();
      const bool in_boxes = !warp_any(lacks_page) && params.page_boxes && keys.has(first_key) &&
                            keys.has(first_key + Config::kKeys - 1);
      if (in_boxes) {
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          if (lane_index() % kBoxKeys == 0)
            slot.boxes[(32 * i + lane_index()) / kBoxKeys] = places[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kPasses; ++i) {
          slot.rows[i % 2][lane_index() % 4][i / 2 * 8 + lane_index() / 4] =
              keys.row(i % 2 == 0 ? params.cached_k : params.cached_v, places[i / 2],
                       first_key + i / 2 * 32 + lane_index());
        }
      }
      if (lane_index() == 0)
        slot.kv_head = tile.kv_head, slot.exists = true, slot.in_boxes = in_boxes;
      found.full[cursor.stage()].arrive();
      __syncwarp();
      if (step == 0 && elect_one()) load_queries(params, shared, tile, q_cursor);
      __syncwarp();
    }
  }
  if (elect_one()) {
    found.acquire(cursor);
    found.slots[cursor.stage()].exists = false;
    for (auto& ring : shared.q_ring) ring.acquire(q_cursor).arrive();
  }
  __syncwarp();
  found.full[cursor.stage()].arrive();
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

/// `Which` is 0 for K, and 1 for V. A step stays in flight under the next one's copies, unless the
/// warp would be idle.
template <int Which, class Config, class Shared>
INSTRIDE_DEVICE void copy_cached_rows(const Params& params, Storage<Config>& shared,
                                      Shared (&stages)[Config::kStages],
                                      Pipeline<Config::kStages>& ring) {
  auto& found = shared.found;
  const WarpCachedRows<Config::kKeys, false> rows{Config::kGeneral && params.problem.e4m3};
  PipelineState<kFoundSlots> found_cursor;
  PipelineState<Config::kStages> cursor, due;
  bool is_due = false;
  const auto announce = [&] {
    if (!is_due) return;
    rows.expand(stages[due.stage()]);
    fence_for_async_reads();
    ring.commit(due);
  };
  const auto finish = [&] {
    wait_for_copies();
    announce();
    is_due = false;
  };
#pragma unroll 1
  for (;; cursor.advance()) {
    if (warp_any(!ring.is_free(cursor) ||
                 !found.full[found_cursor.stage()].is_complete(found_cursor.parity()))) {
      finish();
      found.full[found_cursor.stage()].wait(found_cursor.parity());
      ring.acquire(cursor);
      __syncwarp();
    }
    const auto& slot = found.slots[found_cursor.stage()];
    if (!warp_any(slot.exists)) return finish();
    if (warp_any(slot.in_boxes)) {
      load_boxes(stages[cursor.stage()], Which == 0 ? params.k : params.v, slot,
                 ring.acquire(cursor));
      found.empty[found_cursor.stage()].arrive();
      found_cursor.advance();
      if (is_due) finish();
      continue;
    }
    const auto* own = static_cast<const char* const*>(
        __builtin_assume_aligned(slot.rows[Which][lane_index() / 8], 16));
    rows.copy(stages[cursor.stage()], Which == 0 ? params.cached_k : params.cached_v,
              [&](int i) { return own[i]; });
    found.empty[found_cursor.stage()].arrive();
    found_cursor.advance();
    wait_for_earlier_copies<1>();
    announce();
    due = cursor;
    is_due = true;
  }
}

}  // namespace instride::attention::sm90
