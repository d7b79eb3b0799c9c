// The `cpu` engine's kernel: online softmax over one task.
//
// Each lane of a vector is one query row. A panel is two vectors of rows (one, for a short last
// panel) and holds its queries, scores and output transposed. So softmax needs no sum across
// lanes, and both products multiply scalars of K or V, untransposed, into vectors:
//
//   scores[key] = Σ K[key][column] · q[column]        out[column] += Σ V[key][column] · P[key]
//
// Each tile of keys is converted once and used by all the task's panels. Only rows of q,
// k and v that take part are read.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "attention/cpu/simd.hpp"
#include "attention/cpu/task.hpp"
#include "core/half.hpp"

namespace instride::attention::cpu::INSTRIDE_ISA {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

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

/// `T` is the type of q, k, v and out, and `Real` that of the arithmetic.
template <class T, class Real>
class TaskRunner {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;
  using Ints = typename Math::Ints;

  static constexpr int kLanes = Math::kLanes;
  static constexpr int kPanelVectors = 2;
  static constexpr int kPanelRows = kPanelVectors * kLanes;
  static_assert(kMinTaskRows % kPanelRows == 0);

  /// The state of one vector of rows. Lanes past the last row see no key.
  struct RowVector {
    Vector peak;      ///< The largest logit so far.
    Vector total;     ///< The sum of e^(logit - peak).
    Vector slope;     ///< ALiBi's.
    Ints facing;      ///< The key on the diagonal.
    Ints begin, end;  ///< The keys seen.
  };

  struct Panel {
    RowVector vectors[kPanelVectors];
    int first, rows;  ///< Among the task's rows.
    int width;        ///< In vectors.
    Range seen_by_any, seen_by_all;
    Vector* q;    ///< [head_size][width]
    Vector* out;  ///< [value_size][width], not yet divided by `total`.
  };

 public:
  INSTRIDE_SIMD TaskRunner(const Problem& problem, const Task& task, void* scratch)
      : problem_(problem),
        task_(task),
        mask_(Mask::of(problem.window, task.queries.length, task.keys.length)),
        group_(problem.heads / problem.kv_heads),
        layout_(problem.head_size, problem.value_size),
        scratch_(static_cast<Real*>(scratch)) {
    // The scale's power of two goes into q, which is exact, so that q·k overflows only where the
    // logit does.
    if (problem.scale == 0) {
      q_scale_ = 0;
    } else if (std::abs(problem.scale) < 1) {
      q_scale_ = std::ldexp(1.0F, std::ilogb(problem.scale));
    }
    score_scale_ = q_scale_ == 0 ? 1 : problem.scale / q_scale_;
  }

  INSTRIDE_ISA_TARGET void run() const {
    const std::int64_t remaining = std::int64_t{task_.queries.length} * group_ - task_.first_row;
    const int used = static_cast<int>(clamped<std::int64_t>(remaining, 0, task_.rows));
    for (int row = used; row < task_.rows; ++row) clear(place(row), -kInfinity);
    if (used == 0) return;

    Panel panels[Scratch<Real>::kRows / kPanelRows];
    const int count = ceil_div(used, kPanelRows);
    for (int i = 0; i < count; ++i) {
      start(panels[i], i * kPanelRows, lesser(kPanelRows, used - i * kPanelRows));
    }
    // Tiles start at multiples of kTileKeys, so a panel meets the same ones in any task.
    const Range keys{panels[0].seen_by_any.begin, panels[count - 1].seen_by_any.end};
    for (int tile = keys.begin - keys.begin % kTileKeys; tile < keys.end; tile += kTileKeys) {
      load(within(keys, tile));
      for (int i = 0; i < count; ++i) {
        const Range seen = within(panels[i].seen_by_any, tile);
        if (seen.size() <= 0) continue;
        if (panels[i].width == 1) {
          absorb<1>(panels[i], seen);
        } else {
          absorb<kPanelVectors>(panels[i], seen);
        }
      }
    }
    for (int i = 0; i < count; ++i) finish(panels[i]);
  }

 private:
  struct Place {
    int query, head;
  };

  Place place(int row) const {
    const std::int64_t stacked = task_.first_row + row;
    return {static_cast<int>(stacked / group_),
            task_.kv_head * group_ + static_cast<int>(stacked % group_)};
  }

