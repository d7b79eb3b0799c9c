// The accumulators of dkv or dk in global memory, to which many blocks add with atomics.
#pragma once

#include "device/chunk.cuh"
#include "device/tile.cuh"
#include "sparse/gpu/fixed_point.hpp"

namespace instride::sparse {

/// A compact matrix with a row for each key, of float32 or 64-bit integers. Each slice of 16
/// columns is ordered so that one instruction of a quad adds to whole sectors of L2, which set the
/// pace.
struct KeyGrads {
  enum class Mode : int {
    float32,
    measure,  ///< Terms only raise the `bounds`.
    fixed_point,
  };

  void* data = nullptr;
  int columns = 0;
  Mode mode = Mode::float32;
  KeyBound* bounds = nullptr;  ///< One for each key, but for float32.

  /// Of an integer in its row. A float32 lies at `place_by_thread(column)`.
  static INSTRIDE_DEVICE int integer_place(int column) {
    const int place = device::place_by_thread(column);
    return (place & ~15) | (place & 3) * 4 | (place & 12) / 4;
  }

  /// One thread's eight terms, from a multiple of 8.
  INSTRIDE_DEVICE void add(const float (&terms)[8], int key, int first_column) const {
    const std::int64_t first = std::int64_t{key} * columns;
    if (mode == Mode::measure) {
      float largest = 0;
#pragma unroll
      for (const float term : terms) largest = device::at_least(largest, fabsf(term));
      return raise_bound(key, largest, first_column);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = first_column + i;
      if (mode == Mode::float32) {
        atomicAdd(static_cast<float*>(data) + first + device::place_by_thread(column), terms[i]);
      } else {
        add_steps(first + integer_place(column), terms[i], bounds[key].root());
      }
    }
  }

  /// Adds the warp's 16 rows, whose first column is a multiple of 16. `keys` are those of the
  /// thread's two rows, and a negative one is skipped.
  template <int Columns>
  INSTRIDE_DEVICE void warp_add(const device::Accumulator<Columns>& source, const int (&keys)[2],
                                int first_column) const {
    using namespace device;
    if constexpr (Columns % 32 == 0) {
      if (mode == Mode::float32 && !warp_any((keys[0] | keys[1]) < 0)) {
        return warp_add_lines(source, keys, first_column);
      }
    }
    if (mode == Mode::measure) return warp_measure(source, keys, first_column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = unhoisted(keys[half]), in_quad = unhoisted(lane_index()) & 3;
      if (key < 0) continue;
      const std::int64_t first = std::int64_t{key} * columns + first_column;
      if (mode == Mode::float32) {
#pragma unroll
        for (int i = 0; i < Columns / 4; i += 4) {
          add_to(static_cast<float*>(data) + first + 4 * in_quad + 4 * i,
                 Chunk<float>::round({source.at(half, i), source.at(half, i + 1),
                                      source.at(half, i + 2), source.at(half, i + 3)}));
        }
        continue;
      }
      const float root = bounds[key].root();
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i)
        add_steps(first + in_quad + 4 * i, source.at(half, i), root);
    }
    __syncwarp();
  }

 private:
  INSTRIDE_DEVICE void add_steps(std::int64_t place, float term, float root) const {
    atomicAdd(static_cast<unsigned long long*>(data) + place,
              static_cast<unsigned long long>(__float2ll_rn(term * root * root)));
  }

  /// Every column gets as many terms as the first.
  INSTRIDE_DEVICE void raise_bound(int key, float largest, int first_column) const {
    atomicMax(&bounds[key].largest, __float_as_uint(largest));
    if (first_column == 0) atomicAdd(&bounds[key].terms, 1U);
  }

  template <int Columns>
  INSTRIDE_DEVICE void warp_measure(const device::Accumulator<Columns>& source,
                                    const int (&keys)[2], int first_column) const {
    using namespace device;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) largest = at_least(largest, fabsf(source.at(half, i)));
      largest = at_least(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
      largest = at_least(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
      const int key = unhoisted(keys[half]);
      if (key >= 0 && (unhoisted(lane_index()) & 3) == 0) raise_bound(key, largest, first_column);
      __syncwarp();
    }
  }

  /// L2 adds whole lines a fifth faster than half lines, so two quads add first one's row, then the
  /// other's.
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
