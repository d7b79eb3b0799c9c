// The compiled variants of the Ampere forward kernel.
#pragma once

#include "attention/common/variant.cuh"
#include "attention/sm80/forward.cuh"

namespace instride::attention::sm80 {

template <class T, int HeadSize, int ValueSize = HeadSize, bool General = false,
          bool Cached = false>
struct Config : Variant<T, HeadSize, ValueSize, General, Cached> {
  /// Two where the registers allow: each load of K and V from shared memory then serves twice.
  static constexpr int kSlabs = HeadSize <= 128 && !General ? 2 : 1;
  static constexpr int kKeys = HeadSize > 256 ? 16 : HeadSize <= 64 && !General ? 128 : 64;

  static Status launch(const Problem& problem, const Launch& launch) {
    return launch_forward<Config>(problem, launch);
  }
};

/// The last also takes values of 512 columns, in two parts.
template <class T>
Status forward_in(const Problem& problem, const Launch& launch) {
  return launch_first_serving<Config<T, 64>, Config<T, 96>, Config<T, 128>, Config<T, 192, 128>,
                              Config<T, 256>, Config<T, 64, 64, true>, Config<T, 128, 128, true>,
                              Config<T, 256, 256, true>, Config<T, 512, 256, true>>(problem,
                                                                                    launch);
}

template <class T, int Size, bool General = false>
using CachedConfig = Config<T, Size, Size, General, true>;

template <class T>
Status forward_cached_in(const Problem& problem, const Launch& launch) {
  return launch_first_serving<CachedConfig<T, 64>, CachedConfig<T, 128>, CachedConfig<T, 256>,
                              CachedConfig<T, 128, true>, CachedConfig<T, 256, true>,
                              Config<T, 512, 256, true, true>>(problem, launch);
}

}  // namespace instride::attention::sm80
