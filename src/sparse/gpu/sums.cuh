// The life of a `KeySums`: its workspace, its clearing, its fixed point and its rounding.
//
// A caller runs `clear`; for fixed point, kernels that raise `Maxima` and one thread's call of
// `set_bound`; the kernels that add; and `round_into`.
#pragma once

#include "core/launch.hpp"
#include "sparse/gpu/key_sums.cuh"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// On the device: magnitudes that are the same in any order of work, and the fixed point that
/// follows from them.
struct alignas(16) Maxima {
  static constexpr int kCount = 15;

  float values[kCount];  ///< The caller gives them their meaning. NaN ranks above infinity.
  float steps_per_unit;

  /// From a whole warp: raises `values[which]` to the magnitude of every lane's `value`.
  INSTRIDE_DEVICE void warp_raise(int which, float value) {
    const unsigned bits = __reduce_max_sync(device::kWholeWarp, __float_as_uint(value) & ~0u >> 1);
    auto* target = reinterpret_cast<unsigned*>(values + which);
    if (device::lane_index() == 0 && bits > __ldcg(target)) atomicMax(target, bits);
    __syncwarp();
  }

  /// No sum's magnitude is to pass `bound`; one of up to four times that still fits. A bound that
  /// is not finite makes every result NaN.
  INSTRIDE_DEVICE void set_bound(double bound) {
    constexpr int kBits = 61, kMostExponent = 126;
    int exponent = 0;
    frexp(bound, &exponent);
    const int power = clamped(kBits - exponent, -kMostExponent, kMostExponent);
    const bool fits = isfinite(bound) && power <= kBits - exponent;
    steps_per_unit = __int_as_float(fits ? (power + 127) << 23 : 0x7fffffff);
  }
};

/// The start of a workspace.
struct SumsSpace {
  int keys = 0;
  int columns = 0;  ///< A multiple of 16.
  bool fixed_point = false;

  /// A multiple of 16.
  std::size_t bytes() const { return entry_bytes() + sizeof(Maxima); }

  Maxima* maxima(const Launch& launch) const {
    return reinterpret_cast<Maxima*>(static_cast<char*>(launch.workspace) + entry_bytes());
  }

  KeySums sums(const Launch& launch) const {
    return {launch.workspace, columns, fixed_point ? &maxima(launch)->steps_per_unit : nullptr};
  }

  /// Zeroes the sums, the maxima, and `more_bytes` after them, a multiple of 16. If nothing is
  /// added then, no bound need be set.
  Status clear(const Launch& launch, std::size_t more_bytes = 0) const;

  /// Writes all of `target`: (keys, columns), 16-bit, in any layout.
  Status round_into(const Array& target, const Launch& launch) const;

 private:
  std::size_t entry_bytes() const {
    return static_cast<std::size_t>(keys) * columns * (fixed_point ? 8 : 4);
  }
};

}  // namespace instride::sparse
