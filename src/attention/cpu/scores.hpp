// What forward and backward share: loading queries and keys, and the logits between them.
//
// Each lane of a vector is one query row. A panel is two vectors of rows (one, for a short last
// panel) and holds its queries and scores transposed. So softmax needs no sum across lanes, and the
// GEMM multiplies scalars of K, untransposed, into vectors:
//
//   scores[key] = Σ K[key][column] · q[column]
//
// Only rows that take part are read.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "attention/cpu/scratch.hpp"
#include "core/elements.hpp"
#include "core/lse_merge.hpp"
#include "core/simd.hpp"

namespace instride::attention::cpu::INSTRIDE_ISA {

using simd::INSTRIDE_ISA::Simd;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr int kPanelVectors = 2;

/// An element of an E4M3 KV cache, without its scale.
struct E4m3 {
  std::uint8_t bits;

  /// `quant::E4M3::decode` with masks for branches, so that loops over it vectorise.
  explicit operator float() const {
    const std::int32_t magnitude = bits & 0x7f;
    const std::uint32_t is_subnormal = (magnitude - 8) >> 31;
    const std::uint32_t is_nan = (0x7e - magnitude) >> 31;
    const std::uint32_t normal = ((magnitude << 20) + ((127 - 7) << 23)) | (is_nan & 0x7fc00000U);
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
    return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                                ((bits & 0x80U) << 24));
  }
};

template <class T, class Real>
INSTRIDE_SIMD void convert(const T* __restrict from, std::int64_t stride, int count,
                           Real* __restrict to) {
  if (stride != 1) {
    for (int i = 0; i < count; ++i) to[i] = static_cast<float>(from[i * stride]);
    return;
  }
  // A fixed count becomes a few vector moves, where an open one would become a call to memcpy.
  for (; count >= kChunkColumns; count -= kChunkColumns) {
    for (int i = 0; i < kChunkColumns; ++i) *to++ = static_cast<float>(*from++);
  }
  for (int i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]);
}

/// Sets `count` elements of a result's row, from `first` on, to `value(i)`. `T` is the type of q.
template <class T, class Value>
INSTRIDE_SIMD void store_row(const Operand& result, int outer, int row, int head, int first,
                             int count, const Value& value) {
  const std::int64_t stride = result.stride[kColumn];
  if (result.is_float32()) {
    float* to = result.at<float>(outer, row, head) + first * stride;
    for (int i = 0; i < count; ++i) to[i * stride] = static_cast<float>(value(i));
  } else {
    T* to = result.at<T>(outer, row, head) + first * stride;
    for (int i = 0; i < count; ++i) to[i * stride] = T(static_cast<float>(value(i)));
  }
}

/// Tiles start at multiples of `kTileKeys`, so a panel meets the same ones in any task.
inline int tile_of(int key) { return key - key % kTileKeys; }

