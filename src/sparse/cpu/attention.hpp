// Sparse attention, forward and backward.
#pragma once

#include <cmath>

#include "sparse/cpu/tiles.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

/// The part of a head's probability that its keys keep from its sink.
inline double kept_from_sink(double lse, double sink) { return 1 / (1 + std::exp(sink - lse)); }

inline float sink_of(const Attention& p, int head) { return read_or(-kInfinity, p.sinks, 0, head); }

/// Of the logits of `slots` in each row. Moving a head costs about as much as a tile of keys.
inline double logit_multiplies(const Attention& p, int slots) {
  return (p.heads + 1.0) * p.rows * (slots + double{kTileKeys}) * p.head_size;
}

template <class Real>
class Forward {
  using T = Tiles<Real, kMostHeadSize>;
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;

 public:
  using Problem = Attention;

  Forward(const Problem& p, Memory& memory)
      : p_(p),
        kv_(memory.own, p.head_size),
        q_(memory.own, p.heads, p.head_size),
        out_(memory.own, p.heads, kValueSize),
        maxima_(memory.own, p.heads),
        totals_(memory.own, p.heads) {}

  static double multiplies(const Problem& p) { return 2 * logit_multiplies(p, p.slots.count); }

  static void run(const Problem& p, const Call<Forward>& call) {
    call.each(p.rows, [](Forward& kernel, int row) { kernel.write_row(row); });
  }

 private:
  void write_row(int row) {
    q_.load(p_.q, row);
    out_.clear();
    maxima_.fill(std::numeric_limits<Real>::lowest());
    totals_.fill(0);
    for (Selection keys(p_.slots, row); !keys.done(); keys.advance()) {
      kv_.load(p_.kv, keys);
      for (int panel = 0; panel < q_.panels(); ++panel) add_tile(panel);
    }
    for (int head = 0; head < p_.heads; ++head) {
      const double total = totals_[head];
      const double lse = maxima_[head] + std::log(total);
      if (p_.lse.present()) write(p_.lse, row, head, 0, lse);
      const double factor = total == 0 ? 0 : kept_from_sink(lse, sink_of(p_, head)) / total;
      out_.write(p_.out, row, head, static_cast<Real>(factor));
    }
  }

  INSTRIDE_ISA_TARGET void add_tile(int panel) {
    Vector z[kTileKeys];
    q_.dot(panel, kv_, z);
    Vector maximum = maxima_.panel(panel);
    for (int i = 0; i < kv_.count(); ++i) {
      z[i] *= p_.scale;
      maximum = Math::maximum(z[i], maximum);
    }
    Vector total{};
    for (int i = 0; i < kv_.count(); ++i) {
      z[i] = Math::exponential(z[i] - maximum);
      total += z[i];
    }
    const Vector carry = Math::exponential(maxima_.panel(panel) - maximum);
    maxima_.panel(panel) = maximum;
    totals_.panel(panel) = totals_.panel(panel) * carry + total;
    out_.add(panel, kv_, z, &carry);
  }

  const Problem& p_;
  typename T::Keys kv_;
  typename T::Heads q_;
  typename T::HeadSums out_;
  typename T::PerHead maxima_, totals_;
};

template <class Real>
class Backward {
  using T = Tiles<Real, kMostHeadSize>;
  using Vector = typename Simd<Real>::Vector;

 public:
  using Problem = AttentionBackward;

  Backward(const Problem& p, Memory& memory)
      : p_(p),
        f_(p.forward),
        statistics_(memory.shared.array<Statistics>(std::int64_t{f_.rows} * f_.heads)),
        kv_(memory.own, f_.head_size),
        q_(memory.own, f_.heads, f_.head_size, true),
        dout_(memory.own, f_.heads, kValueSize, true),
        dq_(memory.own, f_.heads, f_.head_size),
        dkv_(memory, p.dkv, f_.slots.keys, f_.head_size),
        shifts_(memory.own, f_.heads),
        deltas_(memory.own, f_.heads) {}

