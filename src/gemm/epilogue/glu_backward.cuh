// The `glu_backward` epilogue on a GPU.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/subtile.cuh"
#include "quant/elements.hpp"

namespace instride::gemm {

/// The results lack their probs, so float16 may not hold them where it holds dc.
template <class T>
inline constexpr bool kWideBackward = !kIsBFloat16<T>;

template <class T, GluForm Form>
class GluBackwardEpilogue {
 public:
  using Fetched = Gated<T>;
  using Upstream = std::conditional_t<kWideBackward<T>, Unrounded<T>, Chunk<T>>;

  INSTRIDE_DEVICE GluBackwardEpilogue(const EpilogueParams& epilogue, int group, int column)
      : params_(epilogue),
        c_(epilogue.c, epilogue.glu, column),
        dc_(epilogue.out, epilogue.glu, column),
        activations_(epilogue.activations, 0, column),
        count_(epilogue.glu.width - column),
        unscale_(kIsBFloat16<T> || epilogue.prob_scales == nullptr
                     ? 1
                     : quant::E8M0::reciprocal(epilogue.prob_scales[group])) {}

  INSTRIDE_DEVICE void prefetch(int row) const { c_.prefetch(row); }
  INSTRIDE_DEVICE Fetched fetch(int row) const { return c_.load(row); }

  struct Results {
    Gated<T> dc;
    Chunk<T> activations;
    float dprob;  ///< The thread's share.
  };

  INSTRIDE_DEVICE Results finish(int row, bool wanted, const Upstream& results,
                                 const Fetched& fetched, float prob, bool stores_dc = true,
                                 bool stores_activations = true) const {
    const Gated<T> c = c_.arranged(fetched);
    float by_gate[8], by_up[8], values[8], dprob = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Activated h = Activated::of<Form>(params_.glu, c.gate[i], c.up[i]);
      const float upstream = prob * results[i];
      by_gate[i] = upstream * h.by_gate;
      by_up[i] = upstream * h.by_up;
      values[i] = (kIsBFloat16<T> ? prob : prob * unscale_) * h.value;
      if (Form != GluForm::any || i < count_) dprob = fmaf(results[i], h.value, dprob);
    }
    const Results got{
        {Chunk<T>::round(by_gate), Chunk<T>::round(by_up)}, Chunk<T>::round(values), dprob};
    dc_.store_if(wanted && stores_dc, row, got.dc);
    activations_.store_if(wanted && stores_activations && params_.activations.present(), row,
                          got.activations);
    return got;
  }

 private:
  const EpilogueParams& params_;
  const GatedStrip<T, Form> c_, dc_;
  const Strip<T, Form != GluForm::any> activations_;
  const int count_;
  const float unscale_;
};

/// Leaves each thread's share of dprob in the staged row that it came from. At the end of the
/// subtile each thread adds up one row.
template <class T, GluForm Form, class Staged>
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
    constexpr int kRowBytes = kWideBackward<T> ? sizeof subtile->wide[0] : kPanelRowBytes;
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

template <class T, GluForm Form, class Walker, class Wait, class Release>
INSTRIDE_DEVICE void differentiate(const Walker& walker, Wait wait, Release release) {
  using Staged = typename Walker::Staged;
  constexpr int kRows = kWideBackward<T> ? Staged::kWideRows : Staged::kNarrowRows;
  const EpilogueParams& params = walker.params;
  const Tile& tile = walker.tile;
  const ThreadMap at = walker.thread_map(kBlockColumns / 8, 8, params.glu.width);
  SharingEpilogue<T, Form, Staged> sharing{
      {params, tile.group, at.column}, at, tile.first_row + tile.rows - 1};
  for (int row = at.row; row < sharing.kPrefetchRows; row += at.down) {
    sharing.op.prefetch(min(tile.first_row + row, sharing.last_row));
  }
  walker.template each_subtile<kRows>([&](Range rows) {
    sharing.first_row = rows.begin;
    constexpr int kBatch = Form != GluForm::any && Walker::kIsShort && !kWideBackward<T> ? 4 : 1;
    walker.template take_passes<kBatch>(
        at, rows, sharing, [&]() -> auto& { return *(sharing.subtile = &wait()); },
        [&](Staged& subtile, int row) {
          return subtile.template results<T, kWideBackward<T>>(row, at.own);
        });
    __syncwarp();
    const int row = at.own * at.down + at.row;
    if (params.dprob_partials != nullptr && row < rows.size()) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        const auto four = Chunk<float>::load(sharing.shares(row) + i);
        sum += (four[0] + four[1]) + (four[2] + four[3]);
      }
      params.dprob_partials[std::int64_t{walker.block} * params.out.rows + rows.begin + row] = sum;
    }
    release();
  });
}

template <class T, class Element, class Walker, class Wait, class Release>
INSTRIDE_DEVICE void run_epilogue(EpilogueTag<Epilogue::glu_backward> /*tag*/, const Walker& walker,
                                  bool whole, Wait wait, Release release) {
  with_form(walker.params.glu, whole,
            [&]<GluForm Form>() { differentiate<T, Form>(walker, wait, release); });
}

}  // namespace instride::gemm
