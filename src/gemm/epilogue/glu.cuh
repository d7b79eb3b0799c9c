// What becomes of a GEMM's results, once they have their alpha and bias. An epilogue serves one
// thread's chunk of columns, a row at a time and with no branch that differs by row:
//
//     fetch(row)                                    starts the row's loads, some rows ahead
//     finish(row, wanted, results, fetched, prob)   computes the row, and stores it if `wanted`
#pragma once

#include "gemm/common/work.hpp"
#include "gemm/epilogue/activation.cuh"
#include "quant/elements.hpp"

namespace instride::gemm {

struct NothingFetched {};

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

template <class T, GluForm Form>
class GluBackwardEpilogue {
 public:
  using Fetched = Gated<T>;
  /// The results lack their probs, so float16 may not hold them where it holds dc.
  using Upstream = std::conditional_t<kIsBFloat16<T>, Chunk<T>, Unrounded<T>>;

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

}  // namespace instride::gemm
