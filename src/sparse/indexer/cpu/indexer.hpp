// The indexer's scores and their gradients.
#pragma once

#include "sparse/cpu/tiles.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

/// Of the scores of `slots` in each row.
inline double score_multiplies(const Indexer& p, int slots) {
  return (p.heads + 1.0) * p.rows * (slots + double{kTileKeys}) * kIndexSize;
}

/// One row of the indexer, and its products with a tile of keys.
template <class Real>
struct IndexerRow {
  using T = Tiles<Real, kIndexSize>;
  using Vector = typename Simd<Real>::Vector;

  const Indexer& p;
  typename T::Keys k;
  typename T::Heads q;
  typename T::PerHead weights;
  Real* products;

  IndexerRow(const Indexer& indexer, Carver& carver, bool backward)
      : p(indexer),
        k(carver, kIndexSize),
        q(carver, p.heads, kIndexSize, backward),
        weights(carver, p.heads),
        products(carver.array<Real>(std::int64_t{q.panels()} * kTileKeys * T::kLanes)) {}

  Vector* products_of(int panel) const {
    return reinterpret_cast<Vector*>(products) + std::int64_t{panel} * kTileKeys;
  }

  /// NaN stays.
  INSTRIDE_SIMD static Vector rectified(Vector x) { return x < 0 ? Vector{} : x; }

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
    for (int panel = 0; panel < q.panels(); ++panel) q.dot(panel, k, products_of(panel));
  }

  /// After `multiply`. Without the key's scale.
  INSTRIDE_ISA_TARGET Real score(int place) const {
    Vector sum{};
    for (int panel = 0; panel < q.panels(); ++panel) {
      // A lane without a head has the weight 0, but a NaN product with an infinite key.
      Vector terms = weights.panel(panel) * rectified(products_of(panel)[place]);
      for (int lane = p.heads - panel * T::kLanes; lane < T::kLanes; ++lane) terms[lane] = 0;
      sum += terms;
    }
    return T::sum_of_lanes(sum) * p.scale;
  }
};

/// Turns the gradients of a row's scores into those of the indexer.
template <class Real>
class IndexerSums {
  using T = Tiles<Real, kIndexSize>;
  using Vector = typename Simd<Real>::Vector;

 public:
  IndexerSums(const Indexer& p, const IndexerGradients& gradients, Memory& memory)
      : p_(p),
        gradients_(gradients),
        dq_(memory.own, p.heads, kIndexSize),
        dk_(memory, gradients.dk, p.ranges.keys, kIndexSize),
        dweights_(memory.own, p.heads) {}

  const typename T::KeySums& keys() const { return dk_; }

  void start_row(Pass pass) const {
    if (!pass.queries) return;
    dq_.clear();
    dweights_.fill(0);
  }

  /// Overwrites the row's products.
  INSTRIDE_ISA_TARGET void add_tile(const IndexerRow<Real>& row, const Selection& keys,
                                    const Real* dscores, Pass pass) const {
    for (int panel = 0; panel < row.q.panels(); ++panel) {
      Vector* u = row.products_of(panel);
      Vector dweight{};
      for (int i = 0; i < keys.count(); ++i) {
        const Real dscore = dscores[i] * p_.scale;
        dweight += dscore * row.rectified(u[i]);
        u[i] = dscore * (u[i] <= 0 ? Vector{} : row.weights.panel(panel));
      }
      if (pass.queries) {
        dweights_.panel(panel) += dweight;
        dq_.add(panel, row.k, u);
      }
      if (pass.keys) dk_.add(row.q, panel, row.k, u);
    }
    if (pass.keys) dk_.scatter(keys, row.k);
  }

  void finish_row(int row, Pass pass, bool bad) const {
    const Real factor = bad ? kNotANumber : 1;
    for (int head = 0; pass.queries && head < p_.heads; ++head) {
      dq_.write(gradients_.dq, row, head, factor);
      write(gradients_.dweights, row, head, 0, factor * dweights_[head]);
    }
  }

 private:
  const Indexer& p_;
  const IndexerGradients& gradients_;
  typename T::HeadSums dq_;
  typename T::KeySums dk_;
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
          write(p_.scores, row, 0, key, bad ? kNotANumber : -kInfinity);
        }
      }
    }
    if (inside.size() > 0) row_.load(row);
    for (Selection keys(inside); !keys.done(); keys.advance()) {
      row_.multiply(keys);
      for (int i = 0; i < keys.count(); ++i) {
        const float k_scale = checked_scale(read_or(1, p_.indexer.k_scales, keys[i]));
        write(p_.scores, row, 0, keys[i], row_.score(i) * k_scale);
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
      : p_(p), row_(p.indexer, memory.own, true), sums_(p.indexer, p.gradients, memory) {}

  static double multiplies(const Problem& p) {
    return 3 * score_multiplies(p.indexer, p.indexer.ranges.keys);
  }

  static void run(const Problem& p, const Call<ScoresGradients>& call) {
    call.differentiate(p.indexer.rows);
  }

  const auto& key_sums() const { return sums_.keys(); }

  void differentiate(int row, Pass pass) {
    const bool bad = p_.indexer.ranges.is_bad(row);
    const auto dscore = [&](int key) { return bad ? kNotANumber : read(p_.dscores, row, 0, key); };
    // A row without a gradient may be padding, so nothing else of it is used.
    Range range = p_.indexer.ranges.of(row);
    int first = range.begin;
    while (first < range.end && dscore(first) == 0) ++first;
    if (first == range.end) range = {};
    Selection keys(range, pass.share);
    if (!keys.done()) row_.load(row);
    sums_.start_row(pass);
    for (; !keys.done(); keys.advance()) {
      row_.multiply(keys);
      Real dscores[kTileKeys];
      for (int i = 0; i < keys.count(); ++i) dscores[i] = dscore(keys[i]);
      sums_.add_tile(row_, keys, dscores, pass);
    }
    sums_.finish_row(row, pass, bad);
  }

 private:
  const Problem& p_;
  IndexerRow<Real> row_;
  IndexerSums<Real> sums_;
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
