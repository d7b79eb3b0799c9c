// Asynchronous products of whole tiles by a warpgroup. Each warp holds 16 of the 64 rows.
#pragma once

#include "device/tile.cuh"
#include "device/wgmma_instructions.cuh"

namespace instride::device {

/// Pins registers at this point, so that the compiler moves none of their uses across it.
template <int Columns>
INSTRIDE_DEVICE void pin(Accumulator<Columns>& accumulator) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+f"(accumulator.values[i])::"memory");
}

/// Waits until at most `Pending` of the warpgroup's products are unfinished. `results` are the
/// accumulators that this makes readable.
template <int Pending, class... Results>
INSTRIDE_DEVICE void warpgroup_wait(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(results), ...);
}

namespace detail {

/// The low word of a descriptor: a tile's address and the distance between its panels.
template <class Shared>
INSTRIDE_DEVICE std::uint32_t describe(const Shared& tile, int byte_offset) {
  return (tile.address() >> 4) + (byte_offset >> 4) + (Shared::kPanelBytes >> 4 << 16);
}

template <class T, int Rows, int Columns>
INSTRIDE_DEVICE std::uint32_t column_slice(const SharedTile<T, Rows, Columns>& tile, int slice) {
  return describe(tile, slice / 4 * tile.kPanelBytes + slice % 4 * 32);
}

template <class T, int Columns>
INSTRIDE_DEVICE auto& column_slice(const Fragment<T, Columns>& fragment, int slice) {
  return fragment.slices[slice];
}

INSTRIDE_DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INSTRIDE_DEVICE void end_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

}  // namespace detail

/// Starts d = a * transpose(b). `a` is a Fragment or a SharedTile of 64 rows.
template <class A, class T, int N, int K>
INSTRIDE_DEVICE void warpgroup_multiply_transposed(Accumulator<N>& d, const A& a,
                                                   const SharedTile<T, N, K>& b) {
  detail::begin_product();
#pragma unroll
  for (int slice = 0; slice < K / 16; ++slice) {
    WgmmaInstruction<N>::template run<T, false>(d.values, detail::column_slice(a, slice),
                                                detail::column_slice(b, slice), slice > 0);
  }
  detail::end_product();
}

/// Starts d = a * b, or d += a * b, over the slices of K from `Begin` up to `End`.
template <int Begin, int End, class A, class T, int N, int K>
INSTRIDE_DEVICE void warpgroup_multiply(Accumulator<N>& d, const A& a, const SharedTile<T, K, N>& b,
                                        bool add) {
  if (Begin == 0) detail::begin_product();
#pragma unroll
  for (int slice = Begin; slice < End; ++slice) {
    WgmmaInstruction<N>::template run<T, true>(d.values, detail::column_slice(a, slice),
                                               detail::describe(b, slice * 16 * kPanelRowBytes),
                                               add || slice > 0);
  }
  detail::end_product();
}

/// Starts d = the sum, over i below `Count`, of transpose(a(i)) * b(i). Both give tiles of one
/// panel and `K` rows.
template <class T, int K, int Count, class A, class B>
INSTRIDE_DEVICE void warpgroup_transposed_multiply(Accumulator<kPanelColumns>& d, A a, B b) {
  detail::begin_product();
#pragma unroll
  for (int slice = 0; slice < Count * K / 16; ++slice) {
    const int i = slice * 16 / K;
    const int offset = slice * 16 % K * kPanelRowBytes;
    WgmmaInstruction<kPanelColumns>::run<T, true, true>(d.values, detail::describe(a(i), offset),
                                                        detail::describe(b(i), offset), slice > 0);
  }
  detail::end_product();
}

/// Starts two products at once: d[i] = a[i] * transpose(b[i]), or adds that, in the first `N0` and
/// `N1` columns. Each b is a run of squares with that many rows in all. The squares of an operand
/// that is `Transposed` hold their transposes. Each a is a Square or a Fragment. The sum is over
/// `Slices` of 16, from the start of a and from slice `First` of b.
template <int N0, int N1, bool TransposedA, bool TransposedB, class T, int First = 0,
          int Slices = 4, class A, int Columns>
