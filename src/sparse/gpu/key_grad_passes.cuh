// The life of a `KeySums`: its workspace, its clearing, its passes and its rounding.
//
// A caller runs `clear`, `accumulate` and `round_into`.
#pragma once

#include "core/launch.hpp"
#include "sparse/gpu/key_grads.cuh"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// Memory to be zeroed, by a grid with a thread for each chunk.
struct Clearing {
  uint4* first;
  std::size_t chunks;

  INSTRIDE_DEVICE void grid_clear() const {
    const std::size_t own = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (own < chunks) first[own] = {};
  }
};

/// The start of a workspace.
struct SumsSpace {
  int keys = 0;
  int columns = 0;  ///< A multiple of 16.
  bool fixed_point = false;

  /// A multiple of 16.
  std::size_t bytes() const {
    return entry_bytes() + (fixed_point ? ceil_div(keys, 2) * 2 * sizeof(KeyBound) : 0);
  }

  /// For a kernel that is launched anyway, and so spares `clear`.
  Clearing clearing(const Launch& launch) const {
    return {static_cast<uint4*>(launch.workspace), bytes() / sizeof(uint4)};
  }

  Status clear(const Launch& launch) const;

  /// `add(sums)` queues the kernels that add. For fixed point it is called twice, and they must
  /// give the same terms both times.
  template <class Add>
  Status accumulate(const Launch& launch, Add add) const {
    KeySums total = sums(launch);
    if (fixed_point) {
      KeySums measured = total;
      measured.mode = KeySums::Mode::measure;
      INSTRIDE_TRY(add(measured));
    }
    return add(total);
  }

  /// Writes all of `target`: (keys, columns), 16-bit, in any layout.
  Status round_into(const Array& target, const Launch& launch) const;

 private:
  std::size_t entry_bytes() const {
    return static_cast<std::size_t>(keys) * columns * (fixed_point ? 8 : 4);
  }

  KeySums sums(const Launch& launch) const {
    return {launch.workspace, columns,
            fixed_point ? KeySums::Mode::fixed_point : KeySums::Mode::float32,
            reinterpret_cast<KeyBound*>(static_cast<char*>(launch.workspace) + entry_bytes())};
  }
};

}  // namespace instride::sparse
