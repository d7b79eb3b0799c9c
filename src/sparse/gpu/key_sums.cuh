// The sums of the keys' gradients, to which many blocks add at once.
#pragma once

#include "device/chunk.cuh"
#include "device/tile.cuh"

namespace instride::sparse {

/// A compact matrix with a row for each key. In each slice of 16 columns, the four that one thread
/// of an accumulator holds lie side by side.
///
/// The entries are float32 or, for the same bits in any order, 64-bit integers.
struct KeySums {
  void* data = nullptr;
  int columns = 0;  ///< In the order of `place_by_thread`.
  /// Null for float32. Otherwise on the device: the power of two that turns a value into integer
  /// steps, so that no sum can overflow. It is NaN if the sums are not to be finite.
  const float* steps_per_unit = nullptr;

  /// Adds the warp's 16 rows, whose first column is a multiple of 16. `keys` are those of the
  /// thread's two rows, and a negative one is skipped.
  template <int Columns>
  INSTRIDE_DEVICE void warp_add(const device::Accumulator<Columns>& source, const int (&keys)[2],
                                int first_column) const {
    using namespace device;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (keys[half] < 0) continue;
      const std::int64_t first =
          std::int64_t{keys[half]} * columns + first_column + lane_index() % 4 * 4;
      if (steps_per_unit == nullptr) {
#pragma unroll
        for (int i = 0; i < Columns / 4; i += 4) {
          add_to(static_cast<float*>(data) + first + 4 * i,
                 Chunk<float>::round({source.at(half, i), source.at(half, i + 1),
                                      source.at(half, i + 2), source.at(half, i + 3)}));
        }
        continue;
      }
      const float factor = *steps_per_unit;
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        atomicAdd(static_cast<unsigned long long*>(data) + first + i / 4 * 16 + i % 4,
                  static_cast<unsigned long long>(__float2ll_rn(source.at(half, i) * factor)));
      }
    }
    __syncwarp();
  }
};

}  // namespace instride::sparse
