// The mma.sync kernels' gathered KV source: 16 keys a step, by their indices, with cp.async.
#pragma once

#include "device/chunk.cuh"
#include "device/copy.cuh"
#include "sparse/attention/gpu/pending_key.cuh"

namespace instride::sparse::sm80 {

using namespace device;

inline constexpr int kStepKeys = 16;

/// Sixteen keys or heads. With D = 512 the last panel, of RoPE columns, takes no part.
template <class T>
using WideTile = SharedTile<T, 16, kMaxHeadSize>;

/// A row's keys, step by step, in every warp. An index is not looked at until a step after its
/// load, which `Slots::key` would wait for.
class KeyStream {
 public:
  INSTRIDE_DEVICE KeyStream(const Slots& slots, int row)
      : length_(slots.length(row)), bad_(slots.is_bad(row)) {
    for (unsigned slot = 8 * threadIdx.x; slot < length_; slot += 8 * blockDim.x) {
      prefetch_to_l2(PendingKey::words_of(slots, row, slot));
    }
    load(slots, row, 0);
  }

  INSTRIDE_DEVICE int steps() const { return ceil_div<unsigned>(length_, kStepKeys); }

  /// From the whole warp: whether the row's length is bad, or one of the slots so far.
  INSTRIDE_DEVICE bool is_bad() const { return warp_any(bad_); }

  /// For steps 0, 1 and so on: the key of slot `lane % 16`, or -1.
  INSTRIDE_DEVICE int take(const Slots& slots, int row, int step) {
    const int key = pending_.get(slots);
    bad_ |= pending_.is_bad(slots);
    load(slots, row, step + 1);
    return key;
  }

 private:
  INSTRIDE_DEVICE void load(const Slots& slots, int row, unsigned step) {
    pending_.fetch(slots, row, step * kStepKeys + lane_index() % kStepKeys, length_);
  }

  unsigned length_;
  bool bad_;
  PendingKey pending_;
};

/// Bit i is set if slot i of the step is valid.
INSTRIDE_DEVICE unsigned valid_slots(int key) {
  return __ballot_sync(kWholeWarp, key >= 0) & ((1u << kStepKeys) - 1);
}

/// Starts to copy a step's keys, with zeros for invalid slots. `key` is from a `KeyStream`.
template <int Threads, class T>
INSTRIDE_DEVICE void block_gather(WideTile<T>& tile, const Strided<2>& kv, const RowFormat& format,
                                  int key) {
  const auto source = [&](int slot) {
    const int own = __shfl_sync(kWholeWarp, key, slot);
    return GlobalRow<const T>{kv.at<const T>(own), own >= 0};
  };
  if (!format.aligned) {
    block_copy<Threads>(tile, {format.columns, unhoisted(format.column_stride), false}, source);
    return;
  }
  // Unlike block_copy, one instruction for each chunk.
  const int chunk = static_cast<int>(threadIdx.x % 8);
#pragma unroll
  for (int first = 0; first < kStepKeys; first += Threads / 8) {
    const int slot = first + static_cast<int>(threadIdx.x / 8);
    if (Threads / 8 > kStepKeys && slot >= kStepKeys) break;
    const GlobalRow<const T> row = source(slot);
    unsigned char* target = tile.bytes + tile.offset(slot, chunk);
    if (row.present) {
      const T* chunks = unhoisted(row.data + 8 * chunk);
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        if (panel * kPanelColumns < kValueSize || format.columns > kValueSize) {
          copy_async(shared_address(target) + panel * tile.kPanelBytes,
                     chunks + panel * kPanelColumns);
        }
      }
    } else {
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        *reinterpret_cast<uint4*>(target + panel * tile.kPanelBytes) = uint4{};
      }
    }
  }
}

}  // namespace instride::sparse::sm80
