// The indexer's scores and their gradients.
#pragma once

#include "sparse/cpu/tiles.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

/// Of the scores of `slots` in each row.
inline double score_multiplies(const Indexer& p, int slots) {
  return (p.heads + 1.0) * p.rows * (slots + double{kTileKeys}) * kIndexSize;
}

/// One row of the indexer, and its q . k with a tile of keys.
template <class Real>
struct IndexerRow {
  using T = Tiles<Real, kIndexSize>;
  using Vector = typename Simd<Real>::Vector;

  const Indexer& p;
  typename T::Keys k;
  typename T::Heads q;
  typename T::PerHead weights;
  Real* dots;

  IndexerRow(const Indexer& indexer, Carver& carver, bool backward)
      : p(indexer),
        k(carver, kIndexSize),
        q(carver, p.heads, kIndexSize, backward),
        weights(carver, p.heads),
        dots(carver.array<Real>(std::int64_t{q.groups()} * kTileKeys * T::kLanes)) {}

  Vector* dots_of(int group) const {
    return reinterpret_cast<Vector*>(dots) + std::int64_t{group} * kTileKeys;
  }

  /// NaN stays.
  INSTRIDE_SIMD static Vector relu(Vector x) { return x < 0 ? Vector{} : x; }

  void load(int row) const {
    q.load(p.q, row);
    weights.fill(0);
    for (int head = 0; head < p.heads; ++head) {
      weights[head] =
          Real{read(p.weights, row, head)} * checked_scale(read_or(1, p.q_scales, row, head));
    }
  }

  void multiply(const Selection& keys) {
    k.load(p.k, keys);
    for (int group = 0; group < q.groups(); ++group) q.dot(group, k, dots_of(group));
  }

  /// After `multiply`. Without the key's scale.
  INSTRIDE_ISA_TARGET Real score(int place) const {
    Vector sum{};
    for (int group = 0; group < q.groups(); ++group) {
      // A lane without a head has the weight 0, but a NaN q . k with an infinite key.
      Vector terms = weights.group(group) * relu(dots_of(group)[place]);
      for (int lane = p.heads - group * T::kLanes; lane < T::kLanes; ++lane) terms[lane] = 0;
      sum += terms;
    }
    return T::sum_of_lanes(sum) * p.scale;
  }
};

/// Turns the gradients of a row's scores into those of the indexer.
template <class Real>
class IndexerAccumulator {
  using T = Tiles<Real, kIndexSize>;
  using Vector = typename Simd<Real>::Vector;

 public:
  IndexerAccumulator(const Indexer& p, const IndexerGradients& gradients, Memory& memory)
      : p_(p),
        gradients_(gradients),
        dq_(memory.own, p.heads, kIndexSize),
        dk_(memory, gradients.dk, p.ranges.keys, kIndexSize),
        dweights_(memory.own, p.heads) {}

  const typename T::KeyGrads& keys() const { return dk_; }

  /// `dscores_of(keys, dscores)` gives a tile's dI, and leaves its q . k in `indexer`.
  template <class DscoresOf>
  void add_row(const IndexerRow<Real>& indexer, int row, Selection keys, bool bad, Pass pass,
               const DscoresOf& dscores_of) const {
    if (pass.queries) {
      dq_.clear();
      dweights_.fill(0);
    }
    for (; !keys.done(); keys.advance()) {
      Real dscores[kTileKeys];
      dscores_of(keys, dscores);
      add_tile(indexer, keys, dscores, pass);
    }
    const Real factor = bad || keys.bad() ? kNotANumber : 1;
    for (int head = 0; pass.queries && head < p_.heads; ++head) {
      dq_.write(gradients_.dq, row, head, factor);
      write(factor * dweights_[head], gradients_.dweights, row, head);
    }
  }

 private:
  /// Overwrites the row's `dots`.
  INSTRIDE_ISA_TARGET void add_tile(const IndexerRow<Real>& row, const Selection& keys,
                                    const Real* dscores, Pass pass) const {
    for (int group = 0; group < row.q.groups(); ++group) {
      Vector* u = row.dots_of(group);
      Vector dweight{};
      for (int i = 0; i < keys.count(); ++i) {
        const Real dscore = dscores[i] * p_.scale;
        dweight += dscore * row.relu(u[i]);
        u[i] = dscore * (u[i] <= 0 ? Vector{} : row.weights.group(group));
      }
      if (pass.queries) {
        dweights_.group(group) += dweight;
        dq_.add(group, row.k, u);
      }
      if (pass.keys) dk_.add(row.q, group, row.k, u);
    }
    if (pass.keys) dk_.scatter(keys, row.k);
  }

