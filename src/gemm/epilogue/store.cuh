// The `store` epilogue on a GPU, whose results already have their alpha and bias.
#pragma once

#include "gemm/epilogue/subtile.cuh"

namespace instride::gemm {

/// Adds `beta` times the old values to results in float32. `Out` is the type of `out`.
template <class Out, bool Whole>
class StoreEpilogue {
 public:
  using Fetched = Chunk<Out>;
  static constexpr bool kUsesProb = false;

  INSTRIDE_DEVICE StoreEpilogue(const EpilogueParams& epilogue, int group, int column)
      : params_(epilogue), out_(epilogue.out, group, column) {}

  INSTRIDE_DEVICE Fetched fetch(int row) const { return reads() ? out_.load(row) : Fetched{}; }

  template <class Floats>
  INSTRIDE_DEVICE void finish(int row, bool wanted, const Floats& results, const Fetched& old,
                              float /*prob*/) const {
    typename Chunk<Out>::Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = reads() ? fmaf(params_.beta, old[i], results[i]) : results[i];
    }
    if constexpr (kCanAdd) {
      if (wanted && adds()) add_to(out_.at(row), Chunk<Out>::round(values));
    }
    out_.store_if(wanted && !adds(), row, Chunk<Out>::round(values));
  }

 private:
  static constexpr int kCount = Chunk<Out>::kCount;
  static constexpr bool kCanAdd = Whole && Chunk<Out>::kWide;

  /// Each entry gets one addition, so the result is the same on every run.
  INSTRIDE_DEVICE bool adds() const { return kCanAdd && params_.beta == 1; }
  INSTRIDE_DEVICE bool reads() const { return params_.beta != 0 && !adds(); }

  const EpilogueParams& params_;
  const Strip<Out, Whole> out_;
};

/// A store with nothing to add.
template <class Out, bool Whole>
struct CopyEpilogue {
  using Fetched = NothingFetched;
  static constexpr bool kUsesProb = false;

  Strip<Out, Whole> out;

  INSTRIDE_DEVICE Fetched fetch(int /*row*/) const { return {}; }

  INSTRIDE_DEVICE void finish(int row, bool wanted, const Chunk<Out>& results, Fetched /*nothing*/,
                              float /*prob*/) const {
    out.store_if(wanted, row, results);
  }
};

/// `Out` is the type of `out`. Subtiles that are not `Wide` have nothing to add.
template <class Out, bool Wide, class Walker, class Wait, class Release>
INSTRIDE_DEVICE void store_as(const Walker& walker, bool whole, Wait wait, Release release) {
  constexpr int kRows = Wide ? Walker::Staged::kWideRows : Walker::Staged::kNarrowRows;
  constexpr bool kRounds = Wide && !Chunk<Out>::kWide;
  const EpilogueParams& params = walker.params;
  const int& group = walker.tile.group;
  const ThreadMap at =
      walker.thread_map(kBlockColumns / Chunk<Out>::kCount, Chunk<Out>::kCount, params.out.columns);
  const auto run = [&]<int Batch>(const auto& op) {
    walker.template each_subtile<kRows>([&](Range rows) {
      walker.template take_passes<Batch>(at, rows, op, wait, [&](auto& subtile, int row) {
        return subtile.template results<Out, kRounds>(row, at.own);
      });
      release();
    });
  };
  if constexpr (Wide) {
    if (!whole) {
      return run.template operator()<1>(StoreEpilogue<Out, false>(params, group, at.column));
    }
    if (kRounds || params.beta != 0) {
      constexpr int kBatch = kRounds && Walker::kIsShort ? 2 : 4;
      return run.template operator()<kBatch>(StoreEpilogue<Out, true>(params, group, at.column));
    }
  } else if (!whole) {
    return run.template operator()<1>(CopyEpilogue<Out, false>{{params.out, group, at.column}});
  }
  if constexpr (!kRounds) {
    run.template operator()<8>(CopyEpilogue<Out, true>{{params.out, group, at.column}});
  }
}

template <class T, class Element, class Walker, class Wait, class Release>
INSTRIDE_DEVICE void run_epilogue(EpilogueTag<Epilogue::store> /*tag*/, const Walker& walker,
                                  bool whole, Wait wait, Release release) {
  if constexpr (Chunk<Element>::kWide) {
    walker.params.out.dtype == DType::float32 ? store_as<float, true>(walker, whole, wait, release)
                                              : store_as<T, true>(walker, whole, wait, release);
  } else {
    store_as<T, false>(walker, whole, wait, release);
  }
}

}  // namespace instride::gemm
