// Results on their way out. A kernel stages a tile in shared memory a subtile at a time, in 16 bits
// or `wide` in float32, and 128 threads take each subtile through the epilogue, along its rows.
#pragma once

#include "device/tile.cuh"
#include "gemm/epilogue/glu.cuh"

namespace instride::gemm {

inline constexpr int kEpilogueThreads = 128;

template <class T, int Rows = 128>
union Subtile {
  static constexpr int kNarrowRows = Rows, kWideRows = Rows / 2;
  static constexpr bool kWideBackward = !kIsBFloat16<T>;  ///< See `GluBackwardEpilogue::Upstream`.

  SharedTile<T, kNarrowRows, kBlockColumns> narrow;
  float wide[kWideRows][kBlockColumns];

  static INSTRIDE_DEVICE bool is_wide(const EpilogueParams& epilogue) {
    return epilogue.out.dtype == DType::float32 || epilogue.beta != 0 ||
           (kWideBackward && epilogue.kind == Epilogue::glu_backward);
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

/// Where a subtile holds the gates and ups for one chunk of its block of the activation.
template <class T, GluForm Form>
class StagedGates {
 public:
  INSTRIDE_DEVICE StagedGates(const EpilogueParams& epilogue, int chunk)
      : gated_(is_gated<Form>(epilogue.glu)),
        alternates_(Form == GluForm::any ? gated_ && epilogue.glu.run.value() == 1
                                         : Form == GluForm::alternating),
        run_(epilogue.spreads() ? 8 : max(epilogue.glu.run.value() / 8, 1)),
        gate_(gated_ ? chunk + (chunk & -run_) : chunk) {}

  template <class AnySubtile>
  INSTRIDE_DEVICE Gated<T> read(AnySubtile& subtile, int row) const {
    const Gated<T> c{subtile.template chunk<T>(row, gate_),
                     gated_ ? subtile.template chunk<T>(row, gate_ + run_) : Chunk<T>{}};
    return alternates_ ? c.separated() : c;
  }

 private:
  const bool gated_, alternates_;
  const int run_;  ///< In chunks: how far an up is staged from its gate.
  const int gate_;
};

/// One thread's share of a tile's results in block `block` of the GEMM's columns.
///
/// A subtile is taken in passes. In each, a run of threads serves a row, with a chunk for each
/// thread. A thread with no chunk, or past the last row, goes through the motions and stores
/// nothing.
template <class T, int SubtileRows = 128>
class TileEpilogue {
 public:
  using Staged = Subtile<T, SubtileRows>;

  INSTRIDE_DEVICE TileEpilogue(const EpilogueParams& epilogue, const Tile& tile, int block,
                               int thread)
      : params_(epilogue), tile_(tile), block_(block), thread_(thread) {}

  /// `wait()` gives each subtile in turn, once it is staged, and `release()` follows its last use.
  template <class Wait, class Release>
  INSTRIDE_DEVICE void finish(Wait wait, Release release) const {
    Staged::is_wide(params_) ? finish_as<float>(wait, release) : finish_as<T>(wait, release);
  }

  /// `Element` is the type that the subtiles are staged in.
  template <class Element, class Wait, class Release>
  INSTRIDE_DEVICE void finish_as(Wait wait, Release release) const {
    constexpr bool kWide = Chunk<Element>::kWide;
    const bool halves = params_.kind == Epilogue::glu && params_.glu.gated;
    const int block_width = halves ? kBlockColumns / 2 : kBlockColumns;
    const int left = (params_.kind == Epilogue::store ? params_.out.columns : params_.glu.width) -
                     block_ * block_width;
    const bool whole = params_.aligned && (left % 8 == 0 || left >= block_width);
    if (left <= 0) {
      for (int first = 0; first < tile_.rows; first += Staged::rows(params_)) wait(), release();
      return;
    }
    if constexpr (kWide == kWideBackward) {
      if (params_.kind == Epilogue::glu_backward) {
        return with_form(params_.glu, whole,
                         [&]<GluForm Form>() { differentiate<Form>(wait, release); });
      }
    }
    if constexpr (kWide) {
      params_.out.dtype == DType::float32 ? store<float, true>(whole, wait, release)
                                          : store<T, true>(whole, wait, release);
    } else if (params_.kind == Epilogue::store) {
      store<T, false>(whole, wait, release);
    } else {
      with_form(params_.glu, whole, [&]<GluForm Form>() { activate<Form>(wait, release); });
    }
  }

  /// For a tile with no steps, which is not staged. Each output is cleared in blocks of its own
  /// width, whatever the interleave.
  INSTRIDE_DEVICE void clear() const {
    const bool gated = params_.kind != Epilogue::store && params_.glu.gated;
    const bool backward = params_.kind == Epilogue::glu_backward;
    const int width = gated && !backward ? kBlockColumns / 2 : kBlockColumns;
    const int c_width = gated ? 2 * width : width;
    if (params_.out.dtype == DType::float32) return clear<float>(params_.out, width);
    clear<T>(params_.out, backward ? c_width : width);
    clear<T>(backward ? params_.activations : params_.c, backward ? width : c_width);
  }

 private:
  static constexpr bool kWideBackward = Staged::kWideBackward;

  /// A thread's place in the passes.
  struct ThreadMap {
    int across;  ///< Threads for a row.
    int down;    ///< Rows in a pass.
    int own, row;
    bool inside;
    int column;  ///< 0 unless `inside`.
  };

  INSTRIDE_DEVICE ThreadMap thread_map(int across, int chunk_columns, int width) const {
    const int own = thread_ & (across - 1), column = (block_ * across + own) * chunk_columns;
    const int shift = floor_log2(across);
    return {across,         kEpilogueThreads >> shift,  own, thread_ >> shift,
            column < width, column < width ? column : 0};
  }

  /// `Out` is the type of `out`. Pieces that are not `Wide` have nothing to add.
  template <class Out, bool Wide, class Wait, class Release>
  INSTRIDE_DEVICE void store(bool whole, Wait wait, Release release) const {
    constexpr int kRows = Wide ? Staged::kWideRows : Staged::kNarrowRows;
    constexpr bool kRounds = Wide && !Chunk<Out>::kWide;
    const ThreadMap at =
        thread_map(kBlockColumns / Chunk<Out>::kCount, Chunk<Out>::kCount, params_.out.columns);
    const auto run = [&]<int Batch>(const auto& op) {
      each_subtile<kRows>([&](Range rows) {
        take_passes<Batch>(at, rows, op, wait, [&](Staged& subtile, int row) {
          return subtile.template results<Out, kRounds>(row, at.own);
        });
        release();
      });
    };
    if constexpr (Wide) {
      if (!whole) {
        return run.template operator()<1>(
            StoreEpilogue<Out, false>(params_, tile_.group, at.column));
      }
      if (kRounds || params_.beta != 0) {
        // Short subtiles are finished by warps that still hold sums.
        constexpr int kBatch = kRounds && SubtileRows < 128 ? 2 : 4;
        return run.template operator()<kBatch>(
            StoreEpilogue<Out, true>(params_, tile_.group, at.column));
      }
    } else if (!whole) {
      return run.template operator()<1>(
          CopyEpilogue<Out, false>{{params_.out, tile_.group, at.column}});
    }
    if constexpr (!kRounds) {
      run.template operator()<8>(CopyEpilogue<Out, true>{{params_.out, tile_.group, at.column}});
    }
  }

  template <GluForm Form, class Wait, class Release>
  INSTRIDE_DEVICE void activate(Wait wait, Release release) const {
    const ThreadMap at = thread_map(is_gated<Form>(params_.glu) ? 8 : 16, 8, params_.glu.width);
    const StagedGates<T, Form> gates(params_, at.own);
    const GluEpilogue<T, Form> op(params_, at.column);
    each_subtile<Staged::kNarrowRows>([&](Range rows) {
      take_passes<Form == GluForm::any ? 1 : 2>(
          at, rows, op, wait, [&](Staged& subtile, int row) { return gates.read(subtile, row); });
      release();
    });
  }

  /// Leaves each thread's share of dprob in the staged row that it came from. At the end of the
  /// subtile each thread adds up one row.
  template <GluForm Form>
  struct SharingEpilogue {
    using Fetched = Gated<T>;
    using Upstream = typename GluBackwardEpilogue<T, Form>::Upstream;
    static constexpr bool kUsesProb = true;
    static constexpr int kPrefetchRows = 32;

    GluBackwardEpilogue<T, Form> op;
    const ThreadMap& at;
    int last_row, first_row = 0;
    Staged* subtile = nullptr;

    INSTRIDE_DEVICE float* shares(int row) const {
      constexpr int kRowBytes = kWideBackward ? sizeof subtile->wide[0] : kPanelRowBytes;
      return reinterpret_cast<float*>(subtile->narrow.bytes + row * kRowBytes) + row / 8 % 2 * 16;
    }

    INSTRIDE_DEVICE Fetched fetch(int row) const {
      op.prefetch(min(row + kPrefetchRows, last_row));
      return op.fetch(row);
    }

    INSTRIDE_DEVICE void finish(int row, bool wanted, const Upstream& results, const Fetched& c,
                                float prob) const {
      const float share = op.finish(row, wanted, results, c, prob).dprob;
      shares(row - first_row)[at.own] = at.inside ? share : 0;
    }
  };

  template <GluForm Form, class Wait, class Release>
  INSTRIDE_DEVICE void differentiate(Wait wait, Release release) const {
    const ThreadMap at = thread_map(kBlockColumns / 8, 8, params_.glu.width);
    SharingEpilogue<Form> sharing{
        {params_, tile_.group, at.column}, at, tile_.first_row + tile_.rows - 1};
    for (int row = at.row; row < sharing.kPrefetchRows; row += at.down) {
      sharing.op.prefetch(min(tile_.first_row + row, sharing.last_row));
    }
    each_subtile<kWideBackward ? Staged::kWideRows : Staged::kNarrowRows>([&](Range rows) {
      sharing.first_row = rows.begin;
      // Short subtiles are finished by warps that have more registers, and that nothing overlaps.
      constexpr int kBatch = Form != GluForm::any && SubtileRows < 128 && !kWideBackward ? 4 : 1;
      take_passes<kBatch>(
          at, rows, sharing, [&]() -> auto& { return *(sharing.subtile = &wait()); },
          [&](Staged& subtile, int row) {
            return subtile.template results<T, kWideBackward>(row, at.own);
          });
      __syncwarp();
      const int row = at.own * at.down + at.row;
      if (params_.dprob_parts != nullptr && row < rows.size()) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
          const auto four = Chunk<float>::load(sharing.shares(row) + i);
          sum += (four[0] + four[1]) + (four[2] + four[3]);
        }
        params_.dprob_parts[std::int64_t{block_} * params_.out.rows + rows.begin + row] = sum;
      }
      release();
    });
  }

