// Results on their way out. A kernel stages a tile in shared memory a piece at a time, in 16 bits
// or `wide` in float32, and 128 threads take each piece through the epilogue, along its rows.
#pragma once

#include "device/tile.cuh"
#include "gemm/epilogue/glu.cuh"

namespace instride::gemm {

inline constexpr int kFinishThreads = 128;

template <class T, int Rows = 128>
union Piece {
  static constexpr int kNarrowRows = Rows, kWideRows = Rows / 2;
  static constexpr bool kWideBackward = !kIsBFloat16<T>;  ///< See `GluBackwardEpilogue::Upstream`.

  SharedTile<T, kNarrowRows, kBlockColumns> narrow;
  float wide[kWideRows][kBlockColumns];

  static INSTRIDE_DEVICE bool is_wide(const Finish& finish) {
    return finish.out.dtype == DType::float32 || finish.beta != 0 ||
           (kWideBackward && finish.kind == Epilogue::glu_backward);
  }

  static INSTRIDE_DEVICE int rows(const Finish& finish) {
    return is_wide(finish) ? kWideRows : kNarrowRows;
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

  /// Those of a chunk of `Out`. If the epilogue `Rounds` them, the piece is wide.
  template <class Out, bool Rounds>
  INSTRIDE_DEVICE auto results(int row, int index) {
    if constexpr (Rounds) {
      return Unrounded<Out>::load(&wide_at(row, Chunk<Out>::kCount * index));
    } else {
      return chunk<Out>(row, index);
    }
  }
};

/// Where a piece holds the gates and ups for one chunk of its block of the activation.
template <class T, GluForm Form>
class StagedGates {
 public:
  INSTRIDE_DEVICE StagedGates(const Finish& finish, int chunk)
      : gated_(is_gated<Form>(finish.glu)),
        alternates_(Form == GluForm::any ? gated_ && finish.glu.run.value() == 1
                                         : Form == GluForm::alternating),
        run_(finish.spreads() ? 8 : max(finish.glu.run.value() / 8, 1)),
        gate_(gated_ ? chunk + (chunk & -run_) : chunk) {}

  template <class AnyPiece>
  INSTRIDE_DEVICE Gated<T> read(AnyPiece& piece, int row) const {
    const Gated<T> c{piece.template chunk<T>(row, gate_),
                     gated_ ? piece.template chunk<T>(row, gate_ + run_) : Chunk<T>{}};
    return alternates_ ? c.separated() : c;
  }

 private:
  const bool gated_, alternates_;
  const int run_;  ///< In chunks: how far an up is staged from its gate.
  const int gate_;
};

/// One thread's share of a tile's results in block `block` of the product's columns.
///
/// A piece is taken in passes. In each, a run of threads serves a row, with a chunk for each
/// thread. A thread with no chunk, or past the last row, goes through the motions and stores
/// nothing.
template <class T, int PieceRows = 128>
class Finisher {
 public:
  using Staged = Piece<T, PieceRows>;

  INSTRIDE_DEVICE Finisher(const Finish& finish, const Tile& tile, int block, int thread)
      : f_(finish), tile_(tile), block_(block), thread_(thread) {}

  /// `wait()` gives each piece in turn, once it is staged, and `release()` follows its last use.
  template <class Wait, class Release>
  INSTRIDE_DEVICE void finish(Wait wait, Release release) const {
    Staged::is_wide(f_) ? finish_as<float>(wait, release) : finish_as<T>(wait, release);
  }

  /// `Element` is the type that the pieces are staged in.
  template <class Element, class Wait, class Release>
  INSTRIDE_DEVICE void finish_as(Wait wait, Release release) const {
    constexpr bool kWide = Chunk<Element>::kWide;
    const bool halves = f_.kind == Epilogue::glu && f_.glu.gated;
    const int block_width = halves ? kBlockColumns / 2 : kBlockColumns;
    const int left =
        (f_.kind == Epilogue::store ? f_.out.columns : f_.glu.width) - block_ * block_width;
    const bool whole = f_.aligned && (left % 8 == 0 || left >= block_width);
    if (left <= 0) {
      for (int first = 0; first < tile_.rows; first += Staged::rows(f_)) wait(), release();
      return;
    }
    if constexpr (kWide == kWideBackward) {
      if (f_.kind == Epilogue::glu_backward) {
        return with_form(f_.glu, whole,
                         [&]<GluForm Form>() { differentiate<Form>(wait, release); });
      }
    }
    if constexpr (kWide) {
      f_.out.dtype == DType::float32 ? store<float, true>(whole, wait, release)
                                     : store<T, true>(whole, wait, release);
    } else if (f_.kind == Epilogue::store) {
      store<T, false>(whole, wait, release);
    } else {
      with_form(f_.glu, whole, [&]<GluForm Form>() { activate<Form>(wait, release); });
    }
  }

