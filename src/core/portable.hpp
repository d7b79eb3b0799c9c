// Integer helpers for index arithmetic that runs on the host and on the device alike.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define INSTRIDE_PORTABLE __host__ __device__ __forceinline__
#else
#define INSTRIDE_PORTABLE inline
#endif

namespace instride {

template <class T>
INSTRIDE_PORTABLE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INSTRIDE_PORTABLE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
INSTRIDE_PORTABLE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T>
INSTRIDE_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

/// Divides numbers in [0, 2^31) by one multiplication. A GPU has no integer divider.
class Divisor {
 public:
  Divisor() = default;
  explicit constexpr Divisor(int value) : value_(value) {
    shift_ += static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)));
    multiplier_ =
        static_cast<std::uint32_t>(ceil_div<std::int64_t>(std::int64_t{1} << shift_, value));
  }

  INSTRIDE_PORTABLE constexpr int value() const { return value_; }
  INSTRIDE_PORTABLE constexpr int divide(int number) const {
    return static_cast<int>(std::uint64_t{multiplier_} * static_cast<unsigned>(number) >> shift_);
  }

 private:
  int value_ = 1;
  int shift_ = 31;
  std::uint32_t multiplier_ = 1U << 31;
};

/// Of a positive number.
INSTRIDE_PORTABLE int floor_log2(int value) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(value);
#else
  return std::bit_width(static_cast<unsigned>(value)) - 1;
#endif
}

/// The integers from `begin` up to, but without, `end`.
struct Range {
  int begin = 0;
  int end = 0;

  INSTRIDE_PORTABLE constexpr int size() const { return end - begin; }
};

}  // namespace instride
