// Asynchronous GEMMs of whole tiles by a warpgroup. Each warp holds 16 of the 64 rows.
//
//     wgmma_start(scores, k_major(q), k_major(k), false);    S = Q K^T
//     wgmma_start(out, p, mn_major(v), true);                O += P V, with P in registers
//     wgmma_wait<0>(scores, out);
#pragma once

#include "device/tile.cuh"
#include "device/wgmma_instructions.cuh"

namespace instride::device {

/// The axis of an operand that runs along the rows of its tile: K, or else M or N.
enum class Major { k, mn };

/// A tile in shared memory as an operand of wgmma.
template <class Tile, Major Order>
struct SharedOperand {
  using Element = typename Tile::Element;
  static constexpr int kSlices =
      (Order == Major::k ? Tile::kColumns : Tile::kRows) / kSliceColumns<Element>;

  /// The low word of its descriptor: the address, and the distance between panels.
  std::uint32_t descriptor;

  INSTRIDE_DEVICE std::uint32_t slice(int index) const {
    return descriptor + (Order == Major::k ? index / 4 * Tile::kPanelBytes + index % 4 * 32
                                           : index * kSliceColumns<Element> * kPanelRowBytes) /
                            16;
  }

  /// From a row that is a multiple of 8.
  INSTRIDE_DEVICE SharedOperand from_row(int row) const {
    return {descriptor + row * kPanelRowBytes / 16};
  }

  /// Hoisted out of a loop, the descriptors of a long GEMM would each take a register.
  INSTRIDE_DEVICE SharedOperand unhoisted() const { return {device::unhoisted(descriptor)}; }
};

template <Major Order, class Tile>
INSTRIDE_DEVICE SharedOperand<Tile, Order> operand_of(const Tile& tile) {
  return {(tile.address() >> 4) + (Tile::kPanelBytes >> 4 << 16)};
}

template <class Tile>
INSTRIDE_DEVICE auto k_major(const Tile& tile) {
  return operand_of<Major::k>(tile);
}

template <class Tile>
INSTRIDE_DEVICE auto mn_major(const Tile& tile) {
  return operand_of<Major::mn>(tile);
}

template <class Operand>
inline constexpr bool kIsMnMajor = false;
template <class Tile>
inline constexpr bool kIsMnMajor<SharedOperand<Tile, Major::mn>> = true;

/// Pins registers at this point, so that the compiler moves none of their uses across it.
template <int Columns>
INSTRIDE_DEVICE void pin(Accumulator<Columns>& accumulator) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+f"(accumulator.values[i])::"memory");
}

/// Comes between other uses of an accumulator or a Fragment and a wgmma on it.
INSTRIDE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group, which is waited for as one.
INSTRIDE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `Pending` of the warpgroup's groups are unfinished. `results` are the
/// accumulators that this makes readable.
template <int Pending, class... Results>
INSTRIDE_DEVICE void wgmma_wait(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(results), ...);
}

/// Issues d = a * b, or d += a * b, over `Slices` of K from `first_a` and `first_b`. `a` is a
/// Fragment or a SharedOperand. With Fp8 operands the accumulation keeps about 13 bits.
template <int Slices, int N, class A, class B>
INSTRIDE_DEVICE void wgmma(Accumulator<N>& d, const A& a, const B& b, bool add, int first_a = 0,
                           int first_b = 0) {
  using T = typename B::Element;
  static_assert(std::is_same_v<T, typename A::Element>);
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    WgmmaInstruction<N>::template run<T, kIsMnMajor<A>, kIsMnMajor<B>>(
        d.values, a.slice(first_a + i), b.slice(first_b + i), add || i > 0);
  }
}

/// One group, over the K that both operands have.
template <int N, class A, class B>
INSTRIDE_DEVICE void wgmma_start(Accumulator<N>& d, const A& a, const B& b, bool add) {
  wgmma_fence();
  wgmma<min(A::kSlices, B::kSlices)>(d, a, b, add);
  wgmma_commit();
}

}  // namespace instride::device