  template <class Element>
  Element* row_of(const Operand& operand, Place at) const {
    return operand.at<Element>(task_.queries.outer, at.query, at.head);
  }

  static Range within(Range keys, int tile) {
    return {greater(keys.begin, tile), lesser(keys.end, tile + kTileKeys)};
  }

  float head_value(const HeadValues& values, int head, float absent) const {
    if (values.data == nullptr) return absent;
    const std::int64_t index = task_.sequence * values.batch + head * values.head;
    return values.is_float32 ? static_cast<const float*>(values.data)[index]
                             : static_cast<float>(static_cast<const T*>(values.data)[index]);
  }

  /// The chunk of a loaded key that starts at `column`. The tile is [chunk][key][kChunkColumns].
  Real* loaded_k(int key, std::ptrdiff_t column) const {
    return scratch_ + layout_.k + column * kTileKeys +
           std::ptrdiff_t{key % kTileKeys} * kChunkColumns;
  }

  Real* loaded_v(int key) const {
    return scratch_ + layout_.v + std::ptrdiff_t{key % kTileKeys} * layout_.v_pitch;
  }

  INSTRIDE_ISA_TARGET void start(Panel& panel, int first, int rows) const {
    const Range queries{place(first).query, place(first + rows - 1).query + 1};
    panel = {
        .vectors = {},
        .first = first,
        .rows = rows,
        .width = ceil_div(rows, kLanes),
        .seen_by_any = mask_.seen_by_any(problem_.window, queries),
        .seen_by_all = mask_.seen_by_all(problem_.window, queries),
        .q = reinterpret_cast<Vector*>(scratch_ + std::ptrdiff_t{first} * problem_.head_size),
        .out = reinterpret_cast<Vector*>(scratch_ + layout_.out +
                                         std::ptrdiff_t{first} * problem_.value_size),
    };
    for (RowVector& vector : panel.vectors) vector.peak = Math::splat(-kInfinity);
    for (int i = 0; i < problem_.head_size * panel.width; ++i) panel.q[i] = Vector{};
    for (int i = 0; i < problem_.value_size * panel.width; ++i) panel.out[i] = Vector{};

    const std::ptrdiff_t pitch = std::ptrdiff_t{panel.width} * kLanes;
    for (int row = 0; row < rows; ++row) {
      const Place at = place(first + row);
      const Range seen = mask_.seen_by(problem_.window, at.query);
      RowVector& vector = panel.vectors[row / kLanes];
      const int lane = row % kLanes;
      vector.slope[lane] = head_value(problem_.alibi_slopes, at.head, 0);
      vector.facing[lane] = at.query + mask_.diagonal;
      vector.begin[lane] = seen.begin;
      vector.end[lane] = seen.end;
      const T* from = row_of<const T>(problem_.q, at);
      Real* to = reinterpret_cast<Real*>(panel.q) + row;
      for (int column = 0; column < problem_.head_size; ++column) {
        to[column * pitch] = static_cast<float>(from[column * problem_.q.column]) * q_scale_;
      }
    }
  }

  /// Rows of one head often lie pages apart, where the hardware does not fetch ahead.
  INSTRIDE_SIMD const T* key_row(const Operand& operand, int key, int columns) const {
    constexpr int kAhead = 8;
    const T* row = operand.at<const T>(task_.keys.outer, key, task_.kv_head);
    if (operand.column == 1 && key + kAhead < task_.keys.length) {
      for (int column = 0; column < columns; column += kCacheLine / sizeof(T)) {
        __builtin_prefetch(row + kAhead * operand.row + column);
      }
    }
    return row;
  }

  INSTRIDE_ISA_TARGET void load(Range keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      const T* k = key_row(problem_.k, key, problem_.head_size);
      for (int column = 0; column < problem_.head_size; column += kChunkColumns) {
        convert(k + column * problem_.k.column, problem_.k.column,
                lesser(kChunkColumns, problem_.head_size - column), loaded_k(key, column));
      }
      convert(key_row(problem_.v, key, problem_.value_size), problem_.v.column, problem_.value_size,
              loaded_v(key));
    }
  }

