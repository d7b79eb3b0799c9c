// The main loop of attention whose values are the first columns of its keys: MLA over a run of keys
// (kernel.cuh), and sparse attention over gathered ones. Heads share their keys, so they are the
// rows of both GEMMs. docs/sparse-kernels.md has the timeline.
//
// Warp roles. One block an SM takes work items of 64 rows. Warpgroup 0, the QK consumer, holds Q in
// registers and turns keys into P. Warpgroups 1 and 2, the PV consumers, each hold half of O's
// columns. They are the producers too, and refill each stage that they finish.
//
// Tiles. Three stages of 64 rows carry an item's Q, and then its keys. A tile's P overwrites its
// last panel, which holds no values. The stage after an item's keys brings its last factors.
//
// Barriers. For each stage `full`, which the QK consumer waits for, and `p_ready`, which the PV
// consumers do. A named barrier for each kind of consumer, before it overwrites a stage.
#pragma once

#include "device/pipeline.cuh"
#include "device/softmax.cuh"
#include "device/store.cuh"
#include "device/wgmma.cuh"

namespace instride::attention::sm90::mla {

using namespace device;

inline constexpr int kBlockM = 64, kBlockN = 64, kStages = 3, kProducerWarps = 8;
inline constexpr int kThreads = 3 * kWarpgroupThreads;
inline constexpr int kLaunchRegisters = 168, kQkRegisters = 184, kPvRegisters = 160;

/// `Own` is what else a kernel shares.
template <class T, int HeadSize, int ValueSize, class Own>
struct Storage {
  using Element = T;
  using P = SharedTile<T, kBlockM, kBlockN>;
  static constexpr int kHeadSize = HeadSize, kValueSize = ValueSize;
  /// Of Q, in the QK consumer's registers. wgmma reads none of the first 24, so no more fit.
  static constexpr int kHeldColumns = min(HeadSize, 496);

  SharedTile<T, kBlockN, ValueSize + kPanelColumns> stages[kStages];
  /// Transposed, since that needs no padding.
  SharedTile<T, max(HeadSize - kHeldColumns, 16), kBlockM> q_rest;
  float factors[kStages][kBlockM];  ///< The rescale of each row of O.
  Own own;
  int is_last[kStages];
  /// A producer warp arrives at `full` once for each thread's copies, and once for its lane 0.
  Barrier full[kStages], p_ready[kStages];

  INSTRIDE_DEVICE void block_initialize() {
    if (threadIdx.x < kStages) {
      full[threadIdx.x].initialize((32 + 1) * kProducerWarps);
      p_ready[threadIdx.x].initialize(kWarpgroupThreads);
    }
    __syncthreads();
  }

  INSTRIDE_DEVICE P& p(int stage) {
    return reinterpret_cast<P*>(stages[stage].bytes)[ValueSize / kPanelColumns];
  }
};

/// `start`, `attend` for each item that the producer has in a row, and `finish`. With `Transposed`
/// only the first 8 of each warp's 16 rows are used. With `MemoryBound` the copies may set the
/// pace.
template <class Shared, bool Transposed, bool MemoryBound>
class QkConsumer {
 public:
  static constexpr int kWarpRows = Transposed ? 8 : 16;

