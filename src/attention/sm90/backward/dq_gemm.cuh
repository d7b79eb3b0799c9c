// The fused pass's fifth GEMM: dQ += dSᵀ K, summed over blocks by TMA's atomic additions in L2.
//
// A step's dQ needs the dS of both consumers, which they exchange through two buffers with a full
// and an empty barrier each. It is computed one step late, so that neither waits for the other. It
// is two tiles of 64 x 64, one for each consumer: side by side, or else one above the other.
#pragma once

#include "attention/sm90/backward/producer.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

template <class Config>
class DqGemm {
 public:
  /// ptxas reuses the registers of an unfinished sequence's accumulator only for the same variable.
  static constexpr bool kBorrowsScores = Config::kBlockN == 64;

  INSTRIDE_DEVICE DqGemm(const DqAccum& dq_accum, BackwardStorage<Config>& shared, int warp)
      : dq_accum_(dq_accum), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void begin_tile(const Tile& tile, int resident_stage) {
    static_assert(Config::kWarpgroups == 2 && Config::kBlockN * Config::kHeadSize == 2 * 64 * 64);
    resident_stage_ = resident_stage;
    first_m_block_ = dq_accum_.first_m_block(tile.batch, tile.key_outer);
    length_ = tile.mask.keys;
  }

  /// Computes the last step's dQ and shares this step's `ds`, under the two GEMMs that
  /// `start_dk_dv` starts.
  template <class Fragment, class Start>
  INSTRIDE_DEVICE void step(const Step<Config::kBlockN>& place, const Fragment& ds,
                            Accumulator<Config::kBlockN>& scores, Start start_dk_dv) {
    DqTile own;
    DqTile& dq_tile = kBorrowsScores ? reinterpret_cast<DqTile&>(scores) : own;
    start(dq_tile);
    start_dk_dv();
    shared_.ds_pipeline.acquire(share_state_);
    warp_store(shared_.ds[share_state_.stage()][warp_ / 4], warp_ % 4 * 16, ds);
    stage<2>(dq_tile);
    add_staged();
    if (lane_index() == 0) shared_.ds_pipeline.commit(share_state_);
    share_state_.advance();
    due_ = true;
    due_head_ = place.head;
    due_end_ = place.block.first_key + 64 + (kSideBySide ? 0 : warp_ / 4 * 64);
  }

  INSTRIDE_DEVICE void end_tile() {
    DqTile dq_tile;
    start(dq_tile);
    stage<0>(dq_tile);
    add_staged();
    due_ = false;
  }

  INSTRIDE_DEVICE void finish() const { shared_.adders[warp_].warp_finish(); }

 private:
  using DqTile = Accumulator<64>;
  static constexpr bool kSideBySide = Config::kHeadSize == 128;

  /// With no dS due this multiplies whatever the buffer holds, and `stage` drops it.
  INSTRIDE_DEVICE void start(DqTile& dq_tile) {
    if (due_) shared_.ds_pipeline.wait(due_state_);
    const auto ds = [&](int owner) -> auto& {
      return shared_.ds[due_state_.stage()][owner].template part<64>(kSideBySide ? 0 : warp_ / 4);
    };
    const auto keys = [&](int owner) -> auto& {
      return shared_.resident_s[owner][resident_stage_].template part<64>(kSideBySide ? warp_ / 4
                                                                                      : 0);
    };
    wgmma_fence();
#pragma unroll
    for (int owner = 0; owner < 2; ++owner) {
      wgmma<4>(dq_tile, mn_major(ds(owner)), mn_major(keys(owner)), owner > 0);
    }
    wgmma_commit();
  }

  template <int Pending>
  INSTRIDE_DEVICE void stage(DqTile& dq_tile) {
    shared_.adders[warp_].warp_finish();
    wgmma_wait<Pending>(dq_tile);
    if (!due_) return;
    shared_.adders[warp_].warp_stage(dq_tile);
    shared_.ds_pipeline.warp_release(due_state_);
  }

  INSTRIDE_DEVICE void add_staged() {
    float* target = dq_accum_.block(due_head_, first_m_block_, length_ - due_end_) +
                    (kSideBySide ? warp_ : warp_ % 4) * 16 * 64;
    warp_publish_stores();
    if (due_ && due_end_ > 0) shared_.adders[warp_].warp_add(target);
  }

  const DqAccum& dq_accum_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  PipelineState<2> share_state_, due_state_;
  int resident_stage_ = 0, first_m_block_ = 0, length_ = 0;
  /// Whether a step has yet to add its dQ, and the head and the end of this consumer's queries.
  bool due_ = false;
  int due_head_ = 0, due_end_ = 0;
};

}  // namespace instride::attention::sm90