inline Range common(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

inline Range within(Range keys, int tile) { return common(keys, {tile, tile + kTileKeys}); }

/// A tile of k or v as [chunk][key][kChunkColumns].
template <class Real>
struct ChunkedTile {
  Real* data;
  int columns;

  /// The chunk that starts at `column`.
  Real* at(int key, std::ptrdiff_t column) const {
    return data + column * kTileKeys + std::ptrdiff_t{key % kTileKeys} * kChunkColumns;
  }
};

/// Works on one stack. `T` is the type of q, and `Real` that of the arithmetic.
template <class T, class Real>
class Logits {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;
  using Ints = typename Math::Ints;
  static constexpr int kLanes = Math::kLanes;

 public:
  static constexpr int kPanelRows = kPanelVectors * kLanes;
  static_assert(kMinTaskRows % kPanelRows == 0);

  /// One vector of rows. Lanes past the last row see no key.
  struct RowVector {
    Vector slope;     ///< ALiBi's.
    Ints facing;      ///< The key on the diagonal.
    Ints begin, end;  ///< The keys seen.
  };

  struct Panel {
    RowVector vectors[kPanelVectors];
    /// Each row's `DropoutStream`, one array a field so that a loop over rows vectorises.
    std::uint32_t query_salts[kPanelRows], key_salts[kPanelRows];
    int queries[kPanelRows];
    std::int64_t first;  ///< Among the stack's rows.
    int rows;
    int width;  ///< In vectors.
    Range seen_by_any, seen_by_all;
    Vector* q;  ///< [head_size][width]

    /// Between the columns of a transposed row.
    std::ptrdiff_t pitch() const { return std::ptrdiff_t{width} * kLanes; }
  };

  /// The online softmax of a panel's rows.
  struct Softmax {
    Vector row_max[kPanelVectors];  ///< The largest logit so far.
    Vector row_sum[kPanelVectors];  ///< The sum of e^(logit - row_max).

    INSTRIDE_SIMD void start() {
      for (Vector& x : row_max) x = Math::splat(-kInfinity);
      for (Vector& x : row_sum) x = Vector{};
    }

    /// A row's max and sum, with one more logit. The `a` is for what the row has accumulated.
    INSTRIDE_SIMD std::pair<LseMerge<double>, double> with_sink(int row, double sink) const {
      const auto merge = LseMerge<double>::of(row_max[row / kLanes][row % kLanes], sink);
      return {merge, row_sum[row / kLanes][row % kLanes] * merge.a + merge.b};
    }

    /// Turns logits into e^(logit - row_max). `carry` receives what earlier sums must shrink by.
    template <int kWidth>
    INSTRIDE_SIMD void update(std::ptrdiff_t keys, Vector* scores, Vector* carry) {
      Vector top[kWidth], base[kWidth], sum[kWidth];
      for (int w = 0; w < kWidth; ++w) top[w] = row_max[w];
      for (std::ptrdiff_t key = 0; key < keys; ++key) {
        for (int w = 0; w < kWidth; ++w) top[w] = Math::maximum(scores[key * kWidth + w], top[w]);
      }
      for (int w = 0; w < kWidth; ++w) {
        base[w] = top[w] == -kInfinity ? Vector{} : top[w];
        sum[w] = Vector{};
      }
      for (std::ptrdiff_t key = 0; key < keys; ++key) {
        for (int w = 0; w < kWidth; ++w) {
          const Vector p = Math::exponential(scores[key * kWidth + w] - base[w]);
          scores[key * kWidth + w] = p;
          sum[w] += p;
        }
      }
      for (int w = 0; w < kWidth; ++w) {
        carry[w] = Math::exponential(row_max[w] - base[w]);
        row_sum[w] = row_sum[w] * carry[w] + sum[w];
        row_max[w] = top[w];
      }
    }
  };

  Logits(const Problem& problem, const Stack& stack)
      : problem_(problem),
        stack_(stack),
        mask_(Mask::of(problem.window, stack.queries.length, stack.keys.length)) {
    // The scale's power of two goes into q, which is exact, so that q·k overflows only where the
    // logit does.
    if (problem.scale == 0) {
      q_scale_ = 0;
    } else if (std::abs(problem.scale) < 1) {
      q_scale_ = std::ldexp(1.0F, std::ilogb(problem.scale));
    }
    score_scale_ = q_scale_ == 0 ? 1 : problem.scale / q_scale_;
    score_scale_ *= problem.k_scale.of(stack.kv_head);
  }

  template <class Element>
  Element* row_of(const Operand& operand, Place at) const {
    return operand.at<Element>(stack_.queries.outer, at.query, at.head);
  }

  float head_value(const Operand& values, int head, float absent) const {
    if (values.data == nullptr) return absent;
    const std::int64_t index =
        stack_.sequence * values.stride[kBatch] + head * values.stride[kHead];
    return read_element(values.dtype, values.data, index);
  }

  Range seen_by(int query) const { return mask_.seen_by(problem_.window, query); }

  /// The keys that at least one of these rows sees.
  Range seen_by_any(std::int64_t first, std::int64_t rows) const {
    return mask_.seen_by_any(problem_.window, queries_of(first, rows));
  }

  /// `q` has room for `kPanelRows` queries.
  INSTRIDE_ISA_TARGET void start(Panel& panel, std::int64_t first, int rows, Real* q) const {
    panel = {};
    panel.first = first;
    panel.rows = rows;
    panel.width = ceil_div(rows, kLanes);
    panel.seen_by_any = seen_by_any(first, rows);
    panel.seen_by_all = mask_.seen_by_all(problem_.window, queries_of(first, rows));
    panel.q = zeroed(panel, q, problem_.head_size);

    for (int row = 0; row < rows; ++row) {
      const Place at = stack_.place(first + row);
      const Range seen = seen_by(at.query);
      RowVector& vector = panel.vectors[row / kLanes];
      const int lane = row % kLanes;
      vector.slope[lane] = head_value(problem_.alibi_slopes, at.head, 0);
      vector.facing[lane] = at.query + mask_.diagonal;
      vector.begin[lane] = seen.begin;
      vector.end[lane] = seen.end;
      if (problem_.dropout.on()) {
        const DropoutStream stream = problem_.dropout.stream(stack_.sequence, at.head);
        panel.query_salts[row] = stream.query_salt;
        panel.key_salts[row] = stream.key_salt;
        panel.queries[row] = at.query;
      }
      const T* from = row_of<const T>(problem_.q, at);
      for (int column = 0; column < problem_.head_size; ++column) {
        q[column * panel.pitch() + row] =
            static_cast<float>(from[column * problem_.q.stride[kColumn]]) * q_scale_;
      }
    }
  }

  /// `memory` as [columns][width], all 0.
  INSTRIDE_SIMD static Vector* zeroed(const Panel& panel, Real* memory, int columns) {
    auto* vectors = reinterpret_cast<Vector*>(memory);
    for (int i = 0; i < columns * panel.width; ++i) vectors[i] = Vector{};
    return vectors;
  }

  /// Stores `factor` times one row of `sums`, which is [columns][width].
  INSTRIDE_SIMD void store(const Panel& panel, int row, const Vector* sums, double factor,
                           const Operand& operand, int columns) const {
    const Real* from = reinterpret_cast<const Real*>(sums) + row;
    const Place at = stack_.place(panel.first + row);
    store_row<T>(operand, stack_.queries.outer, at.query, at.head, 0, columns,
                 [from, factor, pitch = panel.pitch()](int i) { return from[i * pitch] * factor; });
  }

  INSTRIDE_ISA_TARGET void clear(const Operand& operand, Place at, int columns) const {
    store_row<T>(operand, stack_.queries.outer, at.query, at.head, 0, columns,
                 [](int) { return 0; });
  }

  bool has_page(int key) const { return problem_.pages.place(stack_.keys.outer, key).exists(); }

  /// Rows of one head often lie pages apart, where the hardware does not fetch ahead.
  template <class Element>
  INSTRIDE_SIMD const Element* key_row(const Operand& operand, int key, int columns) const {
    constexpr int kAhead = 8;
    if (operand.stride[kColumn] == 1 && key + kAhead < stack_.keys.length &&
        has_page(key + kAhead)) {
      const auto* ahead = address_of<Element>(operand, key + kAhead);
      for (int column = 0; column < columns; column += kCacheLine / sizeof(Element)) {
        __builtin_prefetch(ahead + column);
      }
    }
    return address_of<Element>(operand, key);
  }

  template <class Element = T>
  INSTRIDE_SIMD void load(const Operand& operand, int key, ChunkedTile<Real> tile) const {
    const auto* row = key_row<Element>(operand, key, tile.columns);
    for (int column = 0; column < tile.columns; column += kChunkColumns) {
      convert(row + column * operand.stride[kColumn], operand.stride[kColumn],
              min(kChunkColumns, tile.columns - column), tile.at(key, column));
    }
  }

  /// Fills `dots`, [key][kWidth], with the dot products of loaded keys and `rows`,
  /// [column][kWidth].
  template <int kWidth>
  INSTRIDE_SIMD static void dot(ChunkedTile<Real> tile, Range keys, const Vector* rows,
                                Vector* dots) {
    for (int column = 0; column < tile.columns; column += kChunkColumns) {
      Math::template multiply<kWidth, kChunkColumns>({
          .a = tile.at(keys.begin, column),
          .a_step = 1,
          .b = rows + std::ptrdiff_t{column} * kWidth,
          .c = dots,
          .carry = column == 0 ? nullptr : Math::kOnes,
          .rows = keys.size(),
          .depth = min(kChunkColumns, tile.columns - column),
      });
    }
  }

  /// Fills `logits`, [key][kWidth]; hidden ones are -inf. Under a softcap `softcap_derivatives`, if
  /// given, receives its derivatives.
  template <int kWidth>
  INSTRIDE_ISA_TARGET void make_logits(const Panel& panel, ChunkedTile<Real> k, Range keys,
                                       Vector* logits,
                                       Vector* softcap_derivatives = nullptr) const {
    dot<kWidth>(k, keys, panel.q, logits);
    const int count = keys.size() * kWidth;
    if (const Real scale = score_scale_; scale != 1) {
      for (int i = 0; i < count; ++i) logits[i] *= scale;
    }
    if (const Real cap = problem_.softcap; cap != 0) {
      for (int i = 0; i < count; ++i) {
        const Vector tangent = Math::hyperbolic_tangent(logits[i] / cap);
        logits[i] = cap * tangent;
        if (softcap_derivatives != nullptr) softcap_derivatives[i] = 1.0F - tangent * tangent;
      }
    }
    if (problem_.alibi_slopes.present()) {
      for (int i = 0; i < count; ++i) {
        const RowVector& vector = panel.vectors[i % kWidth];
        const Ints distance = vector.facing - (keys.begin + i / kWidth);
        logits[i] -= vector.slope * Math::magnitude(__builtin_convertvector(distance, Vector));
      }
    }
    if (problem_.bias.present()) {
      auto* scalars = reinterpret_cast<Real*>(logits);
      if (problem_.bias.dtype == DType::boolean) {
        apply_bias<std::uint8_t>(panel, keys, scalars);
      } else if (problem_.bias.is_float32()) {
        apply_bias<float>(panel, keys, scalars);
      } else {
        apply_bias<T>(panel, keys, scalars);
      }
    }
    if (keys.begin < panel.seen_by_all.begin || keys.end > panel.seen_by_all.end) {
      for (int i = 0; i < count; ++i) {
        const RowVector& vector = panel.vectors[i % kWidth];
        const int key = keys.begin + i / kWidth;
        const auto seen = (vector.begin <= key) & (vector.end > key);
        logits[i] = seen ? logits[i] : Math::splat(-kInfinity);
      }
    }
  }

  /// Fills `gains`, [key][kWidth], with what dropout multiplies P by.
  template <int kWidth>
  INSTRIDE_ISA_TARGET void make_dropout_gains(const Panel& panel, Range keys, Vector* gains) const {
    const std::uint32_t threshold = problem_.dropout.threshold;
    const Real gain = problem_.dropout.gain;
    auto* to = reinterpret_cast<Real*>(gains);
    for (int key = keys.begin; key < keys.end; ++key) {
#pragma GCC unroll 1
      for (int row = 0; row < kWidth * kLanes; ++row) {
        const DropoutStream stream{panel.query_salts[row], panel.key_salts[row], threshold};
        *to++ = stream.keeps(panel.queries[row], key) ? gain : 0;
      }
    }
  }

 private:
  template <class Element>
  INSTRIDE_SIMD const Element* address_of(const Operand& operand, int key) const {
    const Pages::Place at = problem_.pages.place(stack_.keys.outer, key);
    return operand.at<const Element>(at.outer, at.row, stack_.kv_head);
  }

  Range queries_of(std::int64_t first, std::int64_t rows) const {
    return {stack_.place(first).query, stack_.place(first + rows - 1).query + 1};
  }

  template <class Element>
  INSTRIDE_ISA_TARGET void apply_bias(const Panel& panel, Range keys, Real* logits) const {
    const Bias bias = problem_.bias;
    const std::ptrdiff_t pitch = panel.pitch();
    for (int row = 0; row < panel.rows; ++row) {
      const Place at = stack_.place(panel.first + row);
      const Element* values = static_cast<const Element*>(bias.data) +
                              stack_.sequence * bias.stride[kBatch] + at.head * bias.stride[kHead] +
                              min(at.query, bias.last_query) * bias.stride[kQuery];
      for (int key = keys.begin; key < keys.end; ++key) {
        const Element value = values[min(key, bias.last_key) * bias.stride[kKey]];
        Real& logit = logits[(key - keys.begin) * pitch + row];
        if constexpr (std::is_same_v<Element, std::uint8_t>) {
          const Real choices[] = {-kInfinity, logit};  // A branch would be mispredicted.
          logit = choices[value != 0];
        } else {
          logit += static_cast<float>(value);
        }
      }
    }
  }

  const Problem& problem_;
  Stack stack_;
  Mask mask_;
  Real q_scale_ = 1, score_scale_ = 1;
};

}  // namespace instride::attention::cpu::INSTRIDE_ISA
