// The MLP's activation on a GPU: its arithmetic, and access to the gates and ups of c.
#pragma once

#include "gemm/common/access.cuh"

namespace instride::gemm {

/// The cases that get code of their own. All give the bits that `any` would.
enum class GluForm {
  ungated,
  simple,       ///< Runs of whole chunks, with no limit and no cubic term.
  runs,         ///< Runs of whole chunks.
  alternating,  ///< Runs of one column.
  any,          ///< Any activation in any layout, an element at a time.
};

/// Calls `use<Form>()`. `whole` is as in `Strip`, for every matrix that is used.
template <class Use>
INSTRIDE_DEVICE void with_form(const Glu& glu, bool whole, Use use) {
  if (!whole) return use.template operator()<GluForm::any>();
  if (!glu.gated) return use.template operator()<GluForm::ungated>();
  if (glu.run.value() == 1) return use.template operator()<GluForm::alternating>();
  if (glu.cubic == 0 && glu.high == kInfinity) return use.template operator()<GluForm::simple>();
  use.template operator()<GluForm::runs>();
}

template <GluForm Form>
INSTRIDE_DEVICE bool is_gated(const Glu& glu) {
  return Form == GluForm::any ? glu.gated : Form != GluForm::ungated;
}

/// The activation at one gate and up, and its derivatives.
struct Activated {
  float value, by_gate, by_up;

  template <GluForm Form>
  static INSTRIDE_DEVICE Activated of(const Glu& glu, float gate, float up) {
    if (!is_gated<Form>(glu)) {
      const float x = at_least(gate, 0);
      return {x * x, 2 * x, 0};
    }
    float x = gate, y = up, rate = -kLog2E * glu.slope, slope = glu.slope;
    if constexpr (Form != GluForm::simple) {
      x = at_most(gate, glu.high);
      y = at_least(at_most(up, glu.high), glu.low);
      const float bend = fminf(glu.cubic * x * x, Glu::kMaxBend);
      rate = fmaf(-kLog2E, bend, rate);
      slope = fmaf(3, bend, slope);
    }
    y += glu.shift;
    const float s = fast_reciprocal(1 + fast_exp2(rate * x));
    const float swish = x * s;
    const Activated h{swish * y, fmaf(fmaf(-swish, s, swish), slope, s) * y, swish};
    if constexpr (Form == GluForm::simple) return h;
    return {h.value, gate > glu.high ? 0 : h.by_gate, up > glu.high || up < glu.low ? 0 : h.by_up};
  }
};

/// Eight gates and their ups.
template <class T>
struct Gated {
  Chunk<T> gate, up;

  /// From sixteen adjacent columns that alternate, and back.
  INSTRIDE_DEVICE Gated separated() const {
    Gated result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t* words = (i < 2 ? gate : up).words + i % 2 * 2;
      result.gate.words[i] = __byte_perm(words[0], words[1], 0x5410);
      result.up.words[i] = __byte_perm(words[0], words[1], 0x7632);
    }
    return result;
  }

  INSTRIDE_DEVICE Gated alternated() const {
    Gated result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t* words = (i < 2 ? result.gate : result.up).words + i % 2 * 2;
      words[0] = __byte_perm(gate.words[i], up.words[i], 0x5410);
      words[1] = __byte_perm(gate.words[i], up.words[i], 0x7632);
    }
    return result;
  }
};

/// The columns of c, or of its gradient, that belong to a chunk of the activation's columns.
template <class T, GluForm Form>
class GatedStrip {
 public:
  INSTRIDE_DEVICE GatedStrip(const Matrix& c, const Glu& glu, int column)
      : gates_(c, 0, glu.gate_column(column)),
        ups_(c, 0, glu.gate_column(column) + max(glu.run.value(), 8)) {}

  /// Nothing waits for this until `arranged` is called on the result.
  INSTRIDE_DEVICE Gated<T> load(int row) const {
    return {gates_.load(row), kGated ? ups_.load(row) : Chunk<T>{}};
  }

  static INSTRIDE_DEVICE Gated<T> arranged(const Gated<T>& loaded) {
    return Form == GluForm::alternating ? loaded.separated() : loaded;
  }

  INSTRIDE_DEVICE void prefetch(int row) const {
    prefetch_to_l2(gates_.at(row));
    if (kGated) prefetch_to_l2(ups_.at(row));
  }

  INSTRIDE_DEVICE void store_if(bool wanted, int row, const Gated<T>& pair) const {
    const Gated<T> stored = Form == GluForm::alternating ? pair.alternated() : pair;
    gates_.store_if(wanted, row, stored.gate);
    if (kGated) ups_.store_if(wanted, row, stored.up);
  }

 private:
  static constexpr bool kGated = Form != GluForm::ungated;

  const Strip<T, true> gates_, ups_;
};

template <class T>
class GatedStrip<T, GluForm::any> {
 public:
  INSTRIDE_DEVICE GatedStrip(const Matrix& c, const Glu& glu, int column)
      : c_(c), glu_(glu), column_(column) {}

  INSTRIDE_DEVICE Gated<T> load(int row) const {
    const int count = glu_.width - column_;
    return {Chunk<T>::gather(count, places(row, 0)),
            Chunk<T>::gather(glu_.gated ? count : 0, places(row, glu_.run.value()))};
  }

  static INSTRIDE_DEVICE Gated<T> arranged(const Gated<T>& loaded) { return loaded; }

  INSTRIDE_DEVICE void prefetch(int /*row*/) const {}

  INSTRIDE_DEVICE void store_if(bool wanted, int row, const Gated<T>& pair) const {
    const int count = wanted ? glu_.width - column_ : 0;
    pair.gate.scatter(count, places(row, 0));
    pair.up.scatter(glu_.gated ? count : 0, places(row, glu_.run.value()));
  }

 private:
  INSTRIDE_DEVICE auto places(int row, int past_gate) const {
    return [=, this, first = unhoisted(column_)](int i) {
      return c_.at<T>(0, row, glu_.gate_column(first + i) + past_gate);
    };
  }

  const Matrix& c_;
  const Glu& glu_;
  const int column_;
};

}  // namespace instride::gemm
