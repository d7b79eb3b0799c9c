// The roles that load for the Hopper forward kernel from a paged or E4M3 cache. TMA can neither
// follow a table nor expand codes, so one warp copies K with cp.async, and another V.
#pragma once

#include "attention/sm90/forward_loader.cuh"

namespace instride::attention::sm90 {

/// The warp that has the `Keys` also loads Q.
template <class Config, bool Keys>
class CachedLoader {
 public:
  INSTRIDE_DEVICE CachedLoader(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared) {}

  INSTRIDE_DEVICE void run() {
    Cursor<Config::kQueryStages> q_cursor;
    for (unsigned ordinal = 0;; ++ordinal, q_cursor.advance()) {
      const Tile& tile = shared_.tiles.wait(ordinal);
      const int steps = __reduce_max_sync(kWholeWarp, tile.steps);
      if (steps == 0) break;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        if (step == greater(steps - TileFeed::kClaimSteps, 0)) shared_.tiles.ask_for_next();
        load_step(tile, step);
        if (Keys && step == 0) {
          if (elect_one()) load_queries(params_, shared_, tile, q_cursor);
          __syncwarp();
        }
      }
      announce<0>();
    }
    if (Keys && elect_one()) {
      for (auto& ring : shared_.q_ring) ring.acquire(q_cursor).arrive();
    }
  }

 private:
  INSTRIDE_DEVICE auto& ring() const { return Keys ? shared_.k_ring : shared_.v_ring; }

  INSTRIDE_DEVICE auto& stage(Cursor<Config::kStages> at) const {
    if constexpr (Keys) {
      return shared_.k[at.stage()];
    } else {
      return shared_.v[at.stage()];
    }
  }

  INSTRIDE_DEVICE WarpCachedRows<Config::kKeys, Config::kGeneral, false> rows() const {
    return {params_.problem};
  }

  /// The step before stays in flight under this one's copies, unless the warp would be idle.
  INSTRIDE_DEVICE void load_step(const Tile& tile, int step) {
    if (warp_any(!ring().is_free(cursor_))) announce<0>();
    ring().acquire(cursor_);
    rows().copy(stage(cursor_), Keys ? params_.cached_k : params_.cached_v, tile,
                tile.key_end - (step + 1) * Config::kKeys);
    announce<1>();
    due_ = true;
    cursor_.advance();
  }

  /// Finishes the step before the cursor, if it is due. `Later` steps have been started since.
  template <int Later>
  INSTRIDE_DEVICE void announce() {
    wait_for_earlier_copies<Later>();
    if (!due_) return;
    rows().expand(stage(announced_));
    fence_for_async_reads();
    ring().announce(announced_);
    announced_.advance();
    due_ = false;
  }

  const Params& params_;
  Storage<Config>& shared_;
  Cursor<Config::kStages> cursor_, announced_;
  bool due_ = false;
};

}  // namespace instride::attention::sm90
