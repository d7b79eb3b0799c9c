// The main loop: one tile of a * b, for every GEMM.
//
// Each lane of a vector is one column, and its sum runs along K in an order that depends on K
// alone. Short sums round less than a long one, so there are three levels: a block in registers, a
// pass over many blocks in `sums`, and the passes in `totals`.
#pragma once

#include <optional>

#include "core/threads.hpp"
#include "gemm/cpu/operand.hpp"
#include "gemm/cpu/weights.hpp"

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

  static constexpr int kBlock = kUnpackedK;
  /// Up to this many rows multiply quantised weights as those are made, two rows at a time.
  static constexpr int kFewRows = 4;
  /// The vectors that one of floats becomes.
  static constexpr int kWidening = std::is_same_v<Real, double> ? 2 : 1;
  static constexpr int kStripWidth = kStripVectors * kWidening;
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
    if (gemm.b_quant && gemm.b_quant->along_k && gemm.grouping != Grouping::k) {
      weights_.emplace(gemm.b_quant->problem, b.group, columns_.first, columns_.second,
                       Panels<Real>::kColumns);
    }
  }

  INSTRIDE_ISA_TARGET Accumulators<Real> run() {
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
  INSTRIDE_ISA_TARGET void sum(Range k, const Panels<Real>& sums) {
    if (k.size() == 0) {
      for (std::ptrdiff_t i = 0; i < panels_ * sums.panel_pitch; ++i) sums.data[i] = Vector{};
    }
    const auto a = Panels<Real>::row_major(scratch_.a, kPitchOfA / Math::kLanes);
    const auto b = Panels<Real>::stacked(scratch_.b, kStep);
    for (Range step = first_of(k, kStep); step.size() > 0;
         step = first_of({step.end, k.end}, kStep)) {
      stop_if_interrupted();
      load_operand(a_, tile_.rows, step, a);
      if (weights_ && tile_.rows.size() <= kFewRows && step.size() % kBlock == 0) {
        multiply_weights(step, step.begin == k.begin, sums);
        continue;
      }
      load_b(step, b);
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

  INSTRIDE_ISA_TARGET void load_b(Range step, const Panels<Real>& b) {
    if (!weights_) {
      load_operand(b_, step, columns_.first, b);
      if (columns_.second.size() == 0) return;
      return load_operand(b_, step, columns_.second, b.from_panel(first_panels_));
    }
    for (int strip = 0; strip < weights_->strips(); ++strip) {
      weights_->fetch(strip, step);
      for (int block = 0; block < step.size(); block += kBlock) {
        Storer storer{b.from_panel(strip * kStripWidth / kPanelVectors).from_row(block)};
        for_each_weight(weights_->unpack(step.begin + block), storer);
      }
    }
  }

  /// It adds the same terms in the same order as `Math::multiply`.
  INSTRIDE_ISA_TARGET void multiply_weights(Range step, bool is_first, const Panels<Real>& sums) {
    for (int strip = 0; strip < weights_->strips(); ++strip) {
      weights_->fetch(strip, step);
      for (int block = 0; block < step.size(); block += kBlock) {
        const Unpacked& unpacked = weights_->unpack(step.begin + block);
        for (int row = 0; row < tile_.rows.size(); row += 2) {
          const Real* a = reinterpret_cast<const Real*>(scratch_.a) + row * kPitchOfA + block;
          const auto multiply = row + 1 < tile_.rows.size() ? multiply_rows<2> : multiply_rows<1>;
          multiply(a, unpacked, sums.from_row(row), strip * kStripWidth, panels_ * kPanelVectors,
                   is_first && block == 0);
        }
      }
    }
  }

  INSTRIDE_SIMD static Vector widened(Simd<float>::Vector floats, int part) {
    if constexpr (kWidening == 1) {
      return floats;
    } else {
      using Half [[gnu::vector_size(kVectorBytes / 2)]] = float;
      Half half;
      std::memcpy(&half, reinterpret_cast<const char*>(&floats) + part * sizeof half, sizeof half);
      return __builtin_convertvector(half, Vector);
    }
  }

  struct Storer {
    Panels<Real> to;

    INSTRIDE_SIMD void operator()(int k, int v, Simd<float>::Vector weights) const {
      for (int i = 0; i < kWidening; ++i) *to.at(k, v * kWidening + i) = widened(weights, i);
    }
  };

  template <int kRows>
  struct Multiplier {
    const Real* a;
    Vector sums[kRows][kStripWidth] = {};

    INSTRIDE_SIMD void operator()(int k, int v, Simd<float>::Vector weights) {
#pragma GCC unroll 4
      for (int i = 0; i < kRows * kWidening; ++i) {
        const int row = i / kWidening, part = i % kWidening;
        sums[row][v * kWidening + part] += a[row * kPitchOfA + k] * widened(weights, part);
      }
    }
  };

  /// Into the vectors of `sums` from `first` on, of which there are `end`.
  template <int kRows>
  INSTRIDE_ISA_TARGET static void multiply_rows(const Real* a, const Unpacked& weights,
                                                const Panels<Real>& sums, int first, int end,
                                                bool is_first) {
    Multiplier<kRows> multiplier{a};
    for_each_weight(weights, multiplier);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kStripWidth; ++i) {
      const int row = i / kStripWidth, v = i % kStripWidth;
      if (first + v >= end) continue;
      Vector& sum = *sums.at(row, first + v);
      sum = is_first ? multiplier.sums[row][v] : sum + multiplier.sums[row][v];
    }
  }

  std::optional<Weights> weights_;  // Reads b, if its blocks run along K.
  Operand a_, b_;
  const Tile& tile_;
  Scratch& scratch_;
  Preactivations columns_;  // Of b.
  int first_panels_, panels_;
};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
