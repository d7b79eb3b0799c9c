// Integer helpers for index arithmetic that runs on the host and on the device alike.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define INSTRIDE_PORTABLE __host__ __device__ __forceinline__
#else
#define INSTRIDE_PORTABLE inline
#endif

namespace instride {

template <class T>
INSTRIDE_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INSTRIDE_PORTABLE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
INSTRIDE_PORTABLE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
INSTRIDE_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

/// The integers from `begin` up to, but without, `end`.
struct Range {
  int begin = 0;
  int end = 0;

  INSTRIDE_PORTABLE constexpr int size() const { return end - begin; }
};

}  // namespace instride
