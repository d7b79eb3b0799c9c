// What becomes of a tile of a * b, row by row.
#pragma once

#include <algorithm>

#include "gemm/cpu/line.hpp"
#include "gemm/cpu/main_loop.hpp"
#include "quant/elements.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// The activation and its derivatives. Without a gate, `gate` is c and `up` is not used.
template <class Real>
struct Activated {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;

  Vector h, by_gate, by_up;

  INSTRIDE_SIMD static Activated of(const Glu& glu, Vector gate, Vector up) {
    const Vector zero{};
    if (!glu.gated) {
      const Vector positive = Math::maximum(zero, gate);
      return {positive * positive, positive + positive, zero};
    }
    const Vector low = Math::splat(glu.low), high = Math::splat(glu.high), one = Math::splat(1);
    const Vector x = gate > high ? high : gate;
    const Vector y = Math::maximum(low, up > high ? high : up) + Real{glu.shift};
    const Vector cubic = Real{glu.cubic} * x * x, most = Math::splat(Glu::kMaxBend);
    const Vector bend = cubic > most ? most : cubic;
    const Vector z = x * (Real{glu.slope} + bend);
    const Vector small = Math::exponential(-Math::magnitude(z));
    const Vector sigmoid = (z < zero ? small : one) / (one + small);
    const Vector complement = (z < zero ? one : small) / (one + small);
    const Vector swish = x * sigmoid;
    const Vector slope = sigmoid + swish * complement * (Real{glu.slope} + Real{3} * bend);
    return {swish * y, gate > high ? zero : slope * y, up > high ? zero : up < low ? zero : swish};
  }
};

/// The part of a row of c, or of a matrix shaped like it, that a tile covers.
template <class Real>
struct GluLine {
  Line<Real> first, second;  ///< As in memory, or gate and up.
};

template <class Real>
class Epilogues {
  using Vector = typename Simd<Real>::Vector;

 public:
  Epilogues(const Program& program, const Gemm& gemm, const Tile& tile, ProbPartials partials)
      : program_(program),
        gemm_(gemm),
        tile_(tile),
        partials_(partials),
        vectors_(Line<Real>::vectors(tile.columns.size())),
        c_(program.glu, is_gated(program, gemm), tile.columns) {}

  INSTRIDE_ISA_TARGET void run(EpilogueTag<Epilogue::store> /*tag*/,
                               const Accumulators<Real>& r) const {
    const Real alpha = gemm_.alpha * quant::E8M0::decode(prob_scale()), beta = gemm_.beta;
    Line<Real> bias, old, out;
    bias.read(gemm_.bias, tile_.group, 0, tile_.columns);
    for (int row = tile_.rows.begin; row < tile_.rows.end; ++row) {
      const Real of_bias = weight_of(Weighted::bias, row), of_out = weight_of(Weighted::out, row);
      if (beta != 0) old.read(gemm_.out, out_group(), row, tile_.columns);
      for (int i = 0; i < vectors_; ++i) {
        out[i] = of_out * (alpha * *r.first.at(row - tile_.rows.begin, i) +
                           (beta * old[i] + of_bias * bias[i]));
      }
      out.write(gemm_.out, out_group(), row, tile_.columns);
    }
  }

  INSTRIDE_ISA_TARGET void run(EpilogueTag<Epilogue::glu> /*tag*/,
                               const Accumulators<Real>& r) const {
    const Glu glu = program_.glu;
    GluLine<Real> bias, c;
    Line<Real> out;
    read(bias, gemm_.bias, tile_.group, 0);
    for (int row = tile_.rows.begin; row < tile_.rows.end; ++row) {
      for (int i = 0; i < vectors_; ++i) {
        c.first[i] = *r.first.at(row - tile_.rows.begin, i) + bias.first[i];
        if (glu.gated) c.second[i] = *r.second.at(row - tile_.rows.begin, i) + bias.second[i];
      }
      c.first.round_to(program_.dtype, c_.first.size());
      c.second.round_to(program_.dtype, c_.second.size());
      write(c, gemm_.c, row);
      rearrange(c, Order::gate_then_up);
      const Real prob = weight_of(Weighted::out, row);
      for (int i = 0; i < vectors_; ++i) {
        out[i] = prob * Activated<Real>::of(glu, c.first[i], c.second[i]).h;
      }
      out.write(gemm_.out, 0, row, tile_.columns);
    }
  }