INSTRIDE_DEVICE void warpgroup_multiply_squares(Accumulator<Columns> (&d)[2],
                                                const A* const (&a)[2],
                                                const Square<T>* const (&b)[2], bool add) {
  constexpr int kAcross = 16 * sizeof(T), kDown = 16 * kPanelRowBytes;
  // In a cluster an address also holds its block's rank, where a descriptor has the panels'
  // distance.
  const std::uint32_t rank_bits = TransposedB ? b[0]->address() >> 18 << 14 : 0;
  detail::begin_product();
#pragma unroll
  for (int slice = 0; slice < Slices; ++slice) {
    const auto run = [&]<int Index, int Width>() {
      auto& sums = reinterpret_cast<float(&)[Width / 2]>(d[Index].values);
      const std::uint32_t right =
          detail::describe(*b[Index], (First + slice) * (TransposedB ? kDown : kAcross)) -
          rank_bits;
      if constexpr (TransposedA) {
        WgmmaInstruction<Width>::template run<T, TransposedB, true>(
            sums, detail::describe(*a[Index], slice * kDown), right, add || slice > 0);
      } else {
        WgmmaInstruction<Width>::template run<T, TransposedB>(
            sums, detail::column_slice(*a[Index], slice), right, add || slice > 0);
      }
    };
    run.template operator()<0, N0>();
    if constexpr (N1 > 0) run.template operator()<1, N1>();
  }
  detail::end_product();
}

/// Products that are started piece by piece, and waited for as one. Each piece has the N rows of
/// its `b` from `first_row`, a multiple of 8.
class WarpgroupBatch {
 public:
  INSTRIDE_DEVICE WarpgroupBatch() { detail::begin_product(); }
  INSTRIDE_DEVICE ~WarpgroupBatch() { detail::end_product(); }

  /// d = a * transpose(b), or d += that, over `Slices` of 16 columns: from the start of a, and
  /// from slice `First` of b.
  template <int Slices, int First = 0, int N, class A, class B>
  INSTRIDE_DEVICE void multiply_transposed(Accumulator<N>& d, const A& a, const B& b, bool add,
                                           int first_row = 0) const {
    const auto left = slices_of(a);
    const auto right = slices_of(b, first_row);
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
      WgmmaInstruction<N>::template run<typename B::Element, false>(
          d.values, left(slice), right(First + slice), add || slice > 0);
    }
  }

  /// d += transpose(a) * transpose(b), with b's columns from slice `First`.
  template <int First = 0, int N, class T, int K, class B>
  INSTRIDE_DEVICE void add_both_transposed(Accumulator<N>& d,
                                           const SharedTile<T, K, kPanelColumns>& a, const B& b,
                                           int first_row = 0) const {
    const auto right = slices_of(b, first_row);
#pragma unroll
    for (int slice = 0; slice < K / 16; ++slice) {
      WgmmaInstruction<N>::template run<T, false, true>(d.values, slices_of(a, 16 * slice)(0),
                                                        right(First + slice), true);
    }
  }

 private:
  /// Hoisted out of a loop, the descriptors of a long batch would each take a register.
  template <class T, int Rows, int Columns>
  static INSTRIDE_DEVICE auto slices_of(const SharedTile<T, Rows, Columns>& tile,
                                        int first_row = 0) {
    const std::uint32_t first =
        unhoisted(detail::describe(tile, 0)) + first_row * kPanelRowBytes / 16;
    return [first](int slice) {
      return first + (slice / 4 * Rows * kPanelRowBytes + slice % 4 * 32) / 16;
    };
  }

  template <class T, int Columns>
  static INSTRIDE_DEVICE auto slices_of(const Fragment<T, Columns>& fragment) {
    return [&fragment](int slice) -> auto& { return fragment.slices[slice]; };
  }
};

/// Starts d = a * transpose(b). A row of either tile is 128 E4M3 elements. The sums keep about 13
/// bits.
template <class A, class B>
INSTRIDE_DEVICE void warpgroup_multiply_e4m3(Accumulator<128>& d, const A& a, const B& b) {
  static_assert(A::kRows == 64 && B::kRows == 128 && A::kPanels == 1 && B::kPanels == 1);
  detail::begin_product();
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    wgmma_e4m3(d.values, detail::column_slice(a, slice), detail::column_slice(b, slice), slice > 0);
  }
  detail::end_product();
}

}  // namespace instride::device
