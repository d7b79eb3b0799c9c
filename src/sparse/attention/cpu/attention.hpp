// Sparse attention on the CPU: forward with an online softmax, and backward.
#pragma once

#include <cmath>
#include <utility>

#include "sparse/cpu/tiles.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

inline float sink_of(const Attention& p, int head) { return read_or(-kInfinity, p.sinks, head); }

/// Of the logits of `slots` in each row. Moving a head costs about as much as a tile of keys.
inline double logit_multiplies(const Attention& p, int slots) {
  return (p.heads + 1.0) * p.rows * (slots + double{kTileKeys}) * p.head_size;
}

template <class Real>
class Forward {
  using T = Tiles<Real, kMaxHeadSize>;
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
      for (int group = 0; group < q_.groups(); ++group) add_tile(group);
    }
    for (int head = 0; head < p_.heads; ++head) {
      // Logits that are all -inf have no softmax, and must not pass for an empty row.
      const bool is_nan = keys.bad() || (has_keys && totals_[head] == 0);
      const double total = is_nan ? kNotANumber : totals_[head], maximum = maxima_[head];
      if (p_.lse.present()) write(maximum + std::log(total), p_.lse, row, head);
      const double factor = total == 0 ? 0 : 1 / (total + std::exp(sink_of(p_, head) - maximum));
      out_.write(p_.out, row, head, static_cast<Real>(factor));
    }
  }

  INSTRIDE_ISA_TARGET void add_tile(int group) {
    Vector z[kTileKeys];
    q_.dot(group, kv_, z);
    Vector maximum = maxima_.group(group);
    for (int i = 0; i < kv_.count(); ++i) {
      z[i] *= p_.scale;
      maximum = Math::maximum(z[i], maximum);
    }
    Vector total{};
    for (int i = 0; i < kv_.count(); ++i) {
      z[i] = Math::exponential(z[i] - maximum);
      total += z[i];
    }
    const Vector carry = Math::exponential(maxima_.group(group) - maximum);
    maxima_.group(group) = maximum;
    totals_.group(group) = totals_.group(group) * carry + total;
    out_.add(group, kv_, z, &carry);
  }

  const Problem& p_;
  typename T::Keys kv_;
  typename T::Heads q_;
  typename T::RowAccumulator out_;
  typename T::PerHead maxima_, totals_;
};

template <class Real>
class Backward {
  using T = Tiles<Real, kMaxHeadSize>;
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;

 public:
  using Problem = AttentionBackward;

  Backward(const Problem& p, Memory& memory)
      : p_(p),
        f_(p.forward),
        lse_delta_(memory.shared.array<LseDelta>(std::int64_t{f_.rows} * f_.heads)),
        kv_(memory.own, f_.head_size),
        q_(memory.own, f_.heads, f_.head_size, true),
        dout_(memory.own, f_.heads, kValueSize, true),
        dq_(memory.own, f_.heads, f_.head_size),
        dkv_(memory, p.dkv, f_.slots.keys, f_.head_size),
        maxima_(memory.own, f_.heads),
        shifts_(memory.own, f_.heads),
        kept_(memory.own, f_.heads),
        deltas_(memory.own, f_.heads),
        dlse_(memory.own, f_.heads) {}

  static double multiplies(const Problem& p) {
    return 5 * logit_multiplies(p.forward, p.forward.slots.count);
  }

  static void run(const Problem& p, const Call<Backward>& call) {
    call.each(p.forward.rows, [](Backward& kernel, int row) { kernel.preprocess(row); });
    call.differentiate(p.forward.rows);
    if (p.dsinks.present()) {
      call.each(p.forward.heads, [](Backward& kernel, int head) { kernel.write_dsink(head); });
    }
  }

  const typename T::KeyGrads& key_grads() const { return dkv_; }

  void differentiate(int row, Pass pass) {
    Selection keys(f_.slots, row, pass.share);
    if (!keys.done()) load(row);
    if (pass.queries) dq_.clear();
    for (; !keys.done(); keys.advance()) {
      kv_.load(f_.kv, keys);
      for (int group = 0; group < q_.groups(); ++group) add_tile(group, pass);
      if (pass.keys) dkv_.scatter(keys, kv_);
    }
    for (int head = 0; pass.queries && head < f_.heads; ++head) {
      dq_.write(p_.dq, row, head, std::isnan(lse_delta(row, head).shift) ? kNotANumber : 1);
    }
  }

 private:
  /// Without the sink, a key has the probability exp((q . k - max_dot) * scale - shift).
  struct LseDelta {
    Real max_dot = 0;
    Real shift = kInfinity;  ///< +inf for a head that has no gradient.
    Real kept = 0;           ///< The part of the probability that the sink leaves to the keys.
    Real delta = 0;          ///< out . dout
    Real dlse = 0, dsink = 0;
  };

