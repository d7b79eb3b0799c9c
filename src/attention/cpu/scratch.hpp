// The memory that one thread of the `cpu` engine works in.
#pragma once

#include <cstddef>
#include <type_traits>

#include "attention/cpu/task.hpp"
#include "core/team.hpp"

namespace instride::attention::cpu {

/// A dot product is summed in chunks of this many columns, which rounds less than one long sum.
inline constexpr int kChunkColumns = 32;

constexpr int whole_chunks(int columns) { return ceil_div(columns, kChunkColumns) * kChunkColumns; }

/// Hands out consecutive buffers of float or double, as offsets from the start of a cache line.
template <class Real>
class Scratch {
 public:
  /// Query rows and keys held at once.
  static constexpr int kRows = std::is_same_v<Real, float> ? kMaxTaskRows : kMinTaskRows;
  static constexpr int kKeys = std::is_same_v<Real, float> ? kMaxTaskKeys : kTileKeys;

  constexpr std::size_t bytes() const { return sizeof(Real) * end_; }

 protected:
  constexpr std::ptrdiff_t take(std::ptrdiff_t rows, int columns) {
    end_ += rows * columns;
    return end_ - rows * columns;
  }

 private:
  std::ptrdiff_t end_ = 0;
};

template <class Real>
struct ForwardScratch : Scratch<Real> {
  using Scratch<Real>::kRows, Scratch<Real>::take;
  static constexpr int kLine = kCacheLine / sizeof(Real);

  int v_pitch;  ///< An odd number of cache lines, so that a column spreads over all cache sets.
  std::ptrdiff_t q, out, k, v, scores, gains;

  constexpr ForwardScratch(int head_size, int value_size)
      : v_pitch((ceil_div(value_size, kLine) | 1) * kLine),
        q(take(kRows, head_size)),
        out(take(kRows, value_size)),
        k(take(kTileKeys, whole_chunks(head_size))),
        v(take(kTileKeys, v_pitch)),
        scores(take(kTileKeys, kMinTaskRows)),
        gains(take(kTileKeys, kMinTaskRows)) {}
};

template <class Real>
struct BackwardScratch : Scratch<Real> {
  using Scratch<Real>::kRows, Scratch<Real>::kKeys, Scratch<Real>::take;

  std::ptrdiff_t dbias;  ///< Of doubles. It comes first, so both precisions find it in one place.
  std::ptrdiff_t q, dout, dq, q_rows, dout_rows;
  std::ptrdiff_t k, v, dk, dv;
  std::ptrdiff_t p, ds, softcap_derivatives, gains;

  constexpr BackwardScratch(int head_size, int value_size)
      : dbias(take(kBiasTaskKeys, kBiasTaskQueries * sizeof(double) / sizeof(Real))),
        q(take(kRows, head_size)),
        dout(take(kRows, value_size)),
        dq(take(kRows, head_size)),
        q_rows(take(kMinTaskRows, whole_chunks(head_size))),
        dout_rows(take(kMinTaskRows, whole_chunks(value_size))),
        k(take(kKeys, whole_chunks(head_size))),
        v(take(kKeys, whole_chunks(value_size))),
        dk(take(kKeys, whole_chunks(head_size))),
        dv(take(kKeys, whole_chunks(value_size))),
        p(take(kTileKeys, kMinTaskRows)),
        ds(take(kTileKeys, kMinTaskRows)),
        softcap_derivatives(take(kTileKeys, kMinTaskRows)),
        gains(take(kTileKeys, kMinTaskRows)) {}
};

/// Enough for either precision.
template <template <class> class Layout>
constexpr std::size_t scratch_bytes(int head_size, int value_size) {
  return max(Layout<float>(head_size, value_size).bytes(),
             Layout<double>(head_size, value_size).bytes());
}

}  // namespace instride::attention::cpu