  static double multiplies(const Problem& p) {
    return 5 * logit_multiplies(p.forward, p.forward.slots.count);
  }

  static void run(const Problem& p, const Call<Backward>& call) {
    call.each(p.forward.rows, [](Backward& kernel, int row) { kernel.find_statistics(row); });
    call.differentiate(p.forward.rows);
    if (p.dsinks.present()) {
      call.each(p.forward.heads, [](Backward& kernel, int head) { kernel.write_dsink(head); });
    }
  }

  const typename T::KeySums& key_sums() const { return dkv_; }

  void differentiate(int row, Pass pass) {
    Selection keys(f_.slots, row, pass.share);
    if (!keys.done()) load(row);
    if (pass.queries) dq_.clear();
    for (; !keys.done(); keys.advance()) {
      kv_.load(f_.kv, keys);
      for (int panel = 0; panel < q_.panels(); ++panel) add_tile(panel, pass);
      if (pass.keys) dkv_.scatter(keys, kv_);
    }
    for (int head = 0; pass.queries && head < f_.heads; ++head) dq_.write(p_.dq, row, head);
  }

 private:
  struct Statistics {
    Real shift;  ///< The lse with the sink. +inf where the keys have no probability.
    Real delta;  ///< out . dout, or 0 with such a shift.
  };

  Statistics& statistics(int row, int head) const {
    return statistics_[std::int64_t{row} * f_.heads + head];
  }

  void find_statistics(int row) const {
    for (int head = 0; head < f_.heads; ++head) {
      const double lse = read(f_.lse, row, head), sink = sink_of(f_, head);
      if (std::isinf(lse) || sink == kInfinity) {
        statistics(row, head) = {kInfinity, 0};
        continue;
      }
      Real out[kValueSize], dout[kValueSize];
      read_line(f_.out, row, head, kValueSize, out);
      read_line(p_.dout, row, head, kValueSize, dout);
      double delta = 0;
      for (int i = 0; i < kValueSize; ++i) delta += double{out[i]} * dout[i];
      const double shift = greater(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
      statistics(row, head) = {static_cast<Real>(shift), static_cast<Real>(delta)};
    }
  }

  void load(int row) const {
    shifts_.fill(kInfinity);
    deltas_.fill(0);
    for (int head = 0; head < f_.heads; ++head) {
      shifts_[head] = statistics(row, head).shift;
      deltas_[head] = statistics(row, head).delta;
    }
    q_.load(f_.q, row, &shifts_);
    dout_.load(p_.dout, row, &shifts_);
  }

  INSTRIDE_ISA_TARGET void add_tile(int panel, Pass pass) const {
    Vector weights[kTileKeys], dz[kTileKeys];
    q_.dot(panel, kv_, weights);
    dout_.dot(panel, kv_, dz);
    for (int i = 0; i < kv_.count(); ++i) {
      weights[i] = T::probability(weights[i] * f_.scale, shifts_.panel(panel));
      dz[i] = weights[i] * (dz[i] - deltas_.panel(panel)) * f_.scale;
    }
    if (pass.queries) dq_.add(panel, kv_, dz);
    if (pass.keys) {
      dkv_.add(q_, panel, kv_, dz);
      dkv_.add(dout_, panel, kv_, weights);
    }
  }

  void write_dsink(int head) const {
    const double sink = sink_of(f_, head);
    double sum = 0;
    for (int row = 0; row < f_.rows; ++row) {
      const auto [shift, delta] = statistics(row, head);
      if (shift == kInfinity) continue;
      sum -= delta / (1 + std::exp(read(f_.lse, row, head) - sink));
    }
    write(p_.dsinks, 0, head, 0, sum);
  }

  const Problem& p_;
  const Attention& f_;
  Statistics* statistics_;
  typename T::Keys kv_;
  typename T::Heads q_, dout_;
  typename T::HeadSums dq_;
  typename T::KeySums dkv_;
  typename T::PerHead shifts_, deltas_;
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