  /// Adds loaded keys to a panel's sums.
  template <int kWidth>
  INSTRIDE_ISA_TARGET void absorb(Panel& panel, Range keys) const {
    auto* scores = reinterpret_cast<Vector*>(scratch_ + layout_.scores);  // [key][kWidth]
    Vector carry[kWidth];
    for (Vector& factor : carry) factor = Math::splat(1);
    for (int column = 0; column < problem_.head_size; column += kChunkColumns) {
      Math::template multiply<kWidth, kChunkColumns>({
          .a = loaded_k(keys.begin, column),
          .a_step = 1,
          .b = panel.q + std::ptrdiff_t{column} * kWidth,
          .c = scores,
          .carry = column == 0 ? nullptr : carry,
          .rows = keys.size(),
          .depth = lesser(kChunkColumns, problem_.head_size - column),
      });
    }
    make_logits<kWidth>(panel, keys, scores);
    make_weights<kWidth>(panel, keys.size(), scores, carry);
    Math::template multiply<kWidth, 1>({
        .a = loaded_v(keys.begin),
        .a_step = layout_.v_pitch,
        .b = scores,
        .c = panel.out,
        .carry = carry,
        .rows = problem_.value_size,
        .depth = keys.size(),
    });
  }

  template <int kWidth>
  INSTRIDE_SIMD void make_logits(const Panel& panel, Range keys, Vector* scores) const {
    const int count = keys.size() * kWidth;
    if (const Real scale = score_scale_; scale != 1) {
      for (int i = 0; i < count; ++i) scores[i] *= scale;
    }
    if (const Real cap = problem_.softcap; cap != 0) {
      for (int i = 0; i < count; ++i) scores[i] = cap * Math::hyperbolic_tangent(scores[i] / cap);
    }
    if (problem_.alibi_slopes.data != nullptr) {
      for (int i = 0; i < count; ++i) {
        const RowVector& vector = panel.vectors[i % kWidth];
        const Ints distance = vector.facing - (keys.begin + i / kWidth);
        scores[i] -= vector.slope * Math::magnitude(__builtin_convertvector(distance, Vector));
      }
    }
    if (problem_.bias.data != nullptr) {
      auto* logits = reinterpret_cast<Real*>(scores);
      if (problem_.bias.dtype == DType::boolean) {
        apply_bias<std::uint8_t>(panel, keys, logits);
      } else if (problem_.bias.dtype == DType::float32) {
        apply_bias<float>(panel, keys, logits);
      } else {
        apply_bias<T>(panel, keys, logits);
      }
    }
    if (keys.begin < panel.seen_by_all.begin || keys.end > panel.seen_by_all.end) {
      for (int i = 0; i < count; ++i) {
        const RowVector& vector = panel.vectors[i % kWidth];
        const int key = keys.begin + i / kWidth;
        const auto seen = (vector.begin <= key) & (vector.end > key);
        scores[i] = seen ? scores[i] : Math::splat(-kInfinity);
      }
    }
  }

