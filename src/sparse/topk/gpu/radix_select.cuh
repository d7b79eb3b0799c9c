// Exact radix select by one block: the search for the cut, and the listing of what makes it.
//
// A source has a `size`, and gives `order(i)` up to the next multiple of `kSelectBatch`. Past its
// size the order is no better than any before. Each warp reads one run of the source.
#pragma once

#include <climits>

#include "device/scan.cuh"

namespace instride::sparse {

inline constexpr unsigned kSelectBatch = 128;

/// A score as an integer that is less for a better one. Both zeros have the same, and NaN the
/// least.
struct Order {
  static constexpr unsigned kZero = 0x80000000, kMinusInfinity = 0xff800000, kNan = 0x00400000;
  static constexpr unsigned kAbsent = 0xffffffff;

  static INSTRIDE_DEVICE unsigned of_number(float score) {
    const unsigned bits = __float_as_uint(score);
    return bits >= kZero ? bits : kZero - bits;
  }

  static INSTRIDE_DEVICE unsigned of(float score) { return isnan(score) ? kNan : of_number(score); }

  /// The least number whose order is at most `order`.
  static INSTRIDE_DEVICE float score(unsigned order) {
    return __uint_as_float(order > kZero ? ::min(order, kMinusInfinity) : kZero - order);
  }
};

/// Takes all whose order is below `order`, and the first `ties` of those that have it.
struct Cut {
  unsigned order = Order::kAbsent;
  int ties = 0;
};

/// Every thread of the block makes each call.
template <int Threads>
class BlockSelect {
  static constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kOwnBins = kBins / Threads;
  static constexpr int kWarps = Threads / 32;
  using Scan = device::BlockScan<device::Sum>;

  struct alignas(16) OwnBins {
    int counts[kOwnBins];
  };

  struct Found {
    int bin, before, through;
  };

 public:
  struct Shared {
    OwnBins bins[Threads];  ///< Zeros between calls.
    Scan::Shared scan;
    Found found;
    int better[kWarps], tied[kWarps];
  };

  INSTRIDE_DEVICE explicit BlockSelect(Shared& shared) : shared_(shared) {
    shared.bins[threadIdx.x] = {};
  }

  /// The cut that takes the best `count`, from 1 to the source's size, and at most `slack` more.
  /// The values are those of a T. Begins with a barrier, and ends with one.
  template <class T, class Source>
  INSTRIDE_DEVICE Cut find(const Source& source, int count, int slack = 0) {
    // The orders of a 16-bit type end in at least 13 zeros.
    constexpr int kLastShift = sizeof(T) == 2 ? 32 - 2 * kDigitBits : 0;
    int* const bins = reinterpret_cast<int*>(shared_.bins);
    unsigned low = 0, span = Order::kAbsent - 1;
    __syncthreads();
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      warp_each(source, [&](unsigned, unsigned order) {
        if (order - low <= span) atomicAdd(bins + ((order - low) >> shift), 1);
      });
      const Found found = find_bin(count);
      low += static_cast<unsigned>(found.bin) << shift;
      span = (1U << shift) - 1;
      if (found.through - count <= slack) return {low + span, INT_MAX};
      count -= found.before;
      if (shift == kLastShift) return {low, count};
    }
  }

  /// Calls `take(place, i)` for what `cut` takes, where places rise from 0 with i. Once a block.
  template <class Source, class Take>
  INSTRIDE_DEVICE void list(const Source& source, const Cut& cut, Take take) {
    using device::kWholeWarp;
    const int lane = device::lane_index(), warp = static_cast<int>(threadIdx.x / 32);
    int better = 0, tied = 0;
    warp_each(source, [&](unsigned, unsigned order) {
      better += order < cut.order;
      tied += order == cut.order;
    });
    better = __reduce_add_sync(kWholeWarp, better);
    tied = __reduce_add_sync(kWholeWarp, tied);
    if (lane == 0) {
      shared_.better[warp] = better;
      shared_.tied[warp] = tied;
    }
    __syncthreads();
    better = __reduce_add_sync(kWholeWarp, lane < warp ? shared_.better[lane] : 0);
    tied = __reduce_add_sync(kWholeWarp, lane < warp ? shared_.tied[lane] : 0);

    const unsigned earlier_lanes = (1U << lane) - 1;
    int place = better + min(tied, cut.ties);
    warp_each(source, [&](unsigned index, unsigned order) {
      const unsigned ties = __ballot_sync(kWholeWarp, order == cut.order);
      const bool taken = order < cut.order ||
                         (order == cut.order && tied + __popc(ties & earlier_lanes) < cut.ties);
      const unsigned takers = __ballot_sync(kWholeWarp, taken);
      if (taken) take(place + __popc(takers & earlier_lanes), index);
      tied += __popc(ties);
      place += __popc(takers);
    });
  }

 private:
  /// Calls `use(i, order)` from the whole warp, 32 neighbours at a time.
  template <class Source, class Use>
  static INSTRIDE_DEVICE void warp_each(const Source& source, Use use) {
    constexpr unsigned kLoads = kSelectBatch / 32;
    const unsigned size = source.size, run = ceil_div(size, kLoads * Threads) * kSelectBatch;
    const unsigned begin = threadIdx.x / 32 * run, end = ::min(begin + run, size);
#pragma unroll 1
    for (unsigned first = begin; first < end; first += kSelectBatch) {
      const unsigned own = first + threadIdx.x % 32;
      unsigned orders[kLoads];
#pragma unroll
      for (unsigned i = 0; i < kLoads; ++i) orders[i] = source.order(own + 32 * i);
#pragma unroll
      for (unsigned i = 0; i < kLoads; ++i) use(own + 32 * i, orders[i]);
    }
  }

  /// The bin at which the running total reaches `count`. Clears the bins.
  INSTRIDE_DEVICE Found find_bin(int count) {
    __syncthreads();
    const OwnBins own = shared_.bins[threadIdx.x];
    shared_.bins[threadIdx.x] = {};
    int sum = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) sum += own.counts[i];
    const auto totals = Scan(shared_.scan)(sum);
    if (totals.before < count && count <= totals.through) {
      int before = totals.before;
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) {
        const int through = before + own.counts[i];
        if (before < count && count <= through) {
          shared_.found = {static_cast<int>(threadIdx.x) * kOwnBins + i, before, through};
        }
        before = through;
      }
    }
    __syncthreads();
    return shared_.found;
  }

  Shared& shared_;
};

}  // namespace instride::sparse
