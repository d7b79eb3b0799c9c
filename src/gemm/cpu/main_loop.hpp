// The main loop: one tile of a * b, for every GEMM.
//
// Each lane of a vector is one column, and its sum runs along K in an order that depends on K
// alone. Short sums round less than a long one, so there are three levels: a block in registers, a
// pass over many blocks in `sums`, and the passes in `totals`.
#pragma once

#include "core/threads.hpp"
#include "gemm/cpu/operand.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// A tile of r. For a gated `glu` the two hold the ranges of `Preactivations`.
template <class Real>
struct Accumulators {
  Panels<Real> first, second;
};

template <class Real>
class MainLoop {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;

  static constexpr int kBlock = 64;
  static constexpr int kStep = kStepBytes / sizeof(Real);
  static constexpr int kPassK = 16 * kStep;
  static constexpr int kPitchOfA = (kStepBytes + kCacheLine) / sizeof(Real);

 public:
  MainLoop(const Program& program, const Gemm& gemm, const Tile& tile, Scratch& scratch)
      : a_{{gemm.a}},
        b_{{gemm.b}},
        tile_(tile),
        scratch_(scratch),
        columns_(program.glu, has<&EpilogueTraits::pairs_columns>(gemm) && program.glu.gated,
                 tile.columns),
        first_panels_(Panels<Real>::count(columns_.first.size())),
        panels_(first_panels_ + Panels<Real>::count(columns_.second.size())) {
    const int* tokens = program.routing ? program.routing->token_of_row : nullptr;
    Source &a = a_.source, &b = b_.source;
    if (gemm.grouping == Grouping::m) b.group = tile.group;
    if (gemm.gather == Gather::b) b.rows = tokens;
    if (gemm.gather == Gather::a) (gemm.grouping == Grouping::m ? a.rows : a.columns) = tokens;
    if (gemm.a_quant) a_.set_quantized(*gemm.a_quant, /*is_a=*/true, tile.group);
    if (gemm.b_quant) b_.set_quantized(*gemm.b_quant, /*is_a=*/false, tile.group);
  }

  INSTRIDE_ISA_TARGET Accumulators<Real> run() const {
    const auto totals = Panels<Real>::stacked(scratch_.sums, tile_.rows.size());
    Range k = first_of(tile_.k, kPassK);
    if constexpr (std::is_same_v<Real, double>) k = tile_.k;
    sum(k, totals);
    while (k.end < tile_.k.end) {
      const Panels<Real> sums = totals.from_panel(panels_);
      k = first_of({k.end, tile_.k.end}, kPassK);
      sum(k, sums);
      for (int panel = 0; panel < panels_; ++panel) {
        const Vector* from = sums.from_panel(panel).data;
        Vector* to = totals.from_panel(panel).data;
        for (int i = 0; i < tile_.rows.size() * kPanelVectors; ++i) to[i] += from[i];
      }
    }
    return {totals, totals.from_panel(first_panels_)};
  }

 private:
  INSTRIDE_ISA_TARGET void sum(Range k, const Panels<Real>& sums) const {
    if (k.size() == 0) {
      for (std::ptrdiff_t i = 0; i < panels_ * sums.panel_pitch; ++i) sums.data[i] = Vector{};
    }
    const auto a = Panels<Real>::row_major(scratch_.a, kPitchOfA / Math::kLanes);
    const auto b = Panels<Real>::stacked(scratch_.b, kStep);
    for (Range step = first_of(k, kStep); step.size() > 0;
         step = first_of({step.end, k.end}, kStep)) {
      stop_if_interrupted();
      load_operand(a_, tile_.rows, step, a);
      load_operand(b_, step, columns_.first, b);
      if (columns_.second.size() > 0)
        load_operand(b_, step, columns_.second, b.from_panel(first_panels_));
      for (int block = 0; block < step.size(); block += kBlock) {
        for (int panel = 0; panel < panels_; ++panel) {
          Math::template multiply<kPanelVectors, kPitchOfA>({
              .a = reinterpret_cast<const Real*>(a.data) + block,
              .a_step = 1,
              .b = b.from_panel(panel).at(block, 0),
              .c = sums.from_panel(panel).data,
              .carry = step.begin + block == k.begin ? nullptr : Math::kOnes,
              .rows = tile_.rows.size(),
              .depth = min(kBlock, step.size() - block),
          });
        }
      }
    }
  }

  Operand a_, b_;
  const Tile& tile_;
  Scratch& scratch_;
  Preactivations columns_;  // Of b.
  int first_panels_, panels_;
};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
