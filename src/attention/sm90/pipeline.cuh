// What the roles of the Hopper forward kernel share, and the two roles that feed the consumers.
#pragma once

#include "attention/schedule.hpp"
#include "device/launch.cuh"
#include "device/store.cuh"
#include "device/tma.cuh"

namespace instride::attention::sm90 {

using namespace device;

struct Params {
  CUtensorMap q, k, v;  ///< Outer axes: head, row of the sequence, Sequence::outer.
  Problem problem;
  Schedule schedule;
  RowFormat out;
  int* counter;  ///< Tiles claimed after each block's first. Null when there are no more.
};

/// A description is read until the next tile's first step is over, and the scheduler runs at most
/// kQueryStages + 3 tiles ahead of that.
inline constexpr int kTileSlots = 8;

template <class Config>
struct Storage {
  using T = typename Config::Element;
  static_assert(Config::kQueryStages + 4 <= kTileSlots);

  SharedTile<T, 64, Config::kHeadSize> q[Config::kWarpgroups][Config::kQueryStages];
  SharedTile<T, Config::kKeys, Config::kHeadSize> k[Config::kKeyStages];
  SharedTile<T, Config::kKeys, Config::kValueSize> v[Config::kValueStages];
  std::conditional_t<Config::kTransposeInShared, SharedTranspose, ShuffleTranspose>
      transposes[4 * Config::kWarpgroups];
  Tile tiles[kTileSlots];
  Ring<1> tile_ring;
  Ring<Config::kQueryStages> q_ring[Config::kWarpgroups];
  Ring<Config::kKeyStages> k_ring;
  Ring<Config::kValueStages> v_ring;
};

/// Describes the block's tiles one by one, and then one with no steps, which stops the other roles.
template <class Config>
INSTRIDE_DEVICE void run_scheduler(const Params& params, Storage<Config>& shared) {
  const auto claim = [&] {
    if (params.counter == nullptr) return params.schedule.tiles;
    wait_for_previous_kernel();
    return static_cast<int>(gridDim.x) + atomicAdd(params.counter, 1);
  };
  Cursor<1> cursor;
  Cursor<kTileSlots> slot;
  Barrier* full = &shared.tile_ring.acquire(cursor);
  for (int number = blockIdx.x; number < params.schedule.tiles; number = claim()) {
    const Tile tile = params.schedule.tile(params.problem, number);
    if (tile.steps == 0) continue;
    shared.tiles[slot.stage()] = tile;
    full->arrive();
    slot.advance();
    cursor.advance();
    full = &shared.tile_ring.acquire(cursor);
  }
  shared.tiles[slot.stage()] = Tile{};
  full->arrive();
  wait_for_previous_kernel();
}

template <class Config>
class Loader {
 public:
  INSTRIDE_DEVICE Loader(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared) {}

  INSTRIDE_DEVICE void run() {
    Cursor<1> cursor;
    for (Cursor<kTileSlots> slot;; slot.advance(), cursor.advance()) {
      shared_.tile_ring.wait(cursor);
      const Tile& tile = shared_.tiles[slot.stage()];
      int steps_left = tile.steps;
      if (steps_left == 0) break;
      if (steps_left <= kClaimSteps) shared_.tile_ring.release(cursor);
      int3 at{tile.kv_head, tile.key_end - Config::kKeys, tile.key_outer};
      const bool queries_first = kQueryFreedEarly || !values_due_;
      if (queries_first) load_queries(tile);
      load_step(at);
      if (!queries_first) load_queries(tile);
      while (--steps_left > 0) {
        if (steps_left == kClaimSteps) shared_.tile_ring.release(cursor);
        at.y -= Config::kKeys;
        load_step(at);
      }
    }
    load_due_values();
    for (auto& ring : shared_.q_ring) ring.acquire(q_cursor_).arrive();
  }

 private:
  /// The next tile is claimed with this many steps left to load: soon enough to hide the claim, and
  /// no sooner, since a tile claimed early may wait while another block is idle.
  static constexpr int kClaimSteps = 3;
  /// Otherwise Q's buffer is the last to come free, and must not hold up K and V.
  static constexpr bool kQueryFreedEarly = Config::kQueryStages > 1;

  INSTRIDE_DEVICE void load_queries(const Tile& tile) {
#pragma unroll
    for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup) {
      const QueryRow row = params_.schedule.row(tile, 64 * warpgroup);
      load_tile(shared_.q[warpgroup][q_cursor_.stage()], params_.q,
                {row.head, row.query, tile.query_outer},
                shared_.q_ring[warpgroup].acquire(q_cursor_));
    }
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
  Cursor<Config::kQueryStages> q_cursor_;
  Cursor<Config::kKeyStages> k_cursor_;
  Cursor<Config::kValueStages> v_cursor_;
  int3 values_at_{};
  bool values_due_ = false;
};

}  // namespace instride::attention::sm90
