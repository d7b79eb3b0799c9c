// What the roles of the Hopper forward kernel share, and its producer.
#pragma once

#include "attention/common/kv_copy.cuh"
#include "attention/common/row_format.cuh"
#include "attention/common/staged_bias.cuh"
#include "attention/sm90/tile_scheduler.cuh"
#include "device/store.cuh"
#include "device/tma.cuh"

namespace instride::attention::sm90 {

struct Params {
  CUtensorMap q, k, v;  ///< With a KV cache the last two are set only with `page_boxes`.
  Problem problem;
  Schedule schedule;
  ResultFormat out;
  TileCounter tile_counter;
  KvRows k_rows, v_rows;
  BiasStaging bias_staging;
  bool page_boxes;  ///< Pages hold 16-bit elements, in whole boxes.
};

inline constexpr int kLocatedSlots = 2;
/// Of a box that TMA loads from a page.
inline constexpr int kBoxKeys = 16;

/// Where the rows of a KV cache's next key blocks lie.
template <int Keys>
struct LocatedRows {
  struct alignas(16) Slot {
    const char* rows[2][4][Keys / 4];     ///< Of K and V, by the row's remainder and quotient by 4.
    Pages::Place boxes[Keys / kBoxKeys];  ///< With `kv_head`, instead of the rows if `in_boxes`.
    int kv_head;
    bool exists, in_boxes;
  } slots[kLocatedSlots];
  Pipeline<kLocatedSlots> pipeline;
};

template <class Config>
struct Storage {
  using T = typename Config::Element;

  SharedTile<T, 64, Config::kHeadSize> q[Config::kWarpgroups][Config::kQueryStages];
  SharedTile<T, Config::kBlockN, Config::kHeadSize> k[Config::kStages];
  SharedTile<T, Config::kBlockN, Config::kValueSize> v[Config::kStages];
  std::conditional_t<Config::kTransposeInShared, SharedTranspose, ShuffleTranspose>
      transposes[4 * Config::kWarpgroups];
  Optional<Config::kStagesBias, SharedBias<Config::kBlockN, false>[4 * Config::kWarpgroups]> bias;
  TileScheduler<Config::kQueryStages> tiles;
  bool faulty;  ///< The call has a bad offset or length.
  Pipeline<Config::kQueryStages> q_pipeline[Config::kWarpgroups];
  Pipeline<Config::kStages> k_pipeline, v_pipeline;
  Optional<Config::kKvCache, LocatedRows<Config::kBlockN>> located;
};

/// From one thread.
template <class Config>
INSTRIDE_DEVICE void load_queries(const Params& params, Storage<Config>& shared, const Tile& tile,
                                  PipelineState<Config::kQueryStages> at) {
#pragma unroll
  for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup) {
    const QueryRow row = params.schedule.row(tile, 64 * warpgroup);
    load_tile(shared.q[warpgroup][at.stage()], params.q, {row.head, row.query, tile.query_outer},
              shared.q_pipeline[warpgroup].acquire(at));
  }
}

/// One thread, for dense K and V.
template <class Config>
class Producer {
 public:
  INSTRIDE_DEVICE Producer(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned nth = 0;; ++nth) {
      const Tile& tile = shared_.tiles.wait(nth);
      if (tile.steps == 0) break;
      KeyBlocks<Config::kBlockN> blocks(tile);
      if (blocks.left() <= kPrefetchSteps) shared_.tiles.prefetch_next();
      int3 at{tile.kv_head, blocks.current().first_key, tile.key_outer};
      const bool queries_first = kQueryFreedEarly || !values_due_;
      if (queries_first) load_queries(tile);
      load_step(at);
      if (!queries_first) load_queries(tile);
      for (blocks.advance(); blocks.more(); blocks.advance()) {
        if (blocks.left() == kPrefetchSteps) shared_.tiles.prefetch_next();
        at.y = blocks.current().first_key;
        load_step(at);
      }
    }
    load_due_values();
    for (auto& pipeline : shared_.q_pipeline) pipeline.acquire(q_state_).arrive();
  }

 private:
  /// Otherwise Q's buffer is the last to come free, and must not hold up K and V.
  static constexpr bool kQueryFreedEarly = Config::kQueryStages > 1;

  INSTRIDE_DEVICE void load_queries(const Tile& tile) {
    sm90::load_queries(params_, shared_, tile, q_state_);
    q_state_.advance();
  }

  /// V is loaded one step behind K, as it is used.
  INSTRIDE_DEVICE void load_step(int3 at) {
    load_tile(shared_.k[k_state_.stage()], params_.k, at, shared_.k_pipeline.acquire(k_state_));
    k_state_.advance();
    load_due_values();
    values_at_ = at;
    values_due_ = true;
  }

  INSTRIDE_DEVICE void load_due_values() {
    if (!values_due_) return;
    load_tile(shared_.v[v_state_.stage()], params_.v, values_at_,
              shared_.v_pipeline.acquire(v_state_));
    v_state_.advance();
  }

  const Params& params_;
  Storage<Config>& shared_;
  PipelineState<Config::kQueryStages> q_state_;
  PipelineState<Config::kStages> k_state_, v_state_;
  int3 values_at_{};
  bool values_due_ = false;
};

}  // namespace instride::attention::sm90
