// Results on their way out. A kernel stages a tile in shared memory a subtile at a time, in 16 bits
// or `wide` in float32, and 128 threads take each subtile through a row operation. That serves one
// thread's chunk of columns, a row at a time and with no branch that differs by row:
//
//     fetch(row)                                    starts the row's loads, some rows ahead
//     finish(row, wanted, results, fetched, prob)   computes the row, and stores it if `wanted`
#pragma once

#include "device/tile.cuh"
#include "gemm/common/access.cuh"
#include "gemm/common/work.hpp"

namespace instride::gemm {

inline constexpr int kEpilogueThreads = 128;

struct NothingFetched {};

template <class T, int Rows = 128>
union Subtile {
  static constexpr int kNarrowRows = Rows, kWideRows = Rows / 2;

  SharedTile<T, kNarrowRows, kBlockColumns> narrow;
  float wide[kWideRows][kBlockColumns];

  static INSTRIDE_DEVICE bool is_wide(const EpilogueParams& epilogue) {
    return epilogue.out.dtype == DType::float32 || epilogue.beta != 0 ||
           (!kIsBFloat16<T> && has<&EpilogueTraits::wide_in_float16>(epilogue));
  }

  static INSTRIDE_DEVICE int rows(const EpilogueParams& epilogue) {
    return is_wide(epilogue) ? kWideRows : kNarrowRows;
  }

  /// Permuted so that an accumulator's lanes meet different banks.
  INSTRIDE_DEVICE float& wide_at(int row, int column) {
    return wide[row][column ^ row % 8 / 2 * 8];
  }

  template <class Element>
  INSTRIDE_DEVICE Chunk<Element> chunk(int row, int index) {
    if constexpr (Chunk<Element>::kWide) return Chunk<Element>::load(&wide_at(row, 4 * index));
    return Chunk<Element>::load(narrow.bytes + narrow.offset(row, index));
  }

  /// Those of a chunk of `Out`. If the epilogue `Rounds` them, the subtile is wide.
  template <class Out, bool Rounds>
  INSTRIDE_DEVICE auto results(int row, int index) {
    if constexpr (Rounds) {
      return Unrounded<Out>::load(&wide_at(row, Chunk<Out>::kCount * index));
    } else {
      return chunk<Out>(row, index);
    }
  }
};

/// A thread's place in the passes.
struct ThreadMap {
  int across;  ///< Threads for a row.
  int down;    ///< Rows in a pass.
  int own, row;
  bool inside;
  int column;  ///< 0 unless `inside`.
};

/// One thread's share of a tile's results in block `block` of the GEMM's columns.
///
/// A subtile is taken in passes. In each, a run of threads serves a row, with a chunk for each
/// thread. A thread with no chunk, or past the last row, goes through the motions and stores
/// nothing.
template <class T, int SubtileRows>
struct SubtileWalker {
  using Staged = Subtile<T, SubtileRows>;
  /// Short subtiles are walked by the consumers. Those have more registers but still hold
  /// accumulators, and nothing overlaps their epilogue.
  static constexpr bool kIsShort = SubtileRows < 128;

  const EpilogueParams& params;
  const Tile& tile;
  const int block, thread;

  INSTRIDE_DEVICE ThreadMap thread_map(int across, int chunk_columns, int width) const {
    const int own = thread & (across - 1), column = (block * across + own) * chunk_columns;
    const int shift = floor_log2(across);
    return {across,         kEpilogueThreads >> shift,  own, thread >> shift,
            column < width, column < width ? column : 0};
  }

  template <int Rows, class Use>
  INSTRIDE_DEVICE void each_subtile(Use use) const {
    const int end = tile.first_row + tile.rows;
#pragma unroll 1
    for (int first = tile.first_row; first < end; first += Rows)
      use(Range{first, min(first + Rows, end)});
  }

  /// Takes `Batch` passes at a time, while the next batch's loads are in flight. A subtile has no
  /// more passes than a row has threads, so each of those fetches the prob of one pass for all.
  template <int Batch, class RowOp, class Wait, class Read>
  INSTRIDE_DEVICE void take_passes(const ThreadMap& at, Range rows, const RowOp& op, Wait wait,
                                   Read read) const {
    const auto existing = [&](int pass) {
      return min(rows.begin + pass * at.down + at.row, rows.end - 1);
    };
    const float own_prob = RowOp::kUsesProb ? read_prob<T>(params.probs, existing(at.own)) : 1;
    typename RowOp::Fetched next[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) next[i] = op.fetch(existing(i));
    Staged& subtile = wait();
#pragma unroll 1
    for (int pass = 0; pass * at.down < rows.size(); pass += Batch) {
      decltype(read(subtile, 0)) results[Batch];
      typename RowOp::Fetched fetched[Batch];
      float probs[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        results[i] = read(subtile, (pass + i) * at.down + at.row);
        probs[i] = RowOp::kUsesProb ? __shfl_sync(kWholeWarp, own_prob, pass + i, at.across) : 1;
        fetched[i] = next[i];
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Batch; ++i) next[i] = op.fetch(existing(pass + Batch + i));
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const int row = rows.begin + (pass + i) * at.down + at.row;
        op.finish(row, at.inside && row < rows.end, results[i], fetched[i], probs[i]);
      }
    }
  }
};

}  // namespace instride::gemm
