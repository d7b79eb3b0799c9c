// What the Ampere forward and backward kernels share: a block's heads and keys, and their copies.
#pragma once

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/store.cuh"
#include "sparse/gpu/access.cuh"

namespace instride::sparse::sm80 {

using namespace device;

inline constexpr int kStepKeys = 16;
inline constexpr int kSlabHeads = 16;

/// Sixteen keys or heads. With D = 512 the last panel, the tail, takes no part.
template <class T>
using WideTile = SharedTile<T, 16, kMostHeadSize>;

/// A block has `Slabs` times 16 heads of one row. The blocks of a row are neighbours, so that they
/// find its keys in L2.
template <int Slabs>
struct BlockHeads {
  int row, first;

  static INSTRIDE_PORTABLE unsigned per_row(const Attention& p) {
    return ceil_div<unsigned>(p.heads, Slabs * kSlabHeads);
  }

  static dim3 blocks(const Attention& p) { return dim3(p.rows * per_row(p)); }

  INSTRIDE_DEVICE explicit BlockHeads(const Attention& p)
      : row(blockIdx.x / per_row(p)), first(blockIdx.x % per_row(p) * Slabs * kSlabHeads) {}
};

/// Calls `function<T, Slabs>()`.
template <class Function>
Status with_variant(const Attention& p, Function function) {
  return with_element_type(p.dtype, [&]<class T>() {
    return p.heads <= kSlabHeads ? function.template operator()<T, 1>()
                                 : function.template operator()<T, 2>();
  });
}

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
INSTRIDE_DEVICE void block_gather(WideTile<T>& tile, const Attention& p, const RowFormat& format,
                                  int key) {
  const auto source = [&](int slot) {
    const int own = __shfl_sync(kWholeWarp, key, slot);
    return GlobalRow<const T>{p.kv.at<const T>(own), own >= 0};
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

/// Starts to copy 16 heads of a row. Those that are not `used(head)` become zeros.
template <int Threads, class T, int Columns, class Used>
INSTRIDE_DEVICE void block_copy_heads(SharedTile<T, kSlabHeads, Columns>& tile, const Array& array,
                                      int columns, int row, int first_head, Used used) {
  block_copy<Threads>(tile, row_format(array, columns), [&](int index) {
    return GlobalRow<const T>{array.at<const T>(row, first_head + index), used(first_head + index)};
  });
}

/// Stores the warp's columns, from `first_column`, of those of its 16 heads that exist.
template <class T, int Columns>
INSTRIDE_DEVICE void warp_store_heads(const Accumulator<Columns>& source, const float (&factors)[2],
                                      const Array& array, int row, Range heads, int first_column) {
  warp_store<T>(
      source, factors, row_format(array, Columns),
      [&](int half) {
        const int head = heads.begin + source.row(half);
        return GlobalRow<T>{array.at<T>(row, head, first_column), head < heads.end};
      },
      ShuffleTranspose{});
}

/// d += left * the block of `tile` at its `slice`, for a right operand in the role `As`.
template <Role As, class Tile>
INSTRIDE_DEVICE void multiply_slice(Accumulator<16>& d, const std::uint32_t (&left)[4],
                                    const Tile& tile, int slice) {
  std::uint32_t right[4];
  warp_load_block<As>(right, tile, 0, slice);
  device::mma_16x16<typename Tile::Element>(d, 0, left, right);
}

}  // namespace instride::sparse::sm80