  /// For a tile with no steps, which is not staged. Each output is cleared in blocks of its own
  /// width, whatever the interleave.
  INSTRIDE_DEVICE void clear() const {
    const bool gated = f_.kind != Epilogue::store && f_.glu.gated;
    const bool backward = f_.kind == Epilogue::glu_backward;
    const int width = gated && !backward ? kBlockColumns / 2 : kBlockColumns;
    const int c_width = gated ? 2 * width : width;
    if (f_.out.dtype == DType::float32) return clear<float>(f_.out, width);
    clear<T>(f_.out, backward ? c_width : width);
    clear<T>(backward ? f_.activations : f_.c, backward ? width : c_width);
  }

 private:
  static constexpr bool kWideBackward = Staged::kWideBackward;

  /// A thread's place in the passes.
  struct Seat {
    int across;  ///< Threads for a row.
    int down;    ///< Rows in a pass.
    int own, row;
    bool inside;
    int column;  ///< 0 unless `inside`.
  };

  INSTRIDE_DEVICE Seat seat(int across, int chunk_columns, int width) const {
    const int own = thread_ & (across - 1), column = (block_ * across + own) * chunk_columns;
    const int shift = floor_log2(across);
    return {across,           kFinishThreads >> shift, own,
            thread_ >> shift, column < width,          column < width ? column : 0};
  }

  /// `Out` is the type of `out`. Pieces that are not `Wide` have nothing to add.
  template <class Out, bool Wide, class Wait, class Release>
  INSTRIDE_DEVICE void store(bool whole, Wait wait, Release release) const {
    constexpr int kRows = Wide ? Staged::kWideRows : Staged::kNarrowRows;
    constexpr bool kRounds = Wide && !Chunk<Out>::kWide;
    const Seat at = seat(kBlockColumns / Chunk<Out>::kCount, Chunk<Out>::kCount, f_.out.columns);
    const auto run = [&]<int Batch>(const auto& epilogue) {
      each_piece<kRows>([&](Range rows) {
        take_passes<Batch>(at, rows, epilogue, wait, [&](Staged& piece, int row) {
          return piece.template results<Out, kRounds>(row, at.own);
        });
        release();
      });
    };
    if constexpr (Wide) {
      if (!whole) {
        return run.template operator()<1>(StoreEpilogue<Out, false>(f_, tile_.group, at.column));
      }
      if (kRounds || f_.beta != 0) {
        // Short pieces are finished by warps that still hold sums.
        constexpr int kBatch = kRounds && PieceRows < 128 ? 2 : 4;
        return run.template operator()<kBatch>(
            StoreEpilogue<Out, true>(f_, tile_.group, at.column));
      }
    } else if (!whole) {
      return run.template operator()<1>(CopyEpilogue<Out, false>{{f_.out, tile_.group, at.column}});
    }
    if constexpr (!kRounds) {
      run.template operator()<8>(CopyEpilogue<Out, true>{{f_.out, tile_.group, at.column}});
    }
  }

  template <GluForm Form, class Wait, class Release>
  INSTRIDE_DEVICE void activate(Wait wait, Release release) const {
    const Seat at = seat(is_gated<Form>(f_.glu) ? 8 : 16, 8, f_.glu.width);
    const StagedGates<T, Form> gates(f_, at.own);
    const GluEpilogue<T, Form> epilogue(f_, at.column);
    each_piece<Staged::kNarrowRows>([&](Range rows) {
      take_passes<Form == GluForm::any ? 1 : 2>(
          at, rows, epilogue, wait, [&](Staged& piece, int row) { return gates.read(piece, row); });
      release();
    });
  }

  /// Leaves each thread's share of dprob in the staged row that it came from. At the end of the
  /// piece each thread adds up one row.
  template <GluForm Form>
  struct SharingEpilogue {
    using Fetched = Gated<T>;
    using Upstream = typename GluBackwardEpilogue<T, Form>::Upstream;
    static constexpr bool kUsesProb = true;
    static constexpr int kPrefetchRows = 32;

    GluBackwardEpilogue<T, Form> epilogue;
    const Seat& at;
    int last_row, first_row = 0;
    Staged* piece = nullptr;

    INSTRIDE_DEVICE float* shares(int row) const {
      constexpr int kRowBytes = kWideBackward ? sizeof piece->wide[0] : kPanelRowBytes;
      return reinterpret_cast<float*>(piece->narrow.bytes + row * kRowBytes) + row / 8 % 2 * 16;
    }

