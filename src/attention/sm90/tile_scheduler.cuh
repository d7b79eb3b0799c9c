// How a persistent Hopper kernel gets its tiles.
#pragma once

#include "attention/common/engines.hpp"
#include "attention/common/row_format.cuh"
#include "attention/common/schedule.hpp"
#include "device/launch.cuh"
#include "device/pipeline.cuh"

namespace instride::attention::sm90 {

struct Nothing {};

template <bool Present, class Member>
using Optional = std::conditional_t<Present, Member, Nothing>;

/// Hands out tile numbers. A block's first is its own index.
struct TileCounter {
  int blocks;
  int* claimed;  ///< Counts the tiles after those. Null with a block for each tile.
  bool zeroed_by_previous_kernel;
  /// If set, it holds `claimed`, and numbers count from its sequences' first.
  const decode::Remainder* remainder = nullptr;

  static TileCounter of(const Schedule& schedule, const DeviceFacts& device, int* counter,
                        bool zeroed_by_previous_kernel) {
    if (counter == nullptr || schedule.tiles <= device.sm_count) {
      return {schedule.tiles, nullptr, false};
    }
    return {device.sm_count, counter, zeroed_by_previous_kernel};
  }
};

/// The producer prefetches the next tile with this many steps left: soon enough to hide the atomic,
/// and no sooner, since a tile claimed early may wait while another block is idle.
inline constexpr int kPrefetchSteps = 3;

/// The descriptions of a block's tiles, the last of which has no steps. One thread writes them, and
/// the producer waits for each. The consumers learn of one when its first operands arrive.
///
/// The writer runs at most three tiles, and the `Stages` of the tile's own operands, ahead of the
/// tile whose output is being written.
template <int Stages, int Slots = 8>
class TileScheduler {
  static_assert(Stages + 4 <= Slots);

 public:
  INSTRIDE_DEVICE void initialize(int producer_threads = 1) {
    pipeline_.initialize(producer_threads);
  }

  INSTRIDE_DEVICE const Tile& operator[](unsigned nth) const { return tiles_[nth % Slots]; }

  INSTRIDE_DEVICE const Tile& wait(unsigned nth) const {
    pipeline_.wait(PipelineState<1>(nth));
    return (*this)[nth];
  }

  /// From each of those threads, once for each tile that has steps.
  INSTRIDE_DEVICE void prefetch_next() { pipeline_.release({}); }

  struct Idle {
    INSTRIDE_DEVICE void operator()(unsigned /*nth*/) const {}
  };

  /// `after(nth)` runs for each tile but the last, once the next is described.
  template <bool InSplits = false, class After = Idle>
  INSTRIDE_DEVICE void run(const Problem& problem, const Schedule& schedule,
                           const TileCounter& counter, After after = {}) {
    const Range numbers = counter.remainder != nullptr
                              ? schedule.numbers_of(problem, counter.remainder->sequences)
                              : Range{0, schedule.tiles};
    const auto claim = [&] {
      if (counter.claimed == nullptr) return schedule.tiles;
      if (counter.zeroed_by_previous_kernel) wait_for_previous_kernel();
      return numbers.begin + counter.blocks + atomicAdd(counter.claimed, 1);
    };
    unsigned nth = 0;
    Barrier& full = pipeline_.acquire({});
    for (int number = numbers.begin + blockIdx.x; number < numbers.end; number = claim()) {
      const Tile tile = InSplits ? schedule.split(problem, number) : schedule.tile(problem, number);
      if (tile.steps == 0) continue;
      tiles_[nth % Slots] = tile;
      full.arrive();
      if (nth > 0) after(nth - 1);
      pipeline_.acquire_idly(PipelineState<1>(++nth));
    }
    tiles_[nth % Slots] = Tile{};
    full.arrive();
    wait_for_previous_kernel();
  }

 private:
  Tile tiles_[Slots];
  Pipeline<1> pipeline_;
};

}  // namespace instride::attention::sm90