  INSTRIDE_DEVICE QkConsumer(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void start() { shared_.full[state_.stage()].wait(state_.parity()); }
  INSTRIDE_DEVICE void finish() { next_stage().arrive(); }

  /// `rows.next_mask(stage)` runs before the GEMM, and `rows.make_logits(scores, mask, stage)`
  /// after it. `rows.finish(softmax, factors)` writes the LSE, and gives the last factors on O.
  template <class Rows>
  INSTRIDE_DEVICE void attend(Rows rows) {
    take_q();
    OnlineSoftmax softmax;
#pragma unroll 1
    for (bool is_last = false; !is_last;) {
      Accumulator<kBlockN> scores;
      Barrier& before = next_stage();
      const bool is_late = wait_for_keys(before);
      // wgmma from registers holds the warp up, so a load after it would not be hidden.
      is_last = shared_.is_last[state_.stage()] != 0;
      const auto mask = rows.next_mask(state_.stage());
      start_qk(scores, before, is_late);
      wgmma_wait<0>(scores);
      rows.make_logits(scores, mask, state_.stage());
      store_p(scores, softmax, rows.softmax_scale());
    }
    // Epilogue.
    next_stage().arrive();
    float factors[2];
    rows.finish(softmax, factors);
    shared_.full[state_.stage()].wait(state_.parity());
    put_factors(factors);
  }

 private:
  using T = typename Shared::Element;
  static constexpr int kHeldColumns = Shared::kHeldColumns;
  static constexpr bool kHoldsAll = kHeldColumns == Shared::kHeadSize;

  /// Returns the barrier that hands over the stage before.
  INSTRIDE_DEVICE Barrier& next_stage() {
    return shared_.p_ready[std::exchange(state_, state_.next()).stage()];
  }

  INSTRIDE_DEVICE void put_factors(const float (&factors)[2]) {
    float* own = shared_.factors[state_.stage()] + kWarpRows * warp_ + lane_index() / 4;
    if (lane_index() % 4 == 0) own[0] = factors[0];
    if (lane_index() % 4 == 0 && !Transposed) own[8] = factors[1];
  }

  INSTRIDE_DEVICE void take_q() {
    const auto& stage = shared_.stages[state_.stage()];
#pragma unroll
    for (int slice = kHeldColumns / 16; slice < Shared::kHeadSize / 16; ++slice) {
      std::uint32_t words[4];
      warp_load_block<Role::a_k_major>(words, stage, 16 * warp_, slice);
      store_matrices<true>(
          block_address<Role::a_m_major>(shared_.q_rest, 16 * slice - kHeldColumns, warp_), words);
    }
#pragma unroll
    for (int slice = 0; slice < q_.kSlices; ++slice) {
      warp_load_block<Role::a_k_major>(q_.slices[slice], stage, 16 * warp_, slice);
    }
    fence_for_async_reads();
    named_sync<kWarpgroupThreads>();
  }

  /// Where the copies set the pace, the previous P does not wait for keys that are late. Returns
  /// whether it has been handed over.
  INSTRIDE_DEVICE bool wait_for_keys(Barrier& before) {
    Barrier& full = shared_.full[state_.stage()];
    if (MemoryBound && !warp_any(!full.is_complete(state_.parity()))) return false;
    if (MemoryBound) before.arrive();
    full.wait(state_.parity());
    return MemoryBound;
  }

  /// S = Q K^T. The previous P is handed over only once this GEMM is under way. P V then runs
  /// beside the next softmax, which would otherwise leave the tensor cores idle.
  INSTRIDE_DEVICE void start_qk(Accumulator<kBlockN>& scores, Barrier& before, bool is_late) {
    const auto& keys = shared_.stages[state_.stage()];
    fence_for_async_reads();
    wgmma_fence();
    wgmma<kHeldColumns / 16>(scores, q_, k_major(keys).unhoisted(), false);
    if (!is_late) before.arrive();
    if constexpr (!kHoldsAll) {
      const auto q_rest = mn_major(shared_.q_rest).unhoisted();
      wgmma<q_rest.kSlices>(scores, q_rest, k_major(keys).unhoisted(), true, 0, kHeldColumns / 16);
    }
    wgmma_commit();
  }

  INSTRIDE_DEVICE void store_p(Accumulator<kBlockN>& logits, OnlineSoftmax& softmax, float scale) {
    // Constants in the padding let the compiler drop its share of the softmax.
#pragma unroll
    for (int entry = 0; Transposed && entry < logits.kPerRow; ++entry) logits.at(1, entry) = 0;
    // Row max, rescale and exp.
    put_factors(softmax.update_max<false>(logits, scale).factors);
    Fragment<T, kBlockN> p;
    StepSums sums;
    softmax.exponentiate<0, p.kSlices>(p, sums, logits, scale);
    softmax.add_sums(sums);
    // Store P over the RoPE columns, once every warp has read them.
    if constexpr (Shared::kHeadSize > Shared::kValueSize) named_sync<kWarpgroupThreads>();
    auto& target = shared_.p(state_.stage());
    if constexpr (Transposed) {
#pragma unroll
      for (int i = 0; i < p.kSlices; i += 2) {
        const auto &low = p.slices[i], &high = p.slices[i + 1];
        const int own = target.offset(8 * warp_ + lane_index() % 8, 2 * i + lane_index() / 8);
        store_matrices(target.address() + own, {low[0], low[2], high[0], high[2]});
      }
    } else {
      warp_store(target, 16 * warp_, p);
    }
    fence_for_async_reads();
  }

  Shared& shared_;
  const int warp_;
  PipelineState<kStages> state_;
  Fragment<T, kHeldColumns> q_;
};

/// `start`, and `attend` for each item. `producer.prepare(stage)` finds the next tile's rows, and
/// `producer.fill(stage)` starts to copy them. These warps have little time to spare, so only the
/// second is outside their GEMM.
template <class Shared>
class PvConsumer {
 public:
  static constexpr int kColumns = Shared::kValueSize / 2;

  /// `warp` is one of the eight of warpgroups 1 and 2.
  INSTRIDE_DEVICE PvConsumer(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  /// Fills every stage, and refills the first once its Q is in registers.
  template <class Producer>
  INSTRIDE_DEVICE void start(Producer& producer) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      producer.prepare((state_.stage() + i) % kStages);
      producer.fill((state_.stage() + i) % kStages);
    }
    producer.prepare(state_.stage());
    shared_.p_ready[state_.stage()].wait(state_.parity());
    refill(producer);
  }

  /// Ends in `store(out, factors)`.
  template <class Producer, class Store>
  INSTRIDE_DEVICE void attend(Producer& producer, const Store& store) {
    Accumulator<kColumns> out = {};
    float factors[2];
#pragma unroll 1
    for (bool is_last = false; !is_last;) {
      // Rescale O if a row max has moved.
      const int stage = state_.stage();
      wait_for_factors(factors);
      if (warp_any(factors[0] != 1 || factors[1] != 1)) out.scale_rows(factors);
      pin(out);
      // O += P V.
      wgmma_start(out, k_major(shared_.p(stage)),
                  mn_major(shared_.stages[stage].template part<kColumns>(warp_ / 4)), true);
      is_last = shared_.is_last[stage] != 0;
      producer.prepare(stage);
      wgmma_wait<0>(out);
      // Both halves of V are read: copy into the stage.
      named_sync<32 * kProducerWarps>(1);
      refill(producer);
    }
    // Epilogue.
    wait_for_factors(factors);
    producer.prepare(state_.stage());
    __syncwarp();
    refill(producer);
    store(out, factors);
  }

 private:
  INSTRIDE_DEVICE void wait_for_factors(float (&factors)[2]) {
    shared_.p_ready[state_.stage()].wait(state_.parity());
    const float* own =
        shared_.factors[state_.stage()] + warp_ % 4 * 16 + (unhoisted(lane_index()) & 31) / 4;
    factors[0] = own[0], factors[1] = own[8];
  }

  template <class Producer>
  INSTRIDE_DEVICE void refill(Producer& producer) {
    producer.fill(state_.stage());
    state_.advance();
  }

  Shared& shared_;
  const int warp_;
  PipelineState<kStages> state_;
};

}  // namespace instride::attention::sm90::mla
