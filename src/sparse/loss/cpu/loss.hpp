// The indexer's loss and its gradients. Every pass recomputes both distributions.
#pragma once

#include "sparse/attention/cpu/attention.hpp"
#include "sparse/indexer/cpu/indexer.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

/// Sums over one row's slots, from their scores and their targets before normalisation.
struct Divergence {
  double maximum = std::numeric_limits<double>::lowest();  ///< Of the scores.
  double total = 0;                                        ///< Of e^(score - maximum).
  double mass = 0;                                         ///< Of the targets.
  double cross = 0;                                        ///< Of target * (ln target - score).
  double offset = 0;  ///< Taken from the exponents of the targets, to keep them in range.

  void add(double score, double target) {
    if (score > maximum) {
      total *= std::exp(maximum - score);
      maximum = score;
    }
    total += std::exp(score - maximum);
    mass += target;
    if (target != 0) cross += target * (std::log(target) - score);
  }

  double value() const {
    const double sum = mass == 0 ? 0 : cross / mass + maximum + std::log(total / mass);
    return sum < 0 ? 0 : sum;  // Rounding alone could make it negative. NaN stays.
  }

  /// By a slot's score, where there is mass.
  double derivative(double score, double target) const {
    return std::exp(score - maximum) / total - target / mass;
  }
};

/// The scores and targets of one row, a tile at a time.
template <class Real>
class LossRow {
  using T = Tiles<Real, kMaxHeadSize>;
  using Vector = typename Simd<Real>::Vector;

 public:
  LossRow(const Loss& p, Memory& memory, bool backward)
      : a_(p.attention),
        divergences_(memory.shared.array<Divergence>(p.indexer.rows)),
        indexer_(p.indexer, memory.own, backward),
        kv_(memory.own, a_.head_size),
        q_(memory.own, a_.heads, a_.head_size),
        shifts_(memory.own, a_.heads) {}

  static double multiplies(const Loss& p) {
    const Slots& slots = p.attention.slots;
    const int count = slots.count > 0 ? slots.count : p.indexer.ranges.keys;
    return logit_multiplies(p.attention, count) + score_multiplies(p.indexer, count);
  }

  const IndexerRow<Real>& indexer() const { return indexer_; }
  const Divergence& divergence(int row) const { return divergences_[row]; }

  Selection select(int row, Share share = {}) const {
    return a_.slots.indices.present() ? Selection(a_.slots, row, share)
                                      : Selection(indexer_.p.ranges, row, share);
  }

  void load(int row) const {
    indexer_.load(row);
    shifts_.fill(kInfinity);
    for (int head = 0; head < a_.heads; ++head) {
      const float lse = read(a_.lse, row, head);
      if (!std::isinf(lse)) shifts_[head] = lse;
    }
    q_.load(a_.q, row, &shifts_);
  }

  /// Returns the largest exponent of a target's terms, before `offset` is taken from it.
  INSTRIDE_ISA_TARGET Real evaluate(const Selection& keys, double offset, Real* scores,
                                    Real* targets) {
    const Vector none = Vector{} - kInfinity, offsets = Vector{} + static_cast<Real>(offset);
    Vector peaks = none;
    indexer_.multiply(keys);
    kv_.load(a_.kv, keys);
    Vector z[kTileKeys], sums[kTileKeys] = {};
    for (int group = 0; group < q_.groups(); ++group) {
      q_.dot(group, kv_, z);
      for (int i = 0; i < keys.count(); ++i) {
        const Vector shift = shifts_.group(group);
        const Vector exponent = shift == kInfinity ? none : z[i] * a_.scale - shift;
        peaks = Simd<Real>::maximum(exponent, peaks);
        sums[i] += T::probability(exponent, offsets);
      }
    }
    for (int i = 0; i < keys.count(); ++i) {
      scores[i] = indexer_.score(i);
      targets[i] = T::sum_of_lanes(sums[i]);
    }
    Real peak = -kInfinity;
    for (int lane = 0; lane < T::kLanes; ++lane) peak = max<Real>(peak, peaks[lane]);
    return peak;
  }

  /// An LSE that was taken over other keys can put every term of the target out of range.
  void find_divergence(int row) {
    constexpr Real kMinPeak = -20;
    load(row);
    const Real peak = sum_row(row, 0);
    if (peak == kInfinity) {
      divergences_[row].mass = kNotANumber;
    } else if (peak > 0 || (peak < kMinPeak && peak != -kInfinity)) {
      sum_row(row, peak);
    }
  }

 private:
  /// Returns what `evaluate` does. A bad row has a mass of NaN.
  Real sum_row(int row, Real offset) {
    Divergence sums{.offset = offset};
    Real peak = -kInfinity;
    Selection keys = select(row);
    for (; !keys.done(); keys.advance()) {
      Real scores[kTileKeys], targets[kTileKeys];
      peak = max(peak, evaluate(keys, offset, scores, targets));
      for (int i = 0; i < keys.count(); ++i) sums.add(scores[i], targets[i]);
    }
    if (keys.bad()) sums.mass = kNotANumber;
    divergences_[row] = sums;
    return peak;
  }

  const Attention& a_;
  Divergence* divergences_;
  IndexerRow<Real> indexer_;
  typename T::Keys kv_;
  typename T::Heads q_;
  typename T::PerHead shifts_;
};

template <class Real>
class LossForward {
 public:
  using Problem = Loss;

  LossForward(const Problem& p, Memory& memory) : row_(p, memory, false) {}

  static double multiplies(const Problem& p) { return LossRow<Real>::multiplies(p); }

  static void run(const Problem& p, const Call<LossForward>& call) {
    const int rows = p.indexer.rows;
    call.each(rows, [](LossForward& kernel, int row) { kernel.row_.find_divergence(row); });
    call.each(1, [&](const LossForward& kernel, int /*number*/) {
      double sum = 0;
      for (int row = 0; row < rows; ++row) sum += kernel.row_.divergence(row).value();
      *p.loss = static_cast<float>(sum / max(rows, 1));
    });
  }

 private:
  LossRow<Real> row_;
};

template <class Real>
class LossGradients {
 public:
  using Problem = Loss;

  LossGradients(const Problem& p, Memory& memory)
      : p_(p), row_(p, memory, true), accumulator_(p.indexer, p.gradients, memory) {}

  static double multiplies(const Problem& p) { return 2 * LossRow<Real>::multiplies(p); }

  static void run(const Problem& p, const Call<LossGradients>& call) {
    const int rows = p.indexer.rows;
    call.each(rows, [](LossGradients& kernel, int row) { kernel.row_.find_divergence(row); });
    call.differentiate(rows);
  }

  const auto& key_grads() const { return accumulator_.keys(); }

  void differentiate(int row, Pass pass) {
    const Divergence& divergence = row_.divergence(row);
    const double factor = double{*p_.dloss} / p_.indexer.rows;
    const Selection all = divergence.mass != 0 ? row_.select(row, pass.share) : Selection(Range{});
    if (!all.done()) row_.load(row);
    const auto dscores_of = [&](const Selection& keys, Real* dscores) {
      Real scores[kTileKeys], targets[kTileKeys];
      row_.evaluate(keys, divergence.offset, scores, targets);
      for (int i = 0; i < keys.count(); ++i) {
        dscores[i] = static_cast<Real>(factor * divergence.derivative(scores[i], targets[i]));
      }
    };
    accumulator_.add_row(row_.indexer(), row, all, /*bad=*/false, pass, dscores_of);
  }

 private:
  const Problem& p_;
  LossRow<Real> row_;
  IndexerAccumulator<Real> accumulator_;
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
