// The three products that every kernel is made of, between one row's heads and a tile of its keys.
//
// A vector holds a panel of heads, one in each lane. A panel's products with a tile are a vector
// for each key. Kernels turn those into factors in place, and then add the keys times the factors
// to `HeadSums`, or the heads times the factors to `KeySums`.
#pragma once

#include <algorithm>

#include "sparse/cpu/call.hpp"
#include "sparse/cpu/lines.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

using simd::INSTRIDE_ISA::Simd;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// For keys of at most `kMostColumns`.
template <class Real, int kMostColumns>
struct Tiles {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;
  static constexpr int kLanes = Math::kLanes;

  static int panels_of(int heads) { return ceil_div(heads, kLanes); }

  /// A number for each head, in panels.
  class PerHead {
   public:
    PerHead(Carver& carver, int heads)
        : count_(panels_of(heads) * kLanes), data_(carver.array<Real>(count_)) {}

    void fill(Real value) const { std::fill_n(data_, count_, value); }
    Real& operator[](int head) const { return data_[head]; }
    Vector& panel(int index) const { return reinterpret_cast<Vector*>(data_)[index]; }

   private:
    int count_;
    Real* data_;
  };

  /// A tile of keys, gathered. Zeros fill it to whole blocks of the product, so that a key meets
  /// the same instructions wherever it lies.
  class Keys {
   public:
    static constexpr int kBlock = 12;
    /// An odd number of cache lines, so that a column spreads over all cache sets.
    static constexpr std::ptrdiff_t kPitch = kMostColumns + kCacheLine / sizeof(Real);
    static_assert(kTileKeys % kBlock == 0);

    Keys(Carver& carver, int columns)
        : columns_(columns), data_(carver.array<Real>(kTileKeys * kPitch)) {}

    INSTRIDE_ISA_TARGET void load(const Array& array, const Selection& selection) {
      count_ = selection.count();
      for (int i = 0; i < count_; ++i) {
        read_line(array, selection[i], 0, columns_, data_ + i * kPitch);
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
    /// Only with `adds_to_keys` can these be passed to `KeySums`.
    Heads(Carver& carver, int heads, int columns, bool adds_to_keys = false)
        : heads_(heads),
          columns_(columns),
          adds_to_keys_(adds_to_keys),
          by_column_(carver.array<Real>(offset(panels_of(heads)))),
          by_head_(carver.array<Real>(adds_to_keys ? offset(panels_of(heads)) : 0)) {}

    /// Heads past the last are 0, as are those whose entry in `shifts` is +inf.
    INSTRIDE_ISA_TARGET void load(const Array& array, int row,
                                  const PerHead* shifts = nullptr) const {
      Real line[kMostColumns];
      for (int head = 0; head < panels() * kLanes; ++head) {
        if (head < heads_ && (shifts == nullptr || (*shifts)[head] != kInfinity)) {
          read_line(array, row, head, columns_, line);
        } else {
          std::fill_n(line, columns_, Real{});
        }
        const std::int64_t panel = offset(head / kLanes);
        const int lane = head % kLanes;
        for (int i = 0; i < columns_; ++i) by_column_[panel + i * kLanes + lane] = line[i];
        for (int i = 0; adds_to_keys_ && i < columns_; i += kLanes) {
          std::copy_n(line + i, kLanes, by_head_ + panel + (i + lane) * kLanes);
        }
      }
    }

    /// Sums in chunks of columns, which rounds less than one long sum.
    INSTRIDE_ISA_TARGET void dot(int panel, const Keys& keys, Vector* products) const {
      constexpr int kChunk = 64;
      const auto* columns = reinterpret_cast<const Vector*>(by_column_ + offset(panel));
      for (int i = 0; i < columns_; i += kChunk) {
        Math::template multiply<1, Keys::kPitch, Keys::kBlock>(
            {keys.data() + i, 1, columns + i, products, i > 0 ? Math::kOnes : nullptr,
             keys.padded_count(), kChunk});
      }
    }

    int panels() const { return panels_of(heads_); }
    int heads_in(int panel) const { return min(heads_ - panel * kLanes, kLanes); }
    int columns() const { return columns_; }

    /// For each vector's worth of columns, a vector for each head.
    const Vector* by_head(int panel) const {
      return reinterpret_cast<const Vector*>(by_head_ + offset(panel));
    }

   private:
    std::int64_t offset(int panel) const { return std::int64_t{panel} * columns_ * kLanes; }

    int heads_, columns_;
    bool adds_to_keys_;
    Real *by_column_, *by_head_;
  };

  /// One row of a (T, H, D) output.
  class HeadSums {
   public:
    HeadSums(Carver& carver, int heads, int columns)
        : heads_(heads), columns_(columns), data_(carver.array<Real>(offset(panels_of(heads)))) {}

    void clear() const { std::fill_n(data_, offset(panels_of(heads_)), Real{}); }

    /// First multiplies the panel's sums by `*carry`.
    INSTRIDE_ISA_TARGET void add(int panel, const Keys& keys, const Vector* factors,
                                 const Vector* carry = Math::kOnes) const {
      Math::template multiply<1, 1>({keys.data(), Keys::kPitch, factors,
                                     reinterpret_cast<Vector*>(data_ + offset(panel)), carry,
                                     columns_, keys.count()});
    }

    INSTRIDE_ISA_TARGET void write(const Array& array, int row, int head, Real factor = 1) const {
      const Real* sums = data_ + offset(head / kLanes) + head % kLanes;
      Real line[kMostColumns];
      for (int i = 0; i < columns_; ++i) line[i] = sums[i * kLanes] * factor;
      write_line(array, row, head, columns_, line);
    }

   private:
    std::int64_t offset(int panel) const { return std::int64_t{panel} * columns_ * kLanes; }

    int heads_, columns_;
    Real* data_;
  };

  /// The gradient of all keys, and the terms that one tile is about to add to it.
  class KeySums {
   public:
    KeySums(Memory& memory, const Array& gradient, int keys, int columns)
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

    INSTRIDE_ISA_TARGET void add(const Heads& heads, int panel, const Keys& keys,
                                 const Vector* factors) const {
      for (int i = 0; i < heads.columns(); i += kLanes) {
        Math::template multiply<1, kLanes, Keys::kBlock>(
            {reinterpret_cast<const Real*>(factors), 1, heads.by_head(panel) + i, terms(i),
             Math::kOnes, keys.padded_count(), heads.heads_in(panel)});
      }
    }

    /// Moves the tile's terms into the sums.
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
        write_line(gradient_, static_cast<int>(key), 0, columns_, sums_ + key * columns_);
      }
    }

   private:
    Vector* terms(int column) const {
      return reinterpret_cast<Vector*>(terms_ + column * kTileKeys);
    }

    const Array& gradient_;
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
