// What Hopper's two forward kernels share: their stages, the producer and the QK consumer.
// forward.cu describes them.
#pragma once

#include "device/pipeline.cuh"
#include "device/wgmma.cuh"
#include "sparse/attention/gpu/epilogue.cuh"
#include "sparse/attention/sm90/gather.cuh"

namespace instride::sparse::sm90 {

inline constexpr int kHeads = 64, kStages = 3, kProducerWarps = 8;
/// Of Q, in the QK consumer's registers. wgmma reads none of the first 24, so no more fit.
inline constexpr int kHeldColumns = 496;

struct ForwardParams {
  Attention p;
  Divisor head_blocks;
  int items;

  INSTRIDE_DEVICE int row_of(int item) const { return head_blocks.divide(item); }
  INSTRIDE_DEVICE int first_head_of(int item) const {
    return (item - row_of(item) * head_blocks.value()) * kHeads;
  }
};

template <class T, int D>
struct ForwardStorage {
  SharedTile<T, kTileKeys, kMaxHeadSize> stages[kStages];
  SharedTile<T, D - kHeldColumns, kHeads> q_rest;  ///< Transposed, since that needs no padding.
  /// The rescale of each head's O. Those that come with a Q finish the item before.
  float factors[kStages][kHeads];
  /// A bit for each slot. One that is bad, or in a row of a bad length, is not valid.
  alignas(8) std::uint8_t valid[kStages][kProducerWarps], bad[kStages][kProducerWarps];
  int is_last[kStages];
  Barrier full[kStages], p_ready[kStages], empty[kStages];

  INSTRIDE_DEVICE void block_initialize() {
    if (threadIdx.x < kStages) {
      full[threadIdx.x].initialize((32 + 1) * kProducerWarps);
      p_ready[threadIdx.x].initialize(kWarpgroupThreads);
      empty[threadIdx.x].initialize(kWarpgroupThreads);
    }
    __syncthreads();
  }

  INSTRIDE_DEVICE Tile64<T>& p(int stage) {
    return reinterpret_cast<Tile64<T>*>(stages[stage].bytes)[kValueSize / kPanelColumns];
  }
};

/// Walks through the block's tiles, three ahead of the GEMMs.
template <class T, int D, bool Transposed = false>
class Producer {
 public:
  INSTRIDE_DEVICE Producer(const ForwardParams& params, ForwardStorage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE bool done() const { return item_ >= params_.items; }

  /// An item has at least one tile of keys.
  INSTRIDE_DEVICE void fill(int stage) {
    if (done()) {
      // The QK consumer still needs a stage for the last item's factors.
      shared_.full[stage].arrive();
      shared_.full[stage].warp_arrive();
      return;
    }
    const Attention& p = params_.p;
    const int row = params_.row_of(item_);
    const bool is_q = next_slot_ == 0;
    if (is_q) length_ = p.slots.checked_length(row);
    const int index = is_q ? head() : key_.get(p.slots);
    const bool is_last = !is_q && next_slot_ >= length_;
    // Eight lanes have the warp's slots, and the next eight have them again. One vote serves both.
    const bool vote = lane_index() < kWarpRows ? index >= 0 : length_ < 0 || key_.is_bad(p.slots);
    const unsigned votes = __ballot_sync(kWholeWarp, vote);
    // Loads return in order, so this one must not queue behind the copies.
    key_.fetch(p.slots, row, own_slot(next_slot_, warp_), max(length_, 0));
    warp_gather<D>(shared_.stages[stage], warp_, is_q ? p.q.at<const T>(row) : p.kv.at<const T>(0),
                   is_q ? p.q.stride[1] : p.kv.stride[0], index);
    shared_.full[stage].arrive_after_copies();
    // Publish the tile's mask.
    if (lane_index() == 0) {
      shared_.valid[stage][warp_] = static_cast<std::uint8_t>(votes);
      shared_.bad[stage][warp_] = static_cast<std::uint8_t>(votes >> kWarpRows);
      if (warp_ == 0) shared_.is_last[stage] = is_last;
      shared_.full[stage].arrive();
    }
    __syncwarp();
    next_slot_ = is_last ? 0 : next_slot_ + kTileKeys;
    if (is_last) item_ += static_cast<int>(gridDim.x);
  }

 private:
  INSTRIDE_DEVICE int head() const {
    if (Transposed) return warp_ % 2 == 0 ? head_to_gather(params_.p, 0, warp_ / 2) : -1;
    return head_to_gather(params_.p, params_.first_head_of(item_), warp_);
  }

  const ForwardParams& params_;
  ForwardStorage<T, D>& shared_;
  const int warp_;
  int item_ = static_cast<int>(blockIdx.x), length_ = 0;
  int next_slot_ = 0;  ///< The first after the tile that comes next.
  PendingKey key_;
};

template <class T, int D, bool Transposed = false>
class QkConsumer {
 public:
  INSTRIDE_DEVICE QkConsumer(const ForwardParams& params, ForwardStorage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    shared_.full[0].wait(0);
    for (int item = blockIdx.x; item < params_.items; item += gridDim.x) {
      take_q();
      OnlineSoftmax softmax;
      bool has_keys = false;
#pragma unroll 1
      for (bool is_last = false; !is_last;) {
        Accumulator<kTileKeys> scores;
        start_qk(scores);
        is_last = shared_.is_last[state_.stage()] != 0;
        has_keys |= softmax_step(scores, softmax);
      }
      // Epilogue: write the LSE, and hand over 1 / row sum with the next item's Q.
      next_stage().arrive();
      float factors[2];
#pragma unroll
      for (int half = 0; half < kWarpHeads / 8; ++half) {
        const int head = kWarpHeads * warp_ + Accumulator<kTileKeys>::row(half);
        factors[half] = finish_row<T>(params_.p, softmax, half, params_.row_of(item),
                                      params_.first_head_of(item) + head, has_keys);
      }
      shared_.full[state_.stage()].wait(state_.parity());
      put_factors(factors);
    }
    next_stage().arrive();
  }