  const Indexer& p_;
  const IndexerGradients& gradients_;
  typename T::RowAccumulator dq_;
  typename T::KeyGrads dk_;
  typename T::PerHead dweights_;
};

template <class Real>
class ScoresForward {
 public:
  using Problem = Scores;

  ScoresForward(const Problem& p, Memory& memory) : p_(p), row_(p.indexer, memory.own, false) {}

  static double multiplies(const Problem& p) {
    return score_multiplies(p.indexer, p.indexer.ranges.keys);
  }

  /// Rows are cut into parts, so that a single long one has work for every thread.
  static void run(const Problem& p, const Call<ScoresForward>& call) {
    constexpr std::int64_t kPartKeys = 64 * kTileKeys;
    const std::int64_t keys = p.indexer.ranges.keys;
    const std::int64_t parts = ceil_div(keys, kPartKeys);
    call.each(parts * p.indexer.rows, [&](ScoresForward& kernel, std::int64_t number) {
      const std::int64_t first = number % parts * kPartKeys;
      kernel.write_part(static_cast<int>(number / parts),
                        {static_cast<int>(first), static_cast<int>(min(first + kPartKeys, keys))});
    });
  }

 private:
  void write_part(int row, Range part) {
    const bool bad = p_.indexer.ranges.is_bad(row);
    const Range range = bad ? Range{} : p_.indexer.ranges.of(row);
    const Range inside{clamp(range.begin, part.begin, part.end),
                       clamp(range.end, part.begin, part.end)};
    if (p_.fills) {
      for (const Range outside : {Range{part.begin, inside.begin}, Range{inside.end, part.end}}) {
        for (int key = outside.begin; key < outside.end; ++key) {
          write(bad ? kNotANumber : -kInfinity, p_.scores, row, key);
        }
      }
    }
    if (inside.size() > 0) row_.load(row);
    for (Selection keys(inside); !keys.done(); keys.advance()) {
      row_.multiply(keys);
      for (int i = 0; i < keys.count(); ++i) {
        const float k_scale = checked_scale(read_or(1, p_.indexer.k_scales, keys[i]));
        write(row_.score(i) * k_scale, p_.scores, row, keys[i]);
      }
    }
  }

  const Problem& p_;
  IndexerRow<Real> row_;
};

template <class Real>
class ScoresGradients {
 public:
  using Problem = ScoresBackward;

  ScoresGradients(const Problem& p, Memory& memory)
      : p_(p), row_(p.indexer, memory.own, true), accumulator_(p.indexer, p.gradients, memory) {}

  static double multiplies(const Problem& p) {
    return 3 * score_multiplies(p.indexer, p.indexer.ranges.keys);
  }

  static void run(const Problem& p, const Call<ScoresGradients>& call) {
    call.differentiate(p.indexer.rows);
  }

  const auto& key_grads() const { return accumulator_.keys(); }

  void differentiate(int row, Pass pass) {
    const bool bad = p_.indexer.ranges.is_bad(row);
    const auto dscore = [&](int key) { return bad ? kNotANumber : read(p_.dscores, row, key); };
    // A row without a gradient may be padding, so nothing else of it is used.
    Range range = p_.indexer.ranges.of(row);
    int first = range.begin;
    while (first < range.end && dscore(first) == 0) ++first;
    if (first == range.end) range = {};
    const Selection selected(range, pass.share);
    if (!selected.done()) row_.load(row);
    accumulator_.add_row(row_, row, selected, bad, pass, [&](const Selection& keys, Real* dscores) {
      row_.multiply(keys);
      for (int i = 0; i < keys.count(); ++i) dscores[i] = dscore(keys[i]);
    });
  }

 private:
  const Problem& p_;
  IndexerRow<Real> row_;
  IndexerAccumulator<Real> accumulator_;
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