    INSTRIDE_DEVICE Fetched fetch(int row) const {
      epilogue.prefetch(min(row + kPrefetchRows, last_row));
      return epilogue.fetch(row);
    }

    INSTRIDE_DEVICE void finish(int row, bool wanted, const Upstream& results, const Fetched& c,
                                float prob) const {
      const float share = epilogue.finish(row, wanted, results, c, prob).dprob;
      shares(row - first_row)[at.own] = at.inside ? share : 0;
    }
  };

  template <GluForm Form, class Wait, class Release>
  INSTRIDE_DEVICE void differentiate(Wait wait, Release release) const {
    const Seat at = seat(kBlockColumns / 8, 8, f_.glu.width);
    SharingEpilogue<Form> sharing{
        {f_, tile_.group, at.column}, at, tile_.first_row + tile_.rows - 1};
    for (int row = at.row; row < sharing.kPrefetchRows; row += at.down) {
      sharing.epilogue.prefetch(min(tile_.first_row + row, sharing.last_row));
    }
    each_piece<kWideBackward ? Staged::kWideRows : Staged::kNarrowRows>([&](Range rows) {
      sharing.first_row = rows.begin;
      // Short pieces are finished by warps that have more registers, and that nothing overlaps.
      constexpr int kBatch = Form != GluForm::any && PieceRows < 128 && !kWideBackward ? 4 : 1;
      take_passes<kBatch>(
          at, rows, sharing, [&]() -> auto& { return *(sharing.piece = &wait()); },
          [&](Staged& piece, int row) {
            return piece.template results<T, kWideBackward>(row, at.own);
          });
      __syncwarp();
      const int row = at.own * at.down + at.row;
      if (f_.dprob_parts != nullptr && row < rows.size()) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
          const auto four = Chunk<float>::load(sharing.shares(row) + i);
          sum += (four[0] + four[1]) + (four[2] + four[3]);
        }
        f_.dprob_parts[std::int64_t{block_} * f_.out.rows + rows.begin + row] = sum;
      }
      release();
    });
  }

  template <int Rows, class Use>
  INSTRIDE_DEVICE void each_piece(Use use) const {
    const int end = tile_.first_row + tile_.rows;
#pragma unroll 1
    for (int first = tile_.first_row; first < end; first += Rows)
      use(Range{first, min(first + Rows, end)});
  }

  /// Takes `Batch` passes at a time, while the next batch's loads are in flight. A piece has no
  /// more passes than a row has threads, so each of those fetches the prob of one pass for all.
  template <int Batch, class AnyEpilogue, class Wait, class Read>
  INSTRIDE_DEVICE void take_passes(const Seat& at, Range rows, const AnyEpilogue& epilogue,
                                   Wait wait, Read read) const {
    const auto existing = [&](int pass) {
      return min(rows.begin + pass * at.down + at.row, rows.end - 1);
    };
    const float own_prob = AnyEpilogue::kUsesProb ? read_prob<T>(f_.probs, existing(at.own)) : 1;
    typename AnyEpilogue::Fetched next[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) next[i] = epilogue.fetch(existing(i));
    Staged& piece = wait();
#pragma unroll 1
    for (int pass = 0; pass * at.down < rows.size(); pass += Batch) {
      decltype(read(piece, 0)) results[Batch];
      typename AnyEpilogue::Fetched fetched[Batch];
      float probs[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        results[i] = read(piece, (pass + i) * at.down + at.row);
        probs[i] =
            AnyEpilogue::kUsesProb ? __shfl_sync(kWholeWarp, own_prob, pass + i, at.across) : 1;
        fetched[i] = next[i];
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Batch; ++i) next[i] = epilogue.fetch(existing(pass + Batch + i));
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const int row = rows.begin + (pass + i) * at.down + at.row;
        epilogue.finish(row, at.inside && row < rows.end, results[i], fetched[i], probs[i]);
      }
    }
  }

  template <class Element>
  INSTRIDE_DEVICE void clear(const Matrix& matrix, int width) const {
    const Seat at = seat(width / Chunk<Element>::kCount, Chunk<Element>::kCount, matrix.columns);
    if (!at.inside) return;
#pragma unroll 1
    for (int row = at.row; row < tile_.rows; row += at.down) {
      store_chunk(matrix, tile_.first_row + row, at.column, filling<Element>(tile_.is_faulty()),
                  tile_.group);
    }
  }

  const Finish& f_;
  const Tile& tile_;
  const int block_, thread_;
};

}  // namespace instride::gemm
