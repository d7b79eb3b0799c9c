// Takes a tile's staged results through whichever epilogue the GEMM has. Each include brings an
// overload of `run_epilogue`.
#pragma once

#include "gemm/epilogue/glu.cuh"
#include "gemm/epilogue/glu_backward.cuh"
#include "gemm/epilogue/store.cuh"

namespace instride::gemm {

template <class T, int SubtileRows = 128>
class TileEpilogue {
 public:
  using Staged = Subtile<T, SubtileRows>;

  /// As in `SubtileWalker`.
  INSTRIDE_DEVICE TileEpilogue(const EpilogueParams& params, const Tile& tile, int block,
                               int thread)
      : walker_{params, tile, block, thread} {}

  /// `wait()` gives each subtile in turn, once it is staged, and `release()` follows its last use.
  template <class Wait, class Release>
  INSTRIDE_DEVICE void run(Wait wait, Release release) const {
    Staged::is_wide(walker_.params) ? run_as<float>(wait, release) : run_as<T>(wait, release);
  }

  /// `Element` is the type that the subtiles are staged in.
  template <class Element, class Wait, class Release>
  INSTRIDE_DEVICE void run_as(Wait wait, Release release) const {
    const EpilogueParams& params = walker_.params;
    const bool halves = has<&Traits::pairs_columns>(params) && params.glu.gated;
    const int block_width = halves ? kBlockColumns / 2 : kBlockColumns;
    const int left = (!has<&Traits::activates>(params) ? params.out.columns : params.glu.width) -
                     walker_.block * block_width;
    const bool whole = params.aligned && (left % 8 == 0 || left >= block_width);
    if (left <= 0) {
      for (int first = 0; first < walker_.tile.rows; first += Staged::rows(params))
        wait(), release();
      return;
    }
    with_epilogue<epilogues_staged_in<Element>()>(
        params.epilogue_kind, [&](auto tag) INSTRIDE_INLINED {
          run_epilogue<T, Element>(tag, walker_, whole, wait, release);
        });
  }

  /// For a tile with no steps, which is not staged. Each output is cleared in blocks of its own
  /// width, whatever the interleave.
  INSTRIDE_DEVICE void clear() const {
    const EpilogueParams& params = walker_.params;
    const bool gated = has<&Traits::activates>(params) && params.glu.gated;
    const bool reads_c = has<&Traits::reads_c>(params);
    const int width = gated && !reads_c ? kBlockColumns / 2 : kBlockColumns;
    const int c_width = gated ? 2 * width : width;
    if (params.out.dtype == DType::float32) return clear<float>(params.out, width);
    clear<T>(params.out, reads_c ? c_width : width);
    clear<T>(reads_c ? params.activations : params.c, reads_c ? width : c_width);
  }

 private:
  using Traits = EpilogueTraits;

  template <class Element>
  static consteval unsigned epilogues_staged_in() {
    const unsigned always_wide = kIsBFloat16<T> ? 0 : epilogues_where(&Traits::wide_in_float16);
    const unsigned linear = epilogues_where(&Traits::is_linear);
    return Chunk<Element>::kWide ? linear | always_wide : kAllEpilogues & ~always_wide;
  }

  template <class Element>
  INSTRIDE_DEVICE void clear(const Matrix& matrix, int width) const {
    const Tile& tile = walker_.tile;
    const ThreadMap at =
        walker_.thread_map(width / Chunk<Element>::kCount, Chunk<Element>::kCount, matrix.columns);
    if (!at.inside) return;
#pragma unroll 1
    for (int row = at.row; row < tile.rows; row += at.down) {
      store_chunk(matrix, tile.first_row + row, at.column, filling<Element>(tile.is_faulty()),
                  tile.group);
    }
  }

  const SubtileWalker<T, SubtileRows> walker_;
};

}  // namespace instride::gemm
