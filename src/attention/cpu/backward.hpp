// The backward kernels.
//
// Each gradient has a pass of its own, in which a task owns some of its elements and recomputes the
// scores that add to them, in a fixed order. dq, dk and dv then cost seven GEMMs instead of
// five, but no thread waits for another, and the bits do not depend on the threads.
//
//   dP[key] = Σ V[key][column] · dO[column]          lanes are rows, as for the scores
//   dq[column] += Σ K[key][column] · dS[key]         lanes are rows
//   dk[key] += Σ dS[key][row] · q[row]               lanes are columns; dv likewise
#pragma once

#include <algorithm>
#include <functional>

#include "attention/common/engines.hpp"
#include "attention/common/large_lse.hpp"
#include "attention/cpu/scores.hpp"

namespace instride::attention::cpu::INSTRIDE_ISA {

template <class T, class Real>
class Backward {
  using Math = Simd<Real>;
  using Vector = typename Math::Vector;
  using StackLogits = Logits<T, Real>;
  static constexpr int kLanes = Math::kLanes;
  static constexpr int kPanelRows = StackLogits::kPanelRows;
  static constexpr int kRows = Scratch<Real>::kRows;
  static constexpr int kKeys = Scratch<Real>::kKeys;
  /// Where lanes are columns, rows are cut into strips as wide as a panel is tall.
  static constexpr int kStrip = kPanelRows;

  /// A row that gives no key any weight has a `row_max` of +inf, and 0 for q, dout and `delta`.
  struct Panel : StackLogits::Panel {
    Vector row_max[kPanelVectors], log_sum[kPanelVectors], delta[kPanelVectors];
    Vector* dout;  ///< [value_size][width]
    Vector* dq;    ///< [head_size][width]
  };

  /// A row of q, dout or out, followed by zeros up to a whole strip.
  struct Row {
    Vector vectors[kMaxHeadSize / kLanes];
    int count;

    Real operator[](int column) const { return reinterpret_cast<const Real*>(vectors)[column]; }
  };

 public:
  Backward(const BackwardCall& problem, const Stack& stack, void* scratch)
      : problem_(problem),
        forward_(problem.forward),
        stack_(stack),
        logits_(forward_, stack),
        layout_(forward_.head_size, forward_.value_size),
        scratch_(static_cast<Real*>(scratch)) {}

  /// For the rows from `first` up to `end`.
  INSTRIDE_ISA_TARGET void write_dq(std::int64_t first, std::int64_t end) const {
    const std::int64_t used_end = clamp(stack_.used_rows(), first, end);
    for (std::int64_t row = used_end; row < end; ++row) {
      logits_.clear(problem_.dq, stack_.place(row), forward_.head_size);
    }
    for (; first < used_end; first += kRows) {
      Panel panels[kRows / kPanelRows];
      for (std::int64_t row = first; row < min(first + kRows, used_end); ++row) {
        normalizer_of(stack_.place(row)) = {lse_of(stack_.place(row)), 0};
      }
      const int count = start_all(panels, first, used_end);
      renormalize(panels, count);
      sweep_keys(panels, count, {0, kMaxRows}, nullptr);
      for (int i = 0; i < count; ++i) {
        for (int row = 0; row < panels[i].rows; ++row) {
          logits_.store(panels[i], row, panels[i].dq, forward_.scale, problem_.dq,
                        forward_.head_size);
        }
      }
    }
  }

  /// `keys` starts a tile.
  INSTRIDE_ISA_TARGET void write_dk_and_dv(Range keys) const {
    const std::int64_t rows = stack_.used_rows();
    const Range seen = rows == 0 ? Range{} : logits_.seen_by_any(0, rows);
    for (int first = keys.begin; first < keys.end; first += kKeys) {
      const Range held{first, min(first + kKeys, keys.end)};
      const Range used = common(held, seen);
      if (used.size() > 0) sweep_rows(used);
      for (int key = held.begin; key < held.end; ++key) {
        const bool is_used = used.begin <= key && key < used.end;
        store_key(key, is_used, layout_.dk, forward_.scale, problem_.dk, forward_.head_size);
        store_key(key, is_used, layout_.dv, 1, problem_.dv, forward_.value_size);
      }
    }
  }

  /// The gradients of a `BiasTask`'s entries, as [key][kBiasTaskQueries].
  struct BiasSums {
    const BiasTask& task;
    double* data;
  };