  INSTRIDE_ISA_TARGET void run(EpilogueTag<Epilogue::glu_backward> /*tag*/,
                               const Accumulators<Real>& r) const {
    const Glu glu = program_.glu;
    GluLine<Real> c, dc;
    Line<Real> activations, gains, outputs;
    for (int row = tile_.rows.begin; row < tile_.rows.end; ++row) {
      read(c, gemm_.c, 0, row);
      rearrange(c, Order::gate_then_up);
      const Real prob = prob_of(program_, row);
      const Real scaled_prob = prob * quant::E8M0::reciprocal(prob_scale());
      for (int i = 0; i < vectors_; ++i) {
        const auto activated = Activated<Real>::of(glu, c.first[i], c.second[i]);
        gains[i] = *r.first.at(row - tile_.rows.begin, i);
        outputs[i] = activated.h;
        activations[i] = scaled_prob * activated.h;
        dc.first[i] = prob * gains[i] * activated.by_gate;
        dc.second[i] = prob * gains[i] * activated.by_up;
      }
      rearrange(dc, Order::as_in_memory);
      write(dc, gemm_.out, row);
      activations.write(gemm_.activations, 0, row, tile_.columns);
      if (partials_.data != nullptr) {
        partials_.of_row(row)[tile_.column_tile] = gains.dot(outputs, tile_.columns.size());
      }
    }
  }

  /// For a tile of the rest, or of a faulty group.
  void clear() const {
    GluLine<Real> line;
    line.first.fill(tile_.filling());
    line.second.fill(tile_.filling());
    for (int row = tile_.rows.begin; row < tile_.rows.end; ++row) {
      if (has<&EpilogueTraits::reads_c>(gemm_)) {
        write(line, gemm_.out, row);
        line.first.write(gemm_.activations, 0, row, tile_.columns);
      } else {
        line.first.write(gemm_.out, out_group(), row, tile_.columns);
        write(line, gemm_.c, row);
      }
    }
  }

 private:
  enum class Order : std::uint8_t { gate_then_up, as_in_memory };

  int out_group() const { return gemm_.grouping == Grouping::k ? tile_.group : 0; }

  float weight_of(Weighted part, int row) const {
    return gemm_.weighted == part ? prob_of(program_, row) : 1;
  }

  std::uint32_t prob_scale() const {
    return gemm_.uses_prob_scales ? program_.prob_scales[tile_.group] : quant::E8M0::kOne;
  }

  void read(GluLine<Real>& line, const Matrix& matrix, int group, int row) const {
    line.first.read(matrix, group, row, c_.first);
    line.second.read(matrix, group, row, c_.second);
  }

  void write(const GluLine<Real>& line, const Matrix& matrix, int row) const {
    line.first.write(matrix, 0, row, c_.first);
    line.second.write(matrix, 0, row, c_.second);
  }

  /// Puts a line that is in the other order into `order`.
  void rearrange(GluLine<Real>& line, Order order) const {
    const int count = tile_.columns.size();
    const int run = c_.run;
    if (run == count) return;
    Real *first = line.first.values(), *second = line.second.values();
    Real mixed[2 * kTileColumns];
    if (order == Order::gate_then_up) std::copy_n(second, count, std::copy_n(first, count, mixed));
    for (int column = 0, gate = 0, left = run; column < count; ++column, ++gate) {
      if (order == Order::gate_then_up) {
        first[column] = mixed[gate];
        second[column] = mixed[gate + run];
      } else {
        mixed[gate] = first[column];
        mixed[gate + run] = second[column];
      }
      if (--left == 0) {
        left = run;
        gate += run;
      }
    }
    if (order == Order::as_in_memory) {
      std::copy_n(mixed, count, first);
      std::copy_n(mixed + count, count, second);
    }
  }

  const Program& program_;
  const Gemm& gemm_;
  const Tile& tile_;
  ProbPartials partials_;
  int vectors_;
  Preactivations c_;
};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
