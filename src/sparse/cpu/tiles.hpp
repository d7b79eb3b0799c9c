// The three GEMMs that every kernel is made of, between one row's heads and a tile of its keys.
//
// A vector holds a group of heads, one in each SIMD lane, so q . k of a group and a tile is a
// vector for each key. Kernels turn those into coefficients (P or dS) in place, and then add the
// keys times the coefficients to a `RowAccumulator`, or the heads times the coefficients to
// `KeyGrads`.
#pragma once

#include <algorithm>

#include "sparse/cpu/call.hpp"
#include "sparse/cpu/lines.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

using simd::INSTRIDE_ISA::Simd;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// For keys of at most `kMaxColumns`.
template <class Real, int kMaxColumns>
struct Tiles {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;
  static constexpr int kLanes = Math::kLanes;

  static int groups_of(int heads) { return ceil_div(heads, kLanes); }

  /// A number for each head, in groups.
  class PerHead {
   public:
    PerHead(Carver& carver, int heads)
        : count_(groups_of(heads) * kLanes), data_(carver.array<Real>(count_)) {}

    void fill(Real value) const { std::fill_n(data_, count_, value); }
    Real& operator[](int head) const { return data_[head]; }
    Vector& group(int index) const { return reinterpret_cast<Vector*>(data_)[index]; }

   private:
    int count_;
    Real* data_;
  };

  /// A tile of keys, gathered. Zeros fill it to whole blocks of the GEMM, so that a key meets
  /// the same instructions wherever it lies.
  class Keys {
   public:
    static constexpr int kBlock = 12;
    /// An odd number of cache lines, so that a column spreads over all cache sets.
    static constexpr std::ptrdiff_t kPitch = kMaxColumns + kCacheLine / sizeof(Real);
    static_assert(kTileKeys % kBlock == 0);

    Keys(Carver& carver, int columns)
        : columns_(columns), data_(carver.array<Real>(kTileKeys * kPitch)) {}

    INSTRIDE_ISA_TARGET void load(const Strided<2>& view, const Selection& selection) {
      count_ = selection.count();
      for (int i = 0; i < count_; ++i) {
        read_line(line_of(view, selection[i]), columns_, data_ + i * kPitch);
      }
      std::fill(data_ + count_ * kPitch, data_ + padded_count() * kPitch, Real{});
    }

    const Real* data() const { return data_; }
    int count() const { return count_; }
    int padded_count() const { return ceil_div(count_, kBlock) * kBlock; }

   private:
    int columns_, count_ = 0;
    Real* data_;
  };

  /// One row of a (T, H, D) input.
  class Heads {
   public:
    /// Only with `adds_to_keys` can these be passed to `KeyGrads`.
    Heads(Carver& carver, int heads, int columns, bool adds_to_keys = false)
        : heads_(heads),
          columns_(columns),
          adds_to_keys_(adds_to_keys),
          by_column_(carver.array<Real>(offset(groups_of(heads)))),
          by_head_(carver.array<Real>(adds_to_keys ? offset(groups_of(heads)) : 0)) {}

    /// Heads past the last are 0, as are those whose entry in `shifts` is +inf.
    INSTRIDE_ISA_TARGET void load(const Strided<3>& view, int row,
                                  const PerHead* shifts = nullptr) const {
      Real line[kMaxColumns];
      for (int head = 0; head < groups() * kLanes; ++head) {
        if (head < heads_ && (shifts == nullptr || (*shifts)[head] != kInfinity)) {
          read_line(line_of(view, row, head), columns_, line);
        } else {
          std::fill_n(line, columns_, Real{});
        }
        const std::int64_t group = offset(head / kLanes);
        const int lane = head % kLanes;
        for (int i = 0; i < columns_; ++i) by_column_[group + i * kLanes + lane] = line[i];
        for (int i = 0; adds_to_keys_ && i < columns_; i += kLanes) {
          std::copy_n(line + i, kLanes, by_head_ + group + (i + lane) * kLanes);
        }
      }
    }

    /// Sums in chunks of columns, which rounds less than one long sum.
    INSTRIDE_ISA_TARGET void dot(int group, const Keys& keys, Vector* dots) const {
      constexpr int kChunk = 64;
      const auto* columns = reinterpret_cast<const Vector*>(by_column_ + offset(group));
      for (int i = 0; i < columns_; i += kChunk) {
        Math::template multiply<1, Keys::kPitch, Keys::kBlock>({keys.data() + i, 1, columns + i,
                                                                dots, i > 0 ? Math::kOnes : nullptr,
                                                                keys.padded_count(), kChunk});
      }
    }

