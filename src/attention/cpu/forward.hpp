// The forward kernel: online softmax over some rows of a stack.
//
// A panel's output is transposed like its queries: out[column] += Σ V[key][column] · P[key]. Each
// tile of keys is converted once and used by all the panels.
#pragma once

#include <algorithm>

#include "attention/cpu/scores.hpp"

namespace instride::attention::cpu::INSTRIDE_ISA {

template <class T, class Real>
class Forward {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;
  using StackLogits = Logits<T, Real>;
  static constexpr int kLanes = Math::kLanes;
  static constexpr int kPanelRows = StackLogits::kPanelRows;
  static constexpr int kRows = Scratch<Real>::kRows;

  struct Panel : StackLogits::Panel {
    typename StackLogits::Softmax softmax;
    Vector* out;  ///< [value_size][width], not yet divided by `row_sum`.
  };

 public:
  Forward(const Problem& problem, const Stack& stack, void* scratch)
      : problem_(problem),
        stack_(stack),
        logits_(problem, stack),
        layout_(problem.head_size, problem.value_size),
        scratch_(static_cast<Real*>(scratch)),
        k_{scratch_ + layout_.k, problem.head_size} {}

  /// Writes out and lse for the rows from `first` up to `end`.
  INSTRIDE_ISA_TARGET void write(std::int64_t first, std::int64_t end) const {
    const std::int64_t used_end = clamp(stack_.used_rows(), first, end);
    for (std::int64_t row = used_end; row < end; ++row) clear(stack_.place(row), -kInfinity);
    for (; first < used_end; first += kRows) {
      attend(first, static_cast<int>(min<std::int64_t>(used_end - first, kRows)));
    }
  }

 private:
  INSTRIDE_ISA_TARGET void attend(std::int64_t first, int rows) const {
    Panel panels[kRows / kPanelRows];
    const int count = ceil_div(rows, kPanelRows);
    for (int i = 0; i < count; ++i) {
      start(panels[i], first, i * kPanelRows, min(kPanelRows, rows - i * kPanelRows));
    }
    const Range keys = logits_.seen_by_any(first, rows);
    for (int tile = tile_of(keys.begin); tile < keys.end; tile += kTileKeys) {
      stop_if_interrupted();
      if (problem_.e4m3) {
        load<E4m3>(within(keys, tile));
      } else {
        load<T>(within(keys, tile));
      }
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

  INSTRIDE_SIMD void start(Panel& panel, std::int64_t first, std::ptrdiff_t offset,
                           int rows) const {
    logits_.start(panel, first + offset, rows, scratch_ + layout_.q + offset * problem_.head_size);
    panel.out = StackLogits::zeroed(panel, scratch_ + layout_.out + offset * problem_.value_size,
                                    problem_.value_size);
    panel.softmax.start();
  }

  Real* loaded_v(int key) const {
    return scratch_ + layout_.v + std::ptrdiff_t{key % kTileKeys} * layout_.v_pitch;
  }

  template <class Element>
  INSTRIDE_ISA_TARGET void load(Range keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      if (!logits_.has_page(key)) {
        load_nan(key);
        continue;
      }
      logits_.template load<Element>(problem_.k, key, k_);
      convert(logits_.template key_row<Element>(problem_.v, key, problem_.value_size),
              problem_.v.stride[kColumn], problem_.value_size, loaded_v(key));
    }
  }

  void load_nan(int key) const {
    constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
    for (int column = 0; column < problem_.head_size; column += kChunkColumns) {
      std::fill_n(k_.at(key, column), kChunkColumns, kNan);
    }
    std::fill_n(loaded_v(key), problem_.value_size, kNan);
  }

  /// Adds loaded keys to a panel's softmax and output.
  template <int kWidth>
  INSTRIDE_ISA_TARGET void absorb(Panel& panel, Range keys) const {
    auto* scores = reinterpret_cast<Vector*>(scratch_ + layout_.scores);  // [key][kWidth]
    Vector carry[kWidth];
    logits_.template make_logits<kWidth>(panel, k_, keys, scores);
    panel.softmax.template update<kWidth>(keys.size(), scores, carry);
    if (problem_.dropout.on()) {
      auto* gains = reinterpret_cast<Vector*>(scratch_ + layout_.gains);
      logits_.template make_dropout_gains<kWidth>(panel, keys, gains);
      for (int i = 0; i < keys.size() * kWidth; ++i) scores[i] *= gains[i];
    }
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

  INSTRIDE_ISA_TARGET void finish(const Panel& panel) const {
    for (int row = 0; row < panel.rows; ++row) {
      const Place at = stack_.place(panel.first + row);
      const float sink = logits_.head_value(problem_.sinks, at.head, -kInfinity);
      const Real own_sum = panel.softmax.row_sum[row / kLanes][row % kLanes];
      if (own_sum == 0 || (sink == kInfinity && !std::isnan(own_sum))) {
        clear(at, sink);
        continue;
      }
      const auto [merge, row_sum] = panel.softmax.with_sink(row, sink);
      const double factor = merge.a * problem_.v_scale.of(stack_.kv_head) / row_sum;
      logits_.store(panel, row, panel.out, factor, problem_.out, problem_.value_size);
      store_lse(at, static_cast<float>(merge.row_max + std::log(row_sum)));
    }
  }

  /// Writes a row that gives no key any weight.
  void clear(Place at, float lse) const {
    logits_.clear(problem_.out, at, problem_.value_size);
    store_lse(at, lse);
  }

  void store_lse(Place at, float lse) const {
    if (problem_.lse.present()) *logits_.template row_of<float>(problem_.lse, at) = lse;
  }

  const Problem& problem_;
  Stack stack_;
  StackLogits logits_;
  ForwardScratch<Real> layout_;
  Real* scratch_;
  ChunkedTile<Real> k_;
};

}  // namespace instride::attention::cpu::INSTRIDE_ISA
