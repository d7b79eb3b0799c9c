// What the roles of the Hopper forward kernel share, and the role that loads.
#pragma once

#include "attention/common/kv_source.cuh"
#include "attention/common/row_format.cuh"
#include "attention/common/staged_bias.cuh"
#include "attention/sm90/tile_scheduler.cuh"
#include "device/store.cuh"

namespace instride::attention::sm90 {

struct Params {
  CUtensorMap q, k, v;  ///< With a cache, the last two are set only with `page_boxes`.
  Problem problem;
  Schedule schedule;
  ResultFormat out;
  Claims claims;
  CachedOperand cached_k, cached_v;
  BiasStaging bias_staging;
  bool page_boxes;  ///< Pages hold 16-bit elements, in whole boxes.
};

inline constexpr int kFoundSlots = 2;
/// Of a box that TMA loads from a page.
inline constexpr int kBoxKeys = 16;

/// Where the rows of a cache's next steps lie.
template <int Keys>
struct FoundRows {
  struct alignas(16) Slot {
    const char* rows[2][4][Keys / 4];     ///< Of K and V, by the row's remainder and quotient by 4.
    Pages::Place boxes[Keys / kBoxKeys];  ///< With `kv_head`, instead of the rows if `in_boxes`.
    int kv_head;
    bool exists, in_boxes;
  };

  Slot slots[kFoundSlots];
  Barrier full[kFoundSlots], empty[kFoundSlots];

  INSTRIDE_DEVICE void initialize() {
    for (int i = 0; i < kFoundSlots; ++i) full[i].initialize(32), empty[i].initialize(2 * 32);
  }

  INSTRIDE_DEVICE void acquire(PipelineState<kFoundSlots> at) {
    empty[at.stage()].wait(at.parity() ^ 1);
  }
};

template <class Config>
struct Storage {
  using T = typename Config::Element;

  SharedTile<T, 64, Config::kHeadSize> q[Config::kWarpgroups][Config::kQueryStages];
  SharedTile<T, Config::kKeys, Config::kHeadSize> k[Config::kStages];
  SharedTile<T, Config::kKeys, Config::kValueSize> v[Config::kStages];
  std::conditional_t<Config::kTransposeInShared, SharedTranspose, ShuffleTranspose>
      transposes[4 * Config::kWarpgroups];
  Optional<Config::kStagesBias, SharedBias<Config::kKeys, false>[4 * Config::kWarpgroups]> bias;
  TileFeed<Config::kQueryStages> tiles;
  bool faulty;  ///< The call has a bad offset or length.
  Pipeline<Config::kQueryStages> q_ring[Config::kWarpgroups];
  Pipeline<Config::kStages> k_ring;
  Pipeline<Config::kStages> v_ring;
  Optional<Config::kCached, FoundRows<Config::kKeys>> found;
};

/// From one thread.
template <class Config>
INSTRIDE_DEVICE void load_queries(const Params& params, Storage<Config>& shared, const Tile& tile,
                                  PipelineState<Config::kQueryStages> at) {
#pragma unroll
  for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup) {
    const QueryRow row = params.schedule.row(tile, 64 * warpgroup);
    load_tile(shared.q[warpgroup][at.stage()], params.q, {row.head, row.query, tile.query_outer},
              shared.q_ring[warpgroup].acquire(at));
  }
}

template <class Config>
class Loader {
 public:
  INSTRIDE_DEVICE Loader(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned ordinal = 0;; ++ordinal) {
      const Tile& tile = shared_.tiles.wait(ordinal);
      int steps_left = tile.steps;
      if (steps_left == 0) break;
      if (steps_left <= kClaimSteps) shared_.tiles.ask_for_next();
      int3 at{tile.kv_head, tile.key_end - Config::kKeys, tile.key_outer};
      const bool queries_first = kQueryFreedEarly || !values_due_;
      if (queries_first) load_queries(tile);
      load_step(at);
      if (!queries_first) load_queries(tile);
      while (--steps_left > 0) {
        if (steps_left == kClaimSteps) shared_.tiles.ask_for_next();
        at.y -= Config::kKeys;
        load_step(at);
      }
    }
    load_due_values();
    for (auto& ring : shared_.q_ring) ring.acquire(q_cursor_).arrive();
  }

 private:
  /// Otherwise Q's buffer is the last to come free, and must not hold up K and V.
  static constexpr bool kQueryFreedEarly = Config::kQueryStages > 1;

  INSTRIDE_DEVICE void load_queries(const Tile& tile) {
    sm90::load_queries(params_, shared_, tile, q_cursor_);
    q_cursor_.advance();
  }

  /// V is loaded one step behind K, as it is used.
  INSTRIDE_DEVICE void load_step(int3 at) {
    load_tile(shared_.k[k_cursor_.stage()], params_.k, at, shared_.k_ring.acquire(k_cursor_));
    k_cursor_.advance();
    load_due_values();
    values_at_ = at;
    values_due_ = true;
  }

  INSTRIDE_DEVICE void load_due_values() {
    if (!values_due_) return;
    load_tile(shared_.v[v_cursor_.stage()], params_.v, values_at_,
              shared_.v_ring.acquire(v_cursor_));
    v_cursor_.advance();
  }

  const Params& params_;
  Storage<Config>& shared_;
  PipelineState<Config::kQueryStages> q_cursor_;
  PipelineState<Config::kStages> k_cursor_;
  PipelineState<Config::kStages> v_cursor_;
  int3 values_at_{};
  bool values_due_ = false;
};

}  // namespace instride::attention::sm90