    int groups() const { return groups_of(heads_); }
    int heads_in(int group) const { return min(heads_ - group * kLanes, kLanes); }
    int columns() const { return columns_; }

    /// For each vector's worth of columns, a vector for each head.
    const Vector* by_head(int group) const {
      return reinterpret_cast<const Vector*>(by_head_ + offset(group));
    }

   private:
    std::int64_t offset(int group) const { return std::int64_t{group} * columns_ * kLanes; }

    int heads_, columns_;
    bool adds_to_keys_;
    Real *by_column_, *by_head_;
  };

  /// One row of a (T, H, D) output.
  class RowAccumulator {
   public:
    RowAccumulator(Carver& carver, int heads, int columns)
        : heads_(heads), columns_(columns), data_(carver.array<Real>(offset(groups_of(heads)))) {}

    void clear() const { std::fill_n(data_, offset(groups_of(heads_)), Real{}); }

    /// First multiplies the group's accumulators by `*carry`.
    INSTRIDE_ISA_TARGET void add(int group, const Keys& keys, const Vector* coefficients,
                                 const Vector* carry = Math::kOnes) const {
      Math::template multiply<1, 1>({keys.data(), Keys::kPitch, coefficients,
                                     reinterpret_cast<Vector*>(data_ + offset(group)), carry,
                                     columns_, keys.count()});
    }

    INSTRIDE_ISA_TARGET void write(const Strided<3>& view, int row, int head,
                                   Real factor = 1) const {
      const Real* sums = data_ + offset(head / kLanes) + head % kLanes;
      Real line[kMaxColumns];
      for (int i = 0; i < columns_; ++i) line[i] = sums[i * kLanes] * factor;
      write_line(line_of(view, row, head), columns_, line);
    }

   private:
    std::int64_t offset(int group) const { return std::int64_t{group} * columns_ * kLanes; }

    int heads_, columns_;
    Real* data_;
  };

  /// The gradient of all keys, and the terms that one tile is about to add to it.
  class KeyGrads {
   public:
    KeyGrads(Memory& memory, const Strided<2>& gradient, int keys, int columns)
        : gradient_(gradient),
          keys_(keys),
          columns_(columns),
          sums_(memory.shared.array<Real>(std::int64_t{keys} * columns)),
          terms_(memory.own.array<Real>(kTileKeys * columns)) {}

    void clear(Share share) const {
      std::fill_n(terms_, kTileKeys * columns_, Real{});
      for (std::int64_t key = share.part; key < keys_; key += share.parts) {
        std::fill_n(sums_ + key * columns_, columns_, Real{});
      }
    }

    INSTRIDE_ISA_TARGET void add(const Heads& heads, int group, const Keys& keys,
                                 const Vector* coefficients) const {
      for (int i = 0; i < heads.columns(); i += kLanes) {
        Math::template multiply<1, kLanes, Keys::kBlock>(
            {reinterpret_cast<const Real*>(coefficients), 1, heads.by_head(group) + i, terms(i),
             Math::kOnes, keys.padded_count(), heads.heads_in(group)});
      }
    }

    /// Moves the tile's terms into the accumulators.
    INSTRIDE_ISA_TARGET void scatter(const Selection& selection, const Keys& keys) const {
      for (int place = 0; place < keys.count(); ++place) {
        auto* sums = reinterpret_cast<Vector*>(sums_ + std::int64_t{selection[place]} * columns_);
        for (int i = 0; i < columns_; i += kLanes) *sums++ += terms(i)[place];
      }
      for (int i = 0; i < columns_; i += kLanes) {
        std::fill_n(terms_ + i * kTileKeys, keys.padded_count() * kLanes, Real{});
      }
    }

    void write(Share share) const {
      for (std::int64_t key = share.part; key < keys_; key += share.parts) {
        write_line(line_of(gradient_, key), columns_, sums_ + key * columns_);
      }
    }

   private:
    Vector* terms(int column) const {
      return reinterpret_cast<Vector*>(terms_ + column * kTileKeys);
    }

    const Strided<2>& gradient_;
    int keys_, columns_;
    Real *sums_, *terms_;
  };

  /// Rounding could push a recomputed probability past 1, and on to infinity. A `shift` of +inf
  /// gives 0.
  INSTRIDE_SIMD static Vector probability(Vector logit, Vector shift) {
    const Vector exponent = logit - shift;
    return shift == kInfinity ? Vector{} : Math::exponential(exponent > 0 ? Vector{} : exponent);
  }

  INSTRIDE_SIMD static Real sum_of_lanes(Vector x) {
    Real sum = 0;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
    return sum;
  }
};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