  LseDelta& lse_delta(int row, int head) const {
    return lse_delta_[std::int64_t{row} * f_.heads + head];
  }

  /// float32 results show the rounding of a smaller LSE.
  static bool is_huge(float lse) {
    return std::abs(lse) >= (std::is_same_v<Real, double> ? 32 : kHugeLse) && !std::isinf(lse);
  }

  void preprocess(int row) {
    const bool bad = f_.slots.is_bad(row);
    bool renormalised = false;
    for (int head = 0; head < f_.heads; ++head) {
      const float lse = bad ? kNotANumber : read(f_.lse, row, head);
      const float sink = sink_of(f_, head), dlse = read_or(0, p_.dlse, row, head);
      LseDelta& own = lse_delta(row, head) = {};
      if (std::isinf(lse) || (sink == kInfinity && dlse == 0 && !std::isnan(lse))) continue;
      own.shift = lse;
      if (is_huge(lse)) {
        if (!std::exchange(renormalised, true)) renormalise(row);
        own.max_dot = maxima_[head];
        own.shift = shifts_[head];
      }
      Real out[kValueSize], dout[kValueSize];
      read_line(line_of(f_.out, row, head), kValueSize, out);
      read_line(line_of(p_.dout, row, head), kValueSize, dout);
      double delta = 0;
      for (int i = 0; i < kValueSize; ++i) delta += double{out[i]} * dout[i];
      // Rounded as forward rounds a logit.
      const double top = static_cast<Real>(double{own.max_dot} * f_.scale);
      const double gap = sink - top - own.shift;
      own.kept = static_cast<Real>(1 / (1 + std::exp(gap)));
      own.delta = static_cast<Real>(delta);
      own.dlse = dlse;
      own.dsink = static_cast<Real>(-delta / (1 + std::exp(-gap)));
    }
  }

  /// Fills `maxima_` and `shifts_` from the logits, which keeps the log of their sum apart from the
  /// largest of them.
  INSTRIDE_ISA_TARGET void renormalise(int row) {
    const Real sign = f_.scale < 0 ? -1 : 1;
    Vector dots[kTileKeys];
    q_.load(f_.q, row);
    maxima_.fill(-sign * kInfinity);
    shifts_.fill(0);
    for (const bool has_maxima : {false, true}) {
      for (Selection keys(f_.slots, row); !keys.done(); keys.advance()) {
        kv_.load(f_.kv, keys);
        for (int group = 0; group < q_.groups(); ++group) {
          q_.dot(group, kv_, dots);
          Vector& max_dot = maxima_.group(group);
          for (int i = 0; i < kv_.count(); ++i) {
            if (has_maxima) {
              shifts_.group(group) += Math::exponential((dots[i] - max_dot) * f_.scale);
            } else {
              max_dot = sign * Math::maximum(sign * dots[i], sign * max_dot);
            }
          }
        }
      }
    }
    for (int head = 0; head < f_.heads; ++head) shifts_[head] = std::log(shifts_[head]);
  }

  void load(int row) const {
    for (int head = 0; head < q_.groups() * T::kLanes; ++head) {
      const LseDelta own = head < f_.heads ? lse_delta(row, head) : LseDelta{};
      maxima_[head] = own.max_dot;
      shifts_[head] = own.shift;
      kept_[head] = own.kept;
      deltas_[head] = own.delta;
      dlse_[head] = own.dlse;
    }
    q_.load(f_.q, row, &shifts_);
    dout_.load(p_.dout, row, &shifts_);
  }

  INSTRIDE_ISA_TARGET void add_tile(int group, Pass pass) const {
    Vector p[kTileKeys], ds[kTileKeys];  // First q . k and dP.
    q_.dot(group, kv_, p);
    dout_.dot(group, kv_, ds);
    for (int i = 0; i < kv_.count(); ++i) {
      const Vector share =
          T::probability((p[i] - maxima_.group(group)) * f_.scale, shifts_.group(group));
      p[i] = share * kept_.group(group);
      ds[i] = (p[i] * (ds[i] - deltas_.group(group)) + share * dlse_.group(group)) * f_.scale;
    }
    if (pass.queries) dq_.add(group, kv_, ds);
    if (pass.keys) {
      dkv_.add(q_, group, kv_, ds);
      dkv_.add(dout_, group, kv_, p);
    }
  }

  void write_dsink(int head) const {
    double sum = 0;
    for (int row = 0; row < f_.rows; ++row) sum += lse_delta(row, head).dsink;
    write(sum, p_.dsinks, head);
  }

  const Problem& p_;
  const Attention& f_;
  LseDelta* lse_delta_;
  typename T::Keys kv_;
  typename T::Heads q_, dout_;
  typename T::RowAccumulator dq_;
  typename T::KeyGrads dkv_;
  typename T::PerHead maxima_, shifts_, kept_, deltas_, dlse_;
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
