// The compiled variants of the Hopper forward kernel.
#pragma once

#include "attention/common/variant.cuh"
#include "attention/sm90/forward/cost.hpp"
#include "attention/sm90/forward/kernel.cuh"

namespace instride::attention::sm90 {

template <class T, int HeadSize, int ValueSize = HeadSize, bool General = false,
          bool Cached = false, bool Short = false>
struct Config : Variant<T, HeadSize, ValueSize, General, Cached> {
  static constexpr bool kShort = Short;  ///< Tiles of 128 rows, where others would have 192.
  /// Three where their 160 registers hold the accumulators: more warps hide more of the softmax.
  static constexpr int kWarpgroups = max(HeadSize, ValueSize) <= (!General ? 128
                                                                  : Cached ? 0
                                                                           : 64) &&
                                             !Short
                                         ? 3
                                         : 2;
  /// The widest step whose scores and weights fit beside the output without spills.
  static constexpr int kKeys = General            ? 64
                               : Short            ? 128
                               : ValueSize <= 80  ? 96
                               : ValueSize <= 96  ? 80
                               : ValueSize <= 128 ? (kWarpgroups == 3 ? 64 : 128)
                               : ValueSize <= 192 ? 96
                               : Cached           ? 64
                                                  : 80;
  static constexpr bool kStagesBias = General && !Cached && HeadSize <= 128;
  static constexpr int kQueryStages = HeadSize <= 128 ? 2 : 1;

  // K and V get the shared memory that Q and the transposes leave.
  static constexpr int kQueryBytes =
      kWarpgroups * kQueryStages * sizeof(SharedTile<T, 64, HeadSize>);
  static constexpr int kStepBytes =
      sizeof(SharedTile<T, kKeys, HeadSize>) + sizeof(SharedTile<T, kKeys, ValueSize>);
  static constexpr int kTileBudget =
      224 * 1024 - (kStagesBias ? 4 * kWarpgroups * sizeof(SharedBias<kKeys, false>) : 0);
  static constexpr int kTransposeBytes = 4 * kWarpgroups * sizeof(SharedTranspose);
  static constexpr bool kTransposeInShared =
      kQueryBytes + 2 * kStepBytes + kTransposeBytes <= kTileBudget;
  static constexpr int kStages =
      min((kTileBudget - kQueryBytes - (kTransposeInShared ? kTransposeBytes : 0)) / kStepBytes, 4);

  static Status launch(const Problem& problem, const Launch& launch) {
    return launch_forward<Config>(problem, launch);
  }
};

/// Serves the calls that it finishes sooner than the variant with taller tiles would.
template <class T, int Size>
struct ShortTiles : Config<T, Size, Size, false, false, true> {
  static bool is_sooner(const Problem& problem, const DeviceFacts& device) {
    using Tall = Config<T, Size>;
    // A row's bits depend on its variant, and the host does not see a packed batch's lengths.
    if (problem.deterministic || problem.queries.packed() || !Tall::serves(problem)) return false;
    // Microseconds. A step of either tall variant takes 1.
    constexpr double kStep = Size == 64 ? 1.03 : 1.42, kMargin = 0.97;
    return forward_cost(problem, device, 128, ShortTiles::kKeys, kStep) <
           kMargin * forward_cost(problem, device, 192, Tall::kKeys, 1);
  }
};

template <class T>
Status forward_in(const Problem& problem, const Launch& launch) {
  if (ShortTiles<T, 64>::is_sooner(problem, launch.device)) {
    return ShortTiles<T, 64>::launch(problem, launch);
  }
  if (!Config<T, 96>::serves(problem) && ShortTiles<T, 128>::is_sooner(problem, launch.device)) {
    return ShortTiles<T, 128>::launch(problem, launch);
  }
  return launch_first_serving<Config<T, 64>, Config<T, 80>, Config<T, 96>, Config<T, 128>,
                              Config<T, 192, 128>, Config<T, 160>, Config<T, 192>, Config<T, 256>,
                              Config<T, 64, 64, true>, Config<T, 128, 128, true>,
                              Config<T, 256, 256, true>>(problem, launch);
}

template <class T, int Size, bool General = false>
using CachedConfig = Config<T, Size, Size, General, true>;

template <class T>
Status forward_cached_in(const Problem& problem, const Launch& launch) {
  return launch_first_serving<CachedConfig<T, 64>, CachedConfig<T, 128>, CachedConfig<T, 256>,
                              CachedConfig<T, 128, true>, CachedConfig<T, 256, true>>(problem,
                                                                                      launch);
}

}  // namespace instride::attention::sm90
