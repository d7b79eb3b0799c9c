// The passes over `KeyGrads`. A caller runs `clear`, `accumulate` and `round_into`.
#pragma once

#include "sparse/gpu/key_grads.cuh"
#include "sparse/host/workspace.hpp"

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

struct KeyGradPasses : KeyGradLayout {
  /// For a kernel that is launched anyway, and so spares `clear`.
  Clearing clearing(const Launch& launch) const {
    return {static_cast<uint4*>(launch.workspace), bytes() / sizeof(uint4)};
  }

  Status clear(const Launch& launch) const;

  /// `add(key_grads)` queues the kernels that add. For fixed point it is called twice, and they
  /// must give the same terms both times.
  template <class Add>
  Status accumulate(const Launch& launch, Add add) const {
    KeyGrads total = key_grads(launch);
    if (fixed_point) {
      KeyGrads measured = total;
      measured.mode = KeyGrads::Mode::measure;
      INSTRIDE_TRY(add(measured));
    }
    return add(total);
  }

  /// Writes all of `target`: (keys, columns), 16-bit, in any layout.
  Status round_into(const Strided<2>& target, const Launch& launch) const;

 private:
  KeyGrads key_grads(const Launch& launch) const {
    return {launch.workspace, columns,
            fixed_point ? KeyGrads::Mode::fixed_point : KeyGrads::Mode::float32,
            reinterpret_cast<KeyBound*>(static_cast<char*>(launch.workspace) + entry_bytes())};
  }
};

}  // namespace instride::sparse