  /// The stack has one head.
  INSTRIDE_ISA_TARGET void add_dbias(const BiasSums& sums) const {
    const auto readers = [](Range entries, int last, int length) {
      return Range{entries.begin, entries.end > last ? length : min(entries.end, length)};
    };
    const Range rows = readers(sums.task.queries, problem_.dbias.last_query, stack_.queries.length);
    const Range keys = readers(sums.task.keys, problem_.dbias.last_key, stack_.keys.length);
    for (int first = rows.begin; first < rows.end; first += kRows) {
      const Range seen = logits_.seen_by_any(first, min(kRows, rows.end - first));
      if (common(seen, keys).size() <= 0) continue;
      Panel panels[kRows / kPanelRows];
      sweep_keys(panels, start_all(panels, first, rows.end), keys, &sums);
    }
  }

  /// The stack has one head. No scratch is used.
  INSTRIDE_ISA_TARGET double dsink() const {
    const float sink = logits_.head_value(forward_.sinks, stack_.first_head, -kInfinity);
    double sum = 0;
    for (int query = 0; query < stack_.queries.length && sink != -kInfinity; ++query) {
      const Place at{query, stack_.first_head};
      if (is_idle(at)) {
        sum += dlse_of(at);  // The sink has all the weight.
      } else {
        Row dout;
        read(problem_.dout, at, forward_.value_size, dout);
        const auto [row_max, log_sum] = normalizer_of(at);
        sum -= std::exp(std::min(sink - row_max - log_sum, 0.0)) * delta_of(at, dout);
      }
    }
    return sum;
  }

 private:
  float lse_of(Place at) const { return *logits_.template row_of<const float>(forward_.lse, at); }

  Normalizer& normalizer_of(Place at) const {
    return *logits_.template row_of<Normalizer>(problem_.normalizers, at);
  }

  float dlse_of(Place at) const {
    if (!problem_.dlse.present()) return 0;
    return *logits_.template row_of<const float>(problem_.dlse, at);
  }

  bool is_idle(Place at) const {
    return logits_.seen_by(at.query).size() <= 0 || std::isinf(lse_of(at));
  }

  INSTRIDE_SIMD void read(const Operand& operand, Place at, int columns, Row& row) const {
    row.count = ceil_div(columns, kStrip) * kPanelVectors;
    for (int i = row.count - kPanelVectors; i < row.count; ++i) row.vectors[i] = Vector{};
    convert(logits_.template row_of<const T>(operand, at), operand.stride[kColumn], columns,
            reinterpret_cast<Real*>(row.vectors));
  }

  /// dO·O - dlse.
  INSTRIDE_SIMD double delta_of(Place at, const Row& dout) const {
    Row out;
    read(forward_.out, at, forward_.value_size, out);
    Vector products{};
    for (int i = 0; i < out.count; ++i) products += dout.vectors[i] * out.vectors[i];
    double sum = -dlse_of(at);
    for (int lane = 0; lane < kLanes; ++lane) sum += products[lane];
    return sum;
  }

  Vector* vectors_at(std::ptrdiff_t offset) const {
    return reinterpret_cast<Vector*>(scratch_ + offset);
  }

  /// Where the tile of `key` lies in a buffer that holds `kKeys` consecutive keys.
  std::ptrdiff_t tile_in(std::ptrdiff_t buffer, int key, int columns) const {
    return buffer + std::ptrdiff_t{tile_of(key) % kKeys} * whole_chunks(columns);
  }

  /// The strip that starts at `column`, in dk or dv. A tile is [strip][key][kPanelVectors].
  Vector* strip_of(std::ptrdiff_t buffer, int key, int columns, std::ptrdiff_t column) const {
    return vectors_at(tile_in(buffer, key, columns) + column * kTileKeys +
                      key % kTileKeys * kStrip);
  }

  struct Tile {
    ChunkedTile<Real> k, v;
  };

  Tile tile_for(int key) const {
    return {{scratch_ + tile_in(layout_.k, key, forward_.head_size), forward_.head_size},
            {scratch_ + tile_in(layout_.v, key, forward_.value_size), forward_.value_size}};
  }

  INSTRIDE_ISA_TARGET void load(const Tile& tile, Range keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      logits_.load(forward_.k, key, tile.k);
      logits_.load(forward_.v, key, tile.v);
    }
  }