 private:
  static constexpr int kWarpHeads = Transposed ? 8 : 16;

  /// Returns the barrier that hands over the stage before.
  INSTRIDE_DEVICE Barrier& next_stage() {
    return shared_.p_ready[std::exchange(state_, state_.next()).stage()];
  }

  INSTRIDE_DEVICE void put_factors(const float (&factors)[2]) {
    float* own = shared_.factors[state_.stage()] + kWarpHeads * warp_ + lane_index() / 4;
    if (lane_index() % 4 == 0) own[0] = factors[0];
    if (lane_index() % 4 == 0 && !Transposed) own[8] = factors[1];
  }

  INSTRIDE_DEVICE void take_q() {
    const auto& stage = shared_.stages[state_.stage()];
#pragma unroll
    for (int slice = kHeldColumns / 16; slice < D / 16; ++slice) {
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

  /// S = Q K^T. The previous P is handed over only once this GEMM is under way. P V then runs
  /// beside the next softmax, which would otherwise leave the tensor cores idle. With few heads the
  /// gather sets the pace, so P does not wait for keys that are late.
  INSTRIDE_DEVICE void start_qk(Accumulator<kTileKeys>& scores) {
    Barrier& before = next_stage();
    const auto& keys = shared_.stages[state_.stage()];
    Barrier& full = shared_.full[state_.stage()];
    const bool late = Transposed && warp_any(!full.is_complete(state_.parity()));
    if (late) before.arrive();
    full.wait(state_.parity());
    fence_for_async_reads();
    wgmma_fence();
    wgmma<kHeldColumns / 16>(scores, q_, k_major(keys).unhoisted(), false);
    if (!late) before.arrive();
    const auto q_rest = mn_major(shared_.q_rest).unhoisted();
    wgmma<q_rest.kSlices>(scores, q_rest, k_major(keys).unhoisted(), true, 0, kHeldColumns / 16);
    wgmma_commit();
  }

  /// Turns S into P. Returns whether the tile has a key.
  INSTRIDE_DEVICE bool softmax_step(Accumulator<kTileKeys>& scores, OnlineSoftmax& softmax) {
    const int stage = state_.stage();
    const auto valid = reinterpret_cast<const uint2&>(shared_.valid[stage]);
    wgmma_wait<0>(scores);
    // Mask.
    bool has_key = true;
    if ((valid.x & valid.y) != ~0U) {
      has_key = (valid.x | valid.y) != 0;
      const auto bad = reinterpret_cast<const uint2&>(shared_.bad[stage]);
      const float masked =
          ((bad.x & ~valid.x) | (bad.y & ~valid.y)) != 0 ? kNotANumber : -kInfinity;
      const unsigned own[2] = {valid.x >> scores.column(0), valid.y >> scores.column(0)};
#pragma unroll
      for (int i = 0; i < 2 * scores.kPerRow; ++i) {
        const int column = scores.column_step(i / 2);
        keep_if_bit(scores.at(i % 2, i / 2), own[column / 32], column % 32, masked);
      }
    }
    // Constants in the padding let the compiler drop its share of the softmax.
#pragma unroll
    for (int entry = 0; Transposed && entry < scores.kPerRow; ++entry) scores.at(1, entry) = 0;
    // Row max, rescale and exp.
    put_factors(softmax.update_max<false>(scores, params_.p.scale).factors);
    Fragment<T, kTileKeys> p;
    StepSums sums;
    softmax.exponentiate<0, p.kSlices>(p, sums, scores, params_.p.scale);
    softmax.add_sums(sums);
    // Store P over the RoPE columns, once every warp has read them.
    if constexpr (D > kValueSize) named_sync<kWarpgroupThreads>();
    Tile64<T>& target = shared_.p(stage);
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
    return has_key;
  }

  const ForwardParams& params_;
  ForwardStorage<T, D>& shared_;
  const int warp_;
  PipelineState<kStages> state_;
  Fragment<T, kHeldColumns> q_;
};

}  // namespace instride::sparse::sm90
