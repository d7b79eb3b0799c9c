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
    if constexpr (Columns % 32 == 0) {
      if (steps_per_unit == nullptr && !warp_any((keys[0] | keys[1]) < 0)) {
        return warp_add_lines(source, keys, first_column);
      }
    }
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

 private:
  /// L2 adds whole lines a fifth faster than half lines, so two quads take their rows in turn.
  template <int Columns>
  INSTRIDE_DEVICE void warp_add_lines(const device::Accumulator<Columns>& source,
                                      const int (&keys)[2], int first_column) const {
    using namespace device;
    const int lane = unhoisted(lane_index());
    const bool odd = (lane & 4) != 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* rows[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned key = __shfl_sync(kWholeWarp, keys[half], (lane & 24) + 4 * i);
        rows[i] = static_cast<float*>(data) + std::uint64_t{key} * columns +
                  (first_column + (lane & 7) * 4);
      }
#pragma unroll
      for (int entry = 0; entry < Columns / 4; entry += 8) {
        float lines[2][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float left = source.at(half, entry + i), right = source.at(half, entry + 4 + i);
          const float got = __shfl_xor_sync(kWholeWarp, odd ? left : right, 4);
          lines[0][i] = odd ? got : left;
          lines[1][i] = odd ? right : got;
        }
        add_to(rows[0] + 4 * entry, Chunk<float>::round(lines[0]));
        add_to(rows[1] + 4 * entry, Chunk<float>::round(lines[1]));
      }
    }
  }
};

}  // namespace instride::sparse