  /// `offset` rows of the scratch are in use.
  INSTRIDE_ISA_TARGET void start(Panel& panel, std::int64_t first, int rows,
                                 std::ptrdiff_t offset) const {
    Real* q = scratch_ + layout_.q + offset * forward_.head_size;
    Real* dout = scratch_ + layout_.dout + offset * forward_.value_size;
    logits_.start(panel, first, rows, q);
    panel.dout = StackLogits::zeroed(panel, dout, forward_.value_size);
    for (Vector& row_max : panel.row_max) row_max = Math::splat(kInfinity);
    for (Vector& log_sum : panel.log_sum) log_sum = Vector{};
    for (Vector& delta : panel.delta) delta = Vector{};

    const std::ptrdiff_t pitch = panel.pitch();
    for (int row = 0; row < rows; ++row) {
      const Place at = stack_.place(first + row);
      if (is_idle(at)) {
        for (int column = 0; column < forward_.head_size; ++column) q[column * pitch + row] = 0;
        continue;
      }
      Row values;
      read(problem_.dout, at, forward_.value_size, values);
      for (int column = 0; column < forward_.value_size; ++column) {
        dout[column * pitch + row] = values[column];
      }
      take_normalizer(panel, row);
      panel.delta[row / kLanes][row % kLanes] = delta_of(at, values);
    }
  }

  INSTRIDE_SIMD void take_normalizer(Panel& panel, int row) const {
    const auto [row_max, log_sum] = normalizer_of(stack_.place(panel.first + row));
    panel.row_max[row / kLanes][row % kLanes] = row_max;
    panel.log_sum[row / kLanes][row % kLanes] = log_sum;
  }

  /// Whether the rounding of a row's LSE shows in its gradients. Small problems take no chance.
  INSTRIDE_SIMD static bool has_large_lse(const Panel& panel, int row) {
    constexpr Real kLeast = std::is_same_v<Real, double> ? 0
                            : std::is_same_v<T, float>   ? kLargeLse / 16
                                                         : kLargeLse;
    const Real size = std::abs(panel.row_max[row / kLanes][row % kLanes]);
    return size >= kLeast && size < kInfinity;
  }

  /// Runs the softmax of the rows with a large LSE again, for their `Normalizer`s.
  INSTRIDE_ISA_TARGET void renormalize(Panel* panels, int count) const {
    bool wanted[kRows / kPanelRows] = {};
    for (int i = 0; i < count; ++i) {
      for (int row = 0; row < panels[i].rows; ++row) wanted[i] |= has_large_lse(panels[i], row);
    }
    if (std::none_of(wanted, wanted + count, std::identity())) return;

    typename StackLogits::Softmax softmaxes[kRows / kPanelRows];
    for (int i = 0; i < count; ++i) softmaxes[i].start();
    const Range keys{panels[0].seen_by_any.begin, panels[count - 1].seen_by_any.end};
    const ChunkedTile<Real> k = tile_for(0).k;
    for (int first = tile_of(keys.begin); first < keys.end; first += kTileKeys) {
      stop_if_interrupted();
      const Range held = within(keys, first);
      for (int key = held.begin; key < held.end; ++key) logits_.load(forward_.k, key, k);
      for (int i = 0; i < count; ++i) {
        const Range seen = within(panels[i].seen_by_any, first);
        if (!wanted[i] || seen.size() <= 0) continue;
        if (panels[i].width == 1) {
          add_logits<1>(softmaxes[i], panels[i], k, seen);
        } else {
          add_logits<kPanelVectors>(softmaxes[i], panels[i], k, seen);
        }
      }
    }
    for (int i = 0; i < count; ++i) {
      for (int row = 0; row < panels[i].rows; ++row) {
        if (has_large_lse(panels[i], row)) adopt(softmaxes[i], panels[i], row);
      }
    }
  }

  template <int kWidth>
  INSTRIDE_SIMD void add_logits(typename StackLogits::Softmax& softmax, const Panel& panel,
                                ChunkedTile<Real> k, Range keys) const {
    Vector carry[kWidth];
    logits_.template make_logits<kWidth>(panel, k, keys, vectors_at(layout_.p));
    softmax.template update<kWidth>(keys.size(), vectors_at(layout_.p), carry);
  }

  INSTRIDE_SIMD void adopt(const typename StackLogits::Softmax& softmax, Panel& panel,
                           int row) const {
    const Place at = stack_.place(panel.first + row);
    const double sink = logits_.head_value(forward_.sinks, at.head, -kInfinity);
    const auto [merge, row_sum] = softmax.with_sink(row, sink);
    const double top = merge.row_max, log_sum = std::log(row_sum);
    if (!is_rounding_of(lse_of(at), static_cast<float>(top - lse_of(at) + log_sum))) return;
    normalizer_of(at) = {top, log_sum};
    take_normalizer(panel, row);
  }