  template <int Rows, class Use>
  INSTRIDE_DEVICE void each_subtile(Use use) const {
    const int end = tile_.first_row + tile_.rows;
#pragma unroll 1
    for (int first = tile_.first_row; first < end; first += Rows)
      use(Range{first, min(first + Rows, end)});
  }

  /// Takes `Batch` passes at a time, while the next batch's loads are in flight. A subtile has no
  /// more passes than a row has threads, so each of those fetches the prob of one pass for all.
  template <int Batch, class AnyEpilogue, class Wait, class Read>
  INSTRIDE_DEVICE void take_passes(const ThreadMap& at, Range rows, const AnyEpilogue& op,
                                   Wait wait, Read read) const {
    const auto existing = [&](int pass) {
      return min(rows.begin + pass * at.down + at.row, rows.end - 1);
    };
    const float own_prob =
        AnyEpilogue::kUsesProb ? read_prob<T>(params_.probs, existing(at.own)) : 1;
    typename AnyEpilogue::Fetched next[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) next[i] = op.fetch(existing(i));
    Staged& subtile = wait();
#pragma unroll 1
    for (int pass = 0; pass * at.down < rows.size(); pass += Batch) {
      decltype(read(subtile, 0)) results[Batch];
      typename AnyEpilogue::Fetched fetched[Batch];
      float probs[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        results[i] = read(subtile, (pass + i) * at.down + at.row);
        probs[i] =
            AnyEpilogue::kUsesProb ? __shfl_sync(kWholeWarp, own_prob, pass + i, at.across) : 1;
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

  template <class Element>
  INSTRIDE_DEVICE void clear(const Matrix& matrix, int width) const {
    const ThreadMap at =
        thread_map(width / Chunk<Element>::kCount, Chunk<Element>::kCount, matrix.columns);
    if (!at.inside) return;
#pragma unroll 1
    for (int row = at.row; row < tile_.rows; row += at.down) {
      store_chunk(matrix, tile_.first_row + row, at.column, filling<Element>(tile_.is_faulty()),
                  tile_.group);
    }
  }

  const EpilogueParams& params_;
  const Tile& tile_;
  const int block_, thread_;
};

}  // namespace instride::gemm
