// The `glu` epilogue on a GPU.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/subtile.cuh"

namespace instride::gemm {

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

/// `column` is one of the activation's.
template <class T, GluForm Form>
class GluEpilogue {
 public:
  using Fetched = NothingFetched;
  static constexpr bool kUsesProb = true;

  INSTRIDE_DEVICE GluEpilogue(const EpilogueParams& epilogue, int column)
      : params_(epilogue), c_(epilogue.c, epilogue.glu, column), out_(epilogue.out, 0, column) {}

  INSTRIDE_DEVICE Fetched fetch(int /*row*/) const { return {}; }

  /// Returns the chunk of `out`.
  INSTRIDE_DEVICE Chunk<T> finish(int row, bool wanted, Gated<T> c, Fetched /*nothing*/, float prob,
                                  bool stores_out = true) const {
    c_.store_if(wanted && params_.c.present(), row, c);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = prob * Activated::of<Form>(params_.glu, c.gate[i], c.up[i]).value;
    out_.store_if(wanted && stores_out, row, Chunk<T>::round(values));
    return Chunk<T>::round(values);
  }

 private:
  const EpilogueParams& params_;
  const GatedStrip<T, Form> c_;
  const Strip<T, Form != GluForm::any> out_;
};

template <class T, class Element, class Walker, class Wait, class Release>
INSTRIDE_DEVICE void run_epilogue(EpilogueTag<Epilogue::glu> /*tag*/, const Walker& walker,
                                  bool whole, Wait wait, Release release) {
  const EpilogueParams& params = walker.params;
  with_form(params.glu, whole, [&]<GluForm Form>() INSTRIDE_INLINED {
    const ThreadMap at =
        walker.thread_map(is_gated<Form>(params.glu) ? 8 : 16, 8, params.glu.width);
    const StagedGates<T, Form> gates(params, at.own);
    const GluEpilogue<T, Form> op(params, at.column);
    walker.template each_subtile<Walker::Staged::kNarrowRows>([&](Range rows) {
      walker.template take_passes<Form == GluForm::any ? 1 : 2>(
          at, rows, op, wait, [&](auto& subtile, int row) { return gates.read(subtile, row); });
      release();
    });
  });
}

}  // namespace instride::gemm