  /// Starts as many rows as the scratch holds. Returns the number of panels.
  INSTRIDE_ISA_TARGET int start_all(Panel* panels, std::int64_t first, std::int64_t end) const {
    const auto rows = static_cast<int>(min<std::int64_t>(end - first, kRows));
    for (int offset = 0; offset < rows; offset += kPanelRows) {
      Panel& panel = panels[offset / kPanelRows];
      start(panel, first + offset, min(kPanelRows, rows - offset), offset);
      panel.dq = StackLogits::zeroed(panel, scratch_ + layout_.dq + offset * forward_.head_size,
                                     forward_.head_size);
    }
    return ceil_div(rows, kPanelRows);
  }

  /// Fills the scratch's `p`, after dropout, and `ds`. Both are [key][kWidth].
  template <int kWidth>
  INSTRIDE_ISA_TARGET void differentiate(const Panel& panel, const Tile& tile, Range keys) const {
    Vector* p = vectors_at(layout_.p);
    Vector* ds = vectors_at(layout_.ds);
    Vector* gains = vectors_at(layout_.gains);
    logits_.template make_logits<kWidth>(panel, tile.k, keys, p,
                                         vectors_at(layout_.softcap_derivatives));
    StackLogits::template dot<kWidth>(tile.v, keys, panel.dout, ds);
    const bool drops = forward_.dropout.on();
    if (drops) logits_.template make_dropout_gains<kWidth>(panel, keys, gains);

    for (int i = 0; i < keys.size() * kWidth; i += kWidth) {
      for (int w = 0; w < kWidth; ++w) {
        const Vector excess = p[i + w] - panel.row_max[w] - panel.log_sum[w];
        const Vector own = Math::exponential(excess > 0.0F ? Vector{} : excess);
        const Vector gain = drops ? gains[i + w] : Math::splat(1);
        p[i + w] = own * gain;
        ds[i + w] = own * (ds[i + w] * gain - panel.delta[w]);
      }
    }
  }

  INSTRIDE_SIMD void pass_through_softcap(int count) const {
    if (forward_.softcap == 0) return;
    Vector* ds = vectors_at(layout_.ds);
    const Vector* slopes = vectors_at(layout_.softcap_derivatives);
    for (int i = 0; i < count; ++i) ds[i] *= slopes[i];
  }

  /// Adds the scores of `keys` to the panels' dq, or else to `dbias`.
  INSTRIDE_ISA_TARGET void sweep_keys(const Panel* panels, int count, Range keys,
                                      const BiasSums* dbias) const {
    keys = common(keys, {panels[0].seen_by_any.begin, panels[count - 1].seen_by_any.end});
    const Tile tile = tile_for(0);
    for (int first = tile_of(keys.begin); first < keys.end; first += kTileKeys) {
      stop_if_interrupted();
      load(tile, within(keys, first));
      for (int i = 0; i < count; ++i) {
        const Range seen = within(common(keys, panels[i].seen_by_any), first);
        if (seen.size() <= 0) continue;
        if (panels[i].width == 1) {
          absorb_keys<1>(panels[i], tile, seen, dbias);
        } else {
          absorb_keys<kPanelVectors>(panels[i], tile, seen, dbias);
        }
      }
    }
  }

  template <int kWidth>
  INSTRIDE_ISA_TARGET void absorb_keys(const Panel& panel, const Tile& tile, Range keys,
                                       const BiasSums* dbias) const {
    differentiate<kWidth>(panel, tile, keys);
    if (dbias != nullptr) return add_ds(panel, keys, *dbias);
    pass_through_softcap(keys.size() * kWidth);
    for (int column = 0; column < forward_.head_size; column += kChunkColumns) {
      Math::template multiply<kWidth, 1>({
          .a = tile.k.at(keys.begin, column),
          .a_step = kChunkColumns,
          .b = vectors_at(layout_.ds),
          .c = panel.dq + std::ptrdiff_t{column} * kWidth,
          .carry = Math::kOnes,
          .rows = min(kChunkColumns, forward_.head_size - column),
          .depth = keys.size(),
      });
    }
  }

  INSTRIDE_ISA_TARGET void add_ds(const Panel& panel, Range keys, const BiasSums& sums) const {
    const auto first = static_cast<int>(panel.first);
    const int last_query = problem_.dbias.last_query;
    const int own_entries = clamp(last_query - first, 0, panel.rows);  // The others share one.
    const Real* ds = scratch_ + layout_.ds;
    for (int key = keys.begin; key < keys.end; ++key, ds += panel.pitch()) {
      const std::ptrdiff_t entry = min(key, problem_.dbias.last_key) - sums.task.keys.begin;
      double* to = sums.data + entry * kBiasTaskQueries;
      const int skipped = sums.task.queries.begin;
      for (int row = 0; row < own_entries; ++row) to[first + row - skipped] += ds[row];
      for (int row = own_entries; row < panel.rows; ++row) to[last_query - skipped] += ds[row];
    }
  }

