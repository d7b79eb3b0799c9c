// The fused pass's fifth product: dq += dS' * K, summed over blocks by atomic additions in L2.
//
// A step's dq needs the dS of both consumers, which they exchange through two buffers with a full
// and an empty barrier each. It is computed one step late, so that neither waits for the other. It
// is two squares of 64, one for each consumer: side by side, or else one above the other.
#pragma once

#include "attention/sm90/backward/producer.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

template <class Config>
class DqAdder {
 public:
  /// ptxas reuses the registers of an unfinished sequence's accumulator only for the same variable.
  static constexpr bool kBorrowsScores = Config::kStep == 64;

  INSTRIDE_DEVICE DqAdder(const DqSums& sums, BackwardStorage<Config>& shared, int warp)
      : sums_(sums), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void begin_tile(const Tile& tile, int row_stage) {
    static_assert(Config::kWarpgroups == 2 && Config::kStep * Config::kHeadSize == 2 * 64 * 64);
    row_stage_ = row_stage;
    first_block_ = sums_.first_block(tile.batch, tile.key_outer);
    length_ = tile.mask.keys;
  }

  /// Computes the last step's dq and shares this step's `ds`, under the two products that
  /// `start_products` starts.
  template <class Fragment, class Products>
  INSTRIDE_DEVICE void step(const StepPlace& place, const Fragment& ds,
                            Accumulator<Config::kStep>& scores, Products start_products) {
    Square own;
    Square& square = kBorrowsScores ? reinterpret_cast<Square&>(scores) : own;
    start(square);
    start_products();
    shared_.slope_ring.acquire(share_cursor_);
    warp_store(shared_.slopes[share_cursor_.stage()][warp_ / 4], warp_ % 4 * 16, ds);
    stage<2>(square);
    add_staged();
    if (lane_index() == 0) shared_.slope_ring.commit(share_cursor_);
    share_cursor_.advance();
    due_ = true;
    due_head_ = place.head;
    due_end_ = place.first_key + 64 + (kSideBySide ? 0 : warp_ / 4 * 64);
  }

  INSTRIDE_DEVICE void end_tile() {
    Square square;
    start(square);
    stage<0>(square);
    add_staged();
    due_ = false;
  }

  INSTRIDE_DEVICE void finish() const { shared_.adders[warp_].warp_finish(); }

 private:
  using Square = Accumulator<64>;
  static constexpr bool kSideBySide = Config::kHeadSize == 128;

  /// With no dS due this multiplies whatever the buffer holds, and `stage` drops it.
  INSTRIDE_DEVICE void start(Square& square) {
    if (due_) shared_.slope_ring.wait(due_cursor_);
    const auto slopes = [&](int owner) -> auto& {
      return shared_.slopes[due_cursor_.stage()][owner].template part<64>(kSideBySide ? 0
                                                                                      : warp_ / 4);
    };
    const auto keys = [&](int owner) -> auto& {
      return shared_.q[owner][row_stage_].template part<64>(kSideBySide ? warp_ / 4 : 0);
    };
    wgmma_fence();
#pragma unroll
    for (int owner = 0; owner < 2; ++owner) {
      wgmma<4>(square, mn_major(slopes(owner)), mn_major(keys(owner)), owner > 0);
    }
    wgmma_commit();
  }

  template <int Pending>
  INSTRIDE_DEVICE void stage(Square& square) {
    shared_.adders[warp_].warp_finish();
    wgmma_wait<Pending>(square);
    if (!due_) return;
    shared_.adders[warp_].warp_stage(square);
    shared_.slope_ring.warp_release(due_cursor_);
  }

  INSTRIDE_DEVICE void add_staged() {
    float* target = sums_.block(due_head_, first_block_, length_ - due_end_) +
                    (kSideBySide ? warp_ : warp_ % 4) * 16 * 64;
    warp_publish_stores();
    if (due_ && due_end_ > 0) shared_.adders[warp_].warp_add(target);
  }

  const DqSums& sums_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  PipelineState<2> share_cursor_, due_cursor_;
  int row_stage_ = 0, first_block_ = 0, length_ = 0;
  /// Whether a step has yet to add its dq, and the head and the end of this consumer's queries.
  bool due_ = false;
  int due_head_ = 0, due_end_ = 0;
};

}  // namespace instride::attention::sm90
