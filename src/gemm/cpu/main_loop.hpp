// The main loop: one tile of a * b, for every product.
//
// Each lane of a vector is one column, and its sum runs along the depth in an order that depends on
// the depth alone. Short sums round less than a long one, so there are three levels: a block in
// registers, a stretch of blocks in `sums`, and the stretches in `totals`.
#pragma once

#include "core/threads.hpp"
#include "gemm/cpu/operand.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// A tile of r. For a gated `glu` the two hold the ranges of `Preactivations`.
template <class Real>
struct Sums {
  Panels<Real> first, second;
};

template <class Real>
class MainLoop {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;

  static constexpr int kBlock = 64;
  static constexpr int kStep = kStepBytes / sizeof(Real);
  static constexpr int kStretch = 16 * kStep;
  static constexpr int kPitchOfA = (kStepBytes + kCacheLine) / sizeof(Real);

 public:
  MainLoop(const Program& program, const Product& product, const Tile& tile, Scratch& scratch)
      : a_{{product.a}},
        b_{{product.b}},
        tile_(tile),
        scratch_(scratch),
        columns_(program.glu, product.epilogue == Epilogue::glu && program.glu.gated, tile.columns),
        first_panels_(Panels<Real>::count(columns_.first.size())),
        panels_(first_panels_ + Panels<Real>::count(columns_.second.size())) {
    const int* tokens = program.routing ? program.routing->token_of_row : nullptr;
    Source &a = a_.source, &b = b_.source;
    if (product.split == Split::rows) b.group = tile.group;
    if (product.gather == Gather::b) b.rows = tokens;
    if (product.gather == Gather::a) (product.split == Split::rows ? a.rows : a.columns) = tokens;
    if (product.a_codes) a_.set_codes(*product.a_codes, /*is_a=*/true, tile.group);
    if (product.b_codes) b_.set_codes(*product.b_codes, /*is_a=*/false, tile.group);
  }

  INSTRIDE_ISA_TARGET Sums<Real> run() const {
    const auto totals = Panels<Real>::stacked(scratch_.sums, tile_.rows.size());
    Range depth = first_of(tile_.depth, kStretch);
    if constexpr (std::is_same_v<Real, double>) depth = tile_.depth;
    sum(depth, totals);
    while (depth.end < tile_.depth.end) {
      const Panels<Real> sums = totals.from_panel(panels_);
      depth = first_of({depth.end, tile_.depth.end}, kStretch);
      sum(depth, sums);
      for (int panel = 0; panel < panels_; ++panel) {
        const Vector* from = sums.from_panel(panel).data;
        Vector* to = totals.from_panel(panel).data;
        for (int i = 0; i < tile_.rows.size() * kPanelVectors; ++i) to[i] += from[i];
      }
    }
    return {totals, totals.from_panel(first_panels_)};
  }

 private:
  INSTRIDE_ISA_TARGET void sum(Range depth, const Panels<Real>& sums) const {
    if (depth.size() == 0) {
      for (std::ptrdiff_t i = 0; i < panels_ * sums.panel_pitch; ++i) sums.data[i] = Vector{};
    }
    const auto a = Panels<Real>::row_major(scratch_.a, kPitchOfA / Math::kLanes);
    const auto b = Panels<Real>::stacked(scratch_.b, kStep);
    for (Range step = first_of(depth, kStep); step.size() > 0;
         step = first_of({step.end, depth.end}, kStep)) {
      stop_if_interrupted();
      load_side(a_, tile_.rows, step, a);
      load_side(b_, step, columns_.first, b);
      if (columns_.second.size() > 0)
        load_side(b_, step, columns_.second, b.from_panel(first_panels_));
      for (int block = 0; block < step.size(); block += kBlock) {
        for (int panel = 0; panel < panels_; ++panel) {
          Math::template multiply<kPanelVectors, kPitchOfA>({
              .a = reinterpret_cast<const Real*>(a.data) + block,
              .a_step = 1,
              .b = b.from_panel(panel).at(block, 0),
              .c = sums.from_panel(panel).data,
              .carry = step.begin + block == depth.begin ? nullptr : Math::kOnes,
              .rows = tile_.rows.size(),
              .depth = min(kBlock, step.size() - block),
          });
        }
      }
    }
  }

  Side a_, b_;
  const Tile& tile_;
  Scratch& scratch_;
  Preactivations columns_;  // Of b.
  int first_panels_, panels_;
};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