  /// Leaves dk and dv of `keys` in the scratch.
  INSTRIDE_ISA_TARGET void sweep_rows(Range keys) const {
    for (int first = tile_of(keys.begin); first < keys.end; first += kTileKeys) {
      load(tile_for(first), within(keys, first));
      clear_accum(layout_.dk, within(keys, first), forward_.head_size);
      clear_accum(layout_.dv, within(keys, first), forward_.value_size);
    }
    for (std::int64_t first = 0; first < stack_.used_rows(); first += kPanelRows) {
      const auto rows = static_cast<int>(min<std::int64_t>(stack_.used_rows() - first, kPanelRows));
      const Range seen = common(keys, logits_.seen_by_any(first, rows));
      if (seen.size() <= 0) continue;
      stop_if_interrupted();
      Panel panel;
      start(panel, first, rows, 0);
      copy_rows(panel, forward_.q, forward_.head_size, vectors_at(layout_.q_rows));
      copy_rows(panel, problem_.dout, forward_.value_size, vectors_at(layout_.dout_rows));
      for (int tile = tile_of(seen.begin); tile < seen.end; tile += kTileKeys) {
        if (panel.width == 1) {
          absorb_rows<1>(panel, within(seen, tile));
        } else {
          absorb_rows<kPanelVectors>(panel, within(seen, tile));
        }
      }
    }
  }

  INSTRIDE_SIMD void clear_accum(std::ptrdiff_t buffer, Range keys, int columns) const {
    for (int column = 0; column < columns; column += kStrip) {
      Vector* sums = strip_of(buffer, keys.begin, columns, column);
      for (int i = 0; i < keys.size() * kPanelVectors; ++i) sums[i] = Vector{};
    }
  }

  /// Fills `strips`, [strip][row][kPanelVectors].
  INSTRIDE_ISA_TARGET void copy_rows(const Panel& panel, const Operand& operand, int columns,
                                     Vector* strips) const {
    for (int row = 0; row < panel.rows; ++row) {
      Row values;
      read(operand, stack_.place(panel.first + row), columns, values);
      const bool idle = panel.row_max[row / kLanes][row % kLanes] == kInfinity;
      for (int i = 0; i < values.count; ++i) {
        strips[(i / kPanelVectors * kPanelRows + row) * kPanelVectors + i % kPanelVectors] =
            idle ? Vector{} : values.vectors[i];
      }
    }
  }

  template <int kWidth>
  INSTRIDE_ISA_TARGET void absorb_rows(const Panel& panel, Range keys) const {
    differentiate<kWidth>(panel, tile_for(keys.begin), keys);
    pass_through_softcap(keys.size() * kWidth);
    add_rows<kWidth>(panel, keys, layout_.ds, layout_.q_rows, layout_.dk, forward_.head_size);
    add_rows<kWidth>(panel, keys, layout_.p, layout_.dout_rows, layout_.dv, forward_.value_size);
  }

  /// sums[key] += Σ factors[key][row] · rows[row]. All three are places in the scratch.
  template <int kWidth>
  INSTRIDE_SIMD void add_rows(const Panel& panel, Range keys, std::ptrdiff_t factors,
                              std::ptrdiff_t rows, std::ptrdiff_t sums, int columns) const {
    for (int column = 0; column < columns; column += kStrip) {
      Math::template multiply<kPanelVectors, kWidth * kLanes>({
          .a = scratch_ + factors,
          .a_step = 1,
          .b = vectors_at(rows + column * kPanelRows),
          .c = strip_of(sums, keys.begin, columns, column),
          .carry = Math::kOnes,
          .rows = keys.size(),
          .depth = panel.rows,
      });
    }
  }

  INSTRIDE_ISA_TARGET void store_key(int key, bool is_used, std::ptrdiff_t buffer, Real factor,
                                     const Operand& operand, int columns) const {
    const int outer = stack_.keys.outer, head = stack_.kv_head;
    if (!is_used) return store_row<T>(operand, outer, key, head, 0, columns, [](int) { return 0; });
    for (int column = 0; column < columns; column += kStrip) {
      const auto* from = reinterpret_cast<const Real*>(strip_of(buffer, key, columns, column));
      store_row<T>(operand, outer, key, head, column, min(kStrip, columns - column),
                   [from, factor](int i) { return from[i] * factor; });
    }
  }

  const BackwardCall& problem_;
  const Problem& forward_;
  Stack stack_;
  StackLogits logits_;
  BackwardScratch<Real> layout_;
  Real* scratch_;
};

}  // namespace instride::attention::cpu::INSTRIDE_ISA
