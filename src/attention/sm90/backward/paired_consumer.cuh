// The consumers of the pass for dk and dv at head sizes where a warpgroup can hold only one of
// them.
//
// Both take the same 64 keys. One computes P and dv. The other computes the slopes, takes P from it
// through shared memory, and computes dk. Passes of their own would each compute P.
//
// Each holds the last kHeldColumns of its rows' operand in registers, since shared memory has
// neither the room nor the bandwidth.
#pragma once

#include "attention/sm90/backward/producer.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90 {

/// `Role` is Pass::dv or Pass::dk.
template <class Config, Pass Role>
class PairedConsumer {
 public:
  /// `warp` counts within the warpgroup.
  INSTRIDE_DEVICE PairedConsumer(const BackwardParams& params, BackwardStorage<Config>& shared,
                                 int warp)
      : pass_(params.pass), shared_(shared), warp_(warp), turns_(kWeighs ? 0 : 1) {}

  INSTRIDE_DEVICE void run() {
    for (unsigned ordinal = 0;; ++ordinal) {
      shared_.row_ring[0].wait(row_cursor_);
      const Tile& tile = shared_.tiles[ordinal];
      if (tile.steps == 0) break;
      run_tile(tile);
    }
  }

 private:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral, true>;
  static constexpr bool kWeighs = Role == Pass::dv;
  static constexpr int kStep = Config::kStep, kSize = Config::kHeadSize;
  static constexpr int kHeld = Config::kHeldColumns;
  static_assert(Config::kValueSize == kSize);

  using Traits = PassTraits<Role>;
  using Sums = PassSums<Traits, kSize, kSize>;

  INSTRIDE_DEVICE void run_tile(const Tile& tile) {
    Rows rows{pass_.problem, pass_.schedule, tile, 16 * warp_};
    Sums sums;
    StepWalk<Config, true> walk(pass_, tile);
    if (tile.key_end > 0) {
      run_steps(sums, rows, walk);
    } else {
      // Rows that face nothing get zeros whatever they hold.
      release_rows();
      for (; walk.more(); walk.advance()) {
        shared_.k_ring.wait(k_cursor_);
        shared_.k_ring.template warp_release<true>(k_cursor_);
        shared_.v_ring.wait(v_cursor_);
        shared_.v_ring.warp_release(v_cursor_);
      }
    }
    sums.store(rows, pass_, shared_.transposes[kWeighs ? warp_ : 4 + warp_]);
  }

  INSTRIDE_DEVICE void run_steps(Sums& sums, Rows& rows, StepWalk<Config, true>& walk) {
    const Fragment<T, kHeld> held = load_held(rows);
    const Range unmasked = rows.tile.unmasked;
    Accumulator<kStep> products;
    Fragment<T, kStep> left;
    turns_.wait();
    start_products(products, held);
    turns_.pass();
    for (;;) {
      if constexpr (kWeighs) {
        rows.step_head = walk.place().head;
        weigh(products, rows, walk.place().first_key, unmasked);
      } else {
        take_slopes(products);
      }
      left.round_from(products);
      walk.advance();
      if (!walk.more()) break;
      turns_.wait();
      start_sums(sums, left);
      start_products(products, held);
      turns_.pass();
      finish_sums<1>(sums);
    }
    release_rows();
    turns_.wait();
    start_sums(sums, left);
    turns_.pass();
    finish_sums<0>(sums);
  }

