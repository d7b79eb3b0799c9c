// Sparse attention, forward and backward.
#pragma once

#include <cmath>
#include <utility>

#include "sparse/cpu/tiles.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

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
    Selection keys(p_.slots, row);
    const bool has_keys = !keys.done();
    for (; !keys.done(); keys.advance()) {
      kv_.load(p_.kv, keys);
      for (int panel = 0; panel < q_.panels(); ++panel) add_tile(panel);
    }
    for (int head = 0; head < p_.heads; ++head) {
      // Logits that are all -inf have no softmax, and must not pass for an empty row.
      const bool is_nan = keys.bad() || (has_keys && totals_[head] == 0);
      const double total = is_nan ? kNotANumber : totals_[head], maximum = maxima_[head];
      if (p_.lse.present()) write(p_.lse, row, head, 0, maximum + std::log(total));
      const double factor = total == 0 ? 0 : 1 / (total + std::exp(sink_of(p_, head) - maximum));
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
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;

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
        peaks_(memory.own, f_.heads),
        shifts_(memory.own, f_.heads),
        kept_(memory.own, f_.heads),
        deltas_(memory.own, f_.heads),
        dlse_(memory.own, f_.heads) {}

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
    for (int head = 0; pass.queries && head < f_.heads; ++head) {
      dq_.write(p_.dq, row, head, std::isnan(statistics(row, head).shift) ? kNotANumber : 1);
    }
  }

 private:
  /// Without the sink, a key has the probability exp((q . k - peak) * scale - shift).
  struct Statistics {
    Real peak = 0;
    Real shift = kInfinity;  ///< +inf for a head that has no gradient.
    Real kept = 0;           ///< The part of the probability that the sink leaves to the keys.
    Real delta = 0;          ///< out . dout
    Real dlse = 0, dsink = 0;
  };

  Statistics& statistics(int row, int head) const {
    return statistics_[std::int64_t{row} * f_.heads + head];
  }

  /// float32 results show the rounding of a smaller LSE.
  static bool is_huge(float lse) {
    return std::abs(lse) >= (std::is_same_v<Real, double> ? 32 : kHugeLse) && !std::isinf(lse);
  }

  void find_statistics(int row) {
    const bool bad = f_.slots.is_bad(row);
    bool renormalised = false;
    for (int head = 0; head < f_.heads; ++head) {
      const float lse = bad ? kNotANumber : read(f_.lse, row, head);
      const float sink = sink_of(f_, head), dlse = read_or(0, p_.dlse, row, head);
      Statistics& own = statistics(row, head) = {};
      if (std::isinf(lse) || (sink == kInfinity && dlse == 0 && !std::isnan(lse))) continue;
      own.shift = lse;
      if (is_huge(lse)) {
        if (!std::exchange(renormalised, true)) renormalise(row);
        own.peak = peaks_[head];
        own.shift = shifts_[head];
      }
      Real out[kValueSize], dout[kValueSize];
      read_line(f_.out, row, head, kValueSize, out);
      read_line(p_.dout, row, head, kValueSize, dout);
      double delta = 0;
      for (int i = 0; i < kValueSize; ++i) delta += double{out[i]} * dout[i];
      // Rounded as forward rounds a logit.
      const double top = static_cast<Real>(double{own.peak} * f_.scale);
      const double gap = sink - top - own.shift;
      own.kept = static_cast<Real>(1 / (1 + std::exp(gap)));
      own.delta = static_cast<Real>(delta);
      own.dlse = dlse;
      own.dsink = static_cast<Real>(-delta / (1 + std::exp(-gap)));
    }
  }

  /// Fills `peaks_` and `shifts_` from the logits, which keeps the log of their sum apart from the
  /// largest of them.
  INSTRIDE_ISA_TARGET void renormalise(int row) {
    const Real sign = f_.scale < 0 ? -1 : 1;
    Vector products[kTileKeys];
    q_.load(f_.q, row);
    peaks_.fill(-sign * kInfinity);
    shifts_.fill(0);
    for (const bool has_peaks : {false, true}) {
      for (Selection keys(f_.slots, row); !keys.done(); keys.advance()) {
        kv_.load(f_.kv, keys);
        for (int panel = 0; panel < q_.panels(); ++panel) {
          q_.dot(panel, kv_, products);
          Vector& peak = peaks_.panel(panel);
          for (int i = 0; i < kv_.count(); ++i) {
            if (has_peaks) {
              shifts_.panel(panel) += Math::exponential((products[i] - peak) * f_.scale);
            } else {
              peak = sign * Math::maximum(sign * products[i], sign * peak);
            }
          }
        }
      }
    }
    for (int head = 0; head < f_.heads; ++head) shifts_[head] = std::log(shifts_[head]);
  }

  void load(int row) const {
    for (int head = 0; head < q_.panels() * T::kLanes; ++head) {
      const Statistics own = head < f_.heads ? statistics(row, head) : Statistics{};
      peaks_[head] = own.peak;
      shifts_[head] = own.shift;
      kept_[head] = own.kept;
      deltas_[head] = own.delta;
      dlse_[head] = own.dlse;
    }
    q_.load(f_.q, row, &shifts_);
    dout_.load(p_.dout, row, &shifts_);
  }

  INSTRIDE_ISA_TARGET void add_tile(int panel, Pass pass) const {
    Vector weights[kTileKeys], dz[kTileKeys];
    q_.dot(panel, kv_, weights);
    dout_.dot(panel, kv_, dz);
    for (int i = 0; i < kv_.count(); ++i) {
      const Vector share =
          T::probability((weights[i] - peaks_.panel(panel)) * f_.scale, shifts_.panel(panel));
      weights[i] = share * kept_.panel(panel);
      dz[i] = (weights[i] * (dz[i] - deltas_.panel(panel)) + share * dlse_.panel(panel)) * f_.scale;
    }
    if (pass.queries) dq_.add(panel, kv_, dz);
    if (pass.keys) {
      dkv_.add(q_, panel, kv_, dz);
      dkv_.add(dout_, panel, kv_, weights);
    }
  }

  void write_dsink(int head) const {
    double sum = 0;
    for (int row = 0; row < f_.rows; ++row) sum += statistics(row, head).dsink;
    write(p_.dsinks, 0, head, 0, sum);
  }

  const Problem& p_;
  const Attention& f_;
  Statistics* statistics_;
  typename T::Keys kv_;
  typename T::Heads q_, dout_;
  typename T::HeadSums dq_;
  typename T::KeySums dkv_;
  typename T::PerHead peaks_, shifts_, kept_, deltas_, dlse_;
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