  template <class Element>
  INSTRIDE_ISA_TARGET void apply_bias(const Panel& panel, Range keys, Real* logits) const {
    const Bias bias = problem_.bias;
    const std::ptrdiff_t pitch = std::ptrdiff_t{panel.width} * kLanes;
    for (int row = 0; row < panel.rows; ++row) {
      const Place at = place(panel.first + row);
      const Element* values = static_cast<const Element*>(bias.data) + task_.sequence * bias.batch +
                              at.head * bias.head + lesser(at.query, bias.last_query) * bias.query;
      for (int key = keys.begin; key < keys.end; ++key) {
        const Element value = values[lesser(key, bias.last_key) * bias.key];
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

  /// Turns logits into e^(logit - peak). `carry` receives what earlier sums must shrink by.
  template <int kWidth>
  INSTRIDE_SIMD static void make_weights(Panel& panel, std::ptrdiff_t keys, Vector* scores,
                                         Vector* carry) {
    Vector peak[kWidth], base[kWidth], total[kWidth];
    for (int w = 0; w < kWidth; ++w) peak[w] = panel.vectors[w].peak;
    for (std::ptrdiff_t key = 0; key < keys; ++key) {
      for (int w = 0; w < kWidth; ++w) peak[w] = Math::maximum(scores[key * kWidth + w], peak[w]);
    }
    for (int w = 0; w < kWidth; ++w) {
      base[w] = peak[w] == -kInfinity ? Vector{} : peak[w];
      total[w] = Vector{};
    }
    for (std::ptrdiff_t key = 0; key < keys; ++key) {
      for (int w = 0; w < kWidth; ++w) {
        const Vector weight = Math::exponential(scores[key * kWidth + w] - base[w]);
        scores[key * kWidth + w] = weight;
        total[w] += weight;
      }
    }
    for (int w = 0; w < kWidth; ++w) {
      RowVector& vector = panel.vectors[w];
      carry[w] = Math::exponential(vector.peak - base[w]);
      vector.total = vector.total * carry[w] + total[w];
      vector.peak = peak[w];
    }
  }

  INSTRIDE_ISA_TARGET void finish(const Panel& panel) const {
    const std::ptrdiff_t pitch = std::ptrdiff_t{panel.width} * kLanes;
    for (int row = 0; row < panel.rows; ++row) {
      const Place at = place(panel.first + row);
      const float sink = head_value(problem_.sinks, at.head, -kInfinity);
      const double peak = panel.vectors[row / kLanes].peak[row % kLanes];
      double total = panel.vectors[row / kLanes].total[row % kLanes];
      if (total == 0 || sink == kInfinity) {
        clear(at, sink);
        continue;
      }
      const double top = greater<double>(peak, sink);
      double factor = 1;
      if (sink != -kInfinity) {
        factor = std::exp(peak - top);
        total = total * factor + std::exp(sink - top);
      }
      factor /= total;
      const Real* from = reinterpret_cast<const Real*>(panel.out) + row;
      T* to = row_of<T>(problem_.out, at);
      for (int column = 0; column < problem_.value_size; ++column) {
        to[column * problem_.out.column] = T(static_cast<float>(from[column * pitch] * factor));
      }
      if (problem_.lse.data != nullptr) {
        *row_of<float>(problem_.lse, at) = static_cast<float>(top + std::log(total));
      }
    }
  }

  /// Writes a row that gives no key any weight.
  void clear(Place at, float lse) const {
    T* to = row_of<T>(problem_.out, at);
    for (int column = 0; column < problem_.value_size; ++column) {
      to[column * problem_.out.column] = T(0.0F);
    }
    if (problem_.lse.data != nullptr) *row_of<float>(problem_.lse, at) = lse;
  }

  const Problem& problem_;
  const Task& task_;
  Mask mask_;
  int group_;
  Scratch<Real> layout_;
  Real* scratch_;
  Real q_scale_ = 1, score_scale_ = 1;
};

template <class T, class Real>
INSTRIDE_ISA_TARGET void run_task(const Problem& problem, Task task, void* scratch) {
  for (int remaining = task.rows; remaining > 0; remaining -= task.rows) {
    task.rows = lesser(remaining, Scratch<Real>::kRows);
    TaskRunner<T, Real>(problem, task, scratch).run();
    task.first_row += task.rows;
  }
}

/// With few scores that matter, chance decides the largest rounding error, and float32 arithmetic
/// on float32 inputs sometimes exceeds twice that of the plain formula. Such sequences use double.
inline bool is_small(const Problem& problem, const Task& task) {
  constexpr int kKeysThatMatter = 256;
  constexpr std::int64_t kFewScores = 1 << 13;
  const std::int64_t rows = std::int64_t{task.queries.length} * problem.heads;
  return rows < kFewScores && rows * lesser(task.keys.length, kKeysThatMatter) < kFewScores;
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each namespace is compiled by one source file.
void attend(const Problem& problem, const Task& task, void* scratch) {
  if (problem.dtype == DType::bfloat16) {
    run_task<BFloat16, float>(problem, task, scratch);
  } else if (problem.dtype == DType::float16) {
    run_task<Float16, float>(problem, task, scratch);
  } else if (is_small(problem, task)) {
    run_task<float, double>(problem, task, scratch);
  } else {
    run_task<float, float>(problem, task, scratch);
  }
}

}  // namespace instride::attention::cpu::INSTRIDE_ISA