  INSTRIDE_DEVICE Fragment<T, kHeld> load_held(const Rows& rows) const {
    const Problem& p = pass_.problem;
    const int own = kSize - kHeld + Accumulator<16>::column(0);
    Fragment<T, kHeld> held;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = rows.own_row(half);
      const auto* line =
          (kWeighs ? p.q : p.out)
              .template at<const std::uint16_t>(rows.tile.query_outer, row.query, row.head) +
          own;
      const int columns = row.used ? (kWeighs ? p.head_size : p.value_size) - own : 0;
#pragma unroll
      for (int i = 0; i < kHeld / 8; ++i) {
        std::uint32_t& word = held.slices[i / 2][i % 2 * 2 + half];
        word = 0;
        if (8 * i + 1 < columns) word = __ldg(reinterpret_cast<const std::uint32_t*>(line + 8 * i));
        if (8 * i + 1 == columns) word = __ldg(line + 8 * i);
      }
    }
    __syncwarp();
    return held;
  }

  /// The scores or the slopes.
  INSTRIDE_DEVICE void start_products(Accumulator<kStep>& products,
                                      const Fragment<T, kHeld>& held) {
    const auto start = [&](const auto& rows, const auto& step) {
      constexpr int kShared = (kSize - kHeld) / 16;
      wgmma_fence();
      const auto left = k_major(rows).unhoisted();
      wgmma<kShared>(products, left, k_major(step).unhoisted(), false);
      wgmma<kHeld / 16>(products, held, k_major(step).unhoisted(), true, 0, kShared);
      wgmma_commit();
    };
    if constexpr (kWeighs) {
      shared_.k_ring.wait(k_cursor_);
      start(shared_.q[0][row_cursor_.stage()], shared_.k[k_cursor_.stage()]);
    } else {
      shared_.v_ring.wait(v_cursor_);
      start(shared_.out[0][row_cursor_.stage()], shared_.v[v_cursor_.stage()]);
    }
  }

  INSTRIDE_DEVICE void weigh(Accumulator<kStep>& scores, const Rows& rows, int first_key,
                             Range unmasked) {
    const auto kept = rows.template kept_entries<kStep>(first_key, unmasked);
    const auto spared = rows.template spared_entries<kStep>(first_key);
    const WarpStatistics<true> statistics(shared_.statistics[k_cursor_.stage()], 0);
    wgmma_wait<0>(scores);
    // The general variant hands over P times softcap's derivative, negated where it is dropped.
    Accumulator<kStep> handed;
#pragma unroll
    for (float& value : handed.values) value = 1;
    spared.fill_others(handed, -1.0f);
    rows.prepare(scores, first_key, kept, &handed);
    exponentiate<Traits, Config::kGeneral>(rows.problem, statistics, scores);
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) handed.values[i] *= scores.values[i];
    spared.fill_others(scores, 0.0f);
    shared_.k_ring.template warp_release<true>(k_cursor_);
    Barrier& full = shared_.weight_ring.acquire(weight_cursor_);
    shared_.weights[warp_].warp_stage(handed);
    full.arrive();
    weight_cursor_.advance();
    shared_.v_ring.wait(v_cursor_);
  }

  INSTRIDE_DEVICE void take_slopes(Accumulator<kStep>& slopes) {
    shared_.k_ring.wait(k_cursor_);
    wgmma_wait<0>(slopes);
    shared_.v_ring.warp_release(v_cursor_);
    shared_.weight_ring.wait(weight_cursor_);
    Accumulator<kStep> weights = shared_.weights[warp_].warp_load();
    if constexpr (Config::kGeneral) {
      const float gain = pass_.problem.dropout.gain;
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        slopes.values[i] = weights.values[i] > 0 ? gain * slopes.values[i] : 0;
      }
    }
    ColumnValues(shared_.statistics[k_cursor_.stage()].deltas, 0)
        .combine(slopes, [](float slope, float delta) { return slope - delta; });
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) slopes.values[i] *= fabsf(weights.values[i]);
    shared_.weight_ring.template warp_release<true>(weight_cursor_);
  }

  INSTRIDE_DEVICE void start_sums(Sums& sums, const Fragment<T, kStep>& left) {
    if constexpr (kWeighs) {
      wgmma_start(sums.from_weights, left, mn_major(shared_.v[v_cursor_.stage()]), true);
    } else {
      wgmma_start(sums.from_slopes, left, mn_major(shared_.k[k_cursor_.stage()]), true);
    }
  }

  template <int Pending>
  INSTRIDE_DEVICE void finish_sums(Sums& sums) {
    if constexpr (kWeighs) {
      wgmma_wait<Pending>(sums.from_weights);
      shared_.v_ring.warp_release(v_cursor_);
    } else {
      wgmma_wait<Pending>(sums.from_slopes);
      shared_.k_ring.template warp_release<true>(k_cursor_);
    }
  }

  INSTRIDE_DEVICE void release_rows() {
    __syncwarp();
    shared_.row_ring[0].warp_release(row_cursor_);
  }

  const PassParams& pass_;
  BackwardStorage<Config>& shared_;
  const int warp_;
  const PingPong<2> turns_;
  PipelineState<Config::kRowStages> row_cursor_;
  PipelineState<Config::kKeyStages> k_cursor_;
  PipelineState<Config::kValueStages> v_cursor_;
  PipelineState<1> weight_cursor_;
};

}  // namespace instride::attention::sm90
