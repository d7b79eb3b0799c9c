// What Hopper's two forward kernels share: the producer that gathers keys, and their masks. The
// loop is MLA's, in attention/sm90/mla/consumers.cuh.
#pragma once

#include "attention/sm90/mla/consumers.cuh"
#include "sparse/attention/gpu/epilogue.cuh"
#include "sparse/attention/sm90/gather.cuh"

namespace instride::sparse::sm90 {

namespace mla = attention::sm90::mla;
using mla::kProducerWarps, mla::kStages;

inline constexpr int kHeads = mla::kBlockM;

struct ForwardParams {
  Attention p;
  Divisor head_blocks;
  int items;

  INSTRIDE_DEVICE int row_of(int item) const { return head_blocks.divide(item); }
  INSTRIDE_DEVICE int first_head_of(int item) const {
    return (item - row_of(item) * head_blocks.value()) * kHeads;
  }
};

struct SlotMasks {
  /// A bit for each slot. One that is bad, or in a row of a bad length, is not valid.
  alignas(8) std::uint8_t valid[kStages][kProducerWarps], bad[kStages][kProducerWarps];
  Barrier empty[kStages];  ///< For producers that are not the PV consumers.
};

template <class T, int D>
using ForwardStorage = mla::Storage<T, D, kValueSize, SlotMasks>;

/// Walks through the block's tiles, three ahead of the GEMMs.
template <class T, int D, bool Transposed = false>
class Producer {
 public:
  INSTRIDE_DEVICE Producer(const ForwardParams& params, ForwardStorage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE bool done() const { return item_ >= params_.items; }

  /// Finds the tile's rows, and leaves its mask. An item has at least one tile of keys.
  INSTRIDE_DEVICE void prepare(int stage) {
    if (done()) return;
    const Slots& slots = params_.p.slots;
    const int row = params_.row_of(item_);
    if (next_slot_ == 0) length_ = slots.checked_length(row);
    index_ = next_slot_ == 0 ? head() : key_.get(slots);
    const unsigned valid = __ballot_sync(kWholeWarp, index_ >= 0);
    const unsigned bad = __ballot_sync(kWholeWarp, key_.is_bad(slots)) | length_ >> 31;
    // Loads return in order, so this one must not queue behind the copies.
    key_.fetch(slots, row, own_slot(next_slot_, warp_), max(length_, 0));
    if (lane_index() == 0 && next_slot_ != 0) {
      shared_.own.valid[stage][warp_] = static_cast<std::uint8_t>(valid);
      shared_.own.bad[stage][warp_] = static_cast<std::uint8_t>(bad);
    }
    __syncwarp();
  }

  INSTRIDE_DEVICE void fill(int stage) {
    if (done()) {
      // The QK consumer still needs a stage for the last item's factors.
      shared_.full[stage].arrive();
      shared_.full[stage].warp_arrive();
      return;
    }
    const Attention& p = params_.p;
    const bool is_q = next_slot_ == 0, is_last = !is_q && next_slot_ >= length_;
    warp_gather<D>(shared_.stages[stage], warp_,
                   is_q ? p.q.at<const T>(params_.row_of(item_)) : p.kv.at<const T>(0),
                   is_q ? p.q.stride[1] : p.kv.stride[0], index_);
    shared_.full[stage].arrive_after_copies();
    if (lane_index() == 0) {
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
  int index_ = 0;      ///< Of the lane's row in that tile.
  PendingKey key_;
};

/// A warp's `Count` heads of an item, for `QkConsumer::attend`.
template <class T, int Count>
struct WarpHeads {
  const ForwardParams& params;
  const SlotMasks& masks;
  int item, warp;
  bool has_keys = false;

  INSTRIDE_DEVICE float softmax_scale() const { return params.p.scale; }

  INSTRIDE_DEVICE uint2 next_mask(int stage) const {
    return reinterpret_cast<const uint2&>(masks.valid[stage]);
  }

  INSTRIDE_DEVICE void make_logits(Accumulator<kTileKeys>& scores, uint2 valid, int stage) {
    bool has_key = true;
    if ((valid.x & valid.y) != ~0U) {
      has_key = (valid.x | valid.y) != 0;
      const auto bad = reinterpret_cast<const uint2&>(masks.bad[stage]);
      const float masked =
          ((bad.x & ~valid.x) | (bad.y & ~valid.y)) != 0 ? kNotANumber : -kInfinity;
      const unsigned own[2] = {valid.x >> scores.column(0), valid.y >> scores.column(0)};
#pragma unroll
      for (int i = 0; i < 2 * scores.kPerRow; ++i) {
        const int column = scores.column_step(i / 2);
        keep_if_bit(scores.at(i % 2, i / 2), own[column / 32], column % 32, masked);
      }
    }
    has_keys |= has_key;
  }

  INSTRIDE_DEVICE void finish(const OnlineSoftmax& softmax, float (&factors)[2]) const {
#pragma unroll
    for (int half = 0; half < Count / 8; ++half) {
      const int head = Count * warp + Accumulator<kTileKeys>::row(half);
      factors[half] = finish_row<T>(params.p, softmax, half, params.row_of(item),
                                    params.first_head_of(item) + head, has_keys);
    }
  }
};

template <class T, int D, bool Transposed = false>
INSTRIDE_DEVICE void consume_qk(const ForwardParams& params, ForwardStorage<T, D>& shared,
                                int warp) {
  using Consumer = mla::QkConsumer<ForwardStorage<T, D>, Transposed, Transposed>;
  Consumer consumer(shared, warp);
  consumer.start();
  for (int item = blockIdx.x; item < params.items; item += gridDim.x) {
    consumer.attend(WarpHeads<T, Consumer::kWarpRows>{params, shared.own, item, warp});
  }
  consumer.finish();
}

}  // namespace instride::sparse::sm90
