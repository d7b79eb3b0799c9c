// What a warp does to 16 rows of a tile between and after the products, on every GPU engine.
#pragma once

#include "attention/gpu/softmax.cuh"
#include "attention/schedule.hpp"
#include "device/store.cuh"

namespace instride::attention {

INSTRIDE_PORTABLE device::RowFormat format_of(const Operand& operand, int columns) {
  return {columns, operand.column, operand.has_aligned_rows()};
}

/// The entries of a step that a thread keeps, one bit each.
template <int Keys>
struct KeptEntries {
  bool all;
  unsigned bits[2][ceil_div(Keys, 128)];
};

/// 16 rows of a tile, from `first_row`.
template <class T, bool General>
struct WarpRows {
  const Problem& problem;
  const Schedule& schedule;
  const Tile& tile;
  int first_row;

  /// The general variant scales the scores itself.
  INSTRIDE_DEVICE float softmax_scale() const { return General ? 1.0f : problem.scale; }

  /// Apart from `prepare`, so that it can run under a product. `unmasked` is the tile's.
  template <int Keys>
  INSTRIDE_DEVICE KeptEntries<Keys> kept_entries(int first_key, Range unmasked) const {
    KeptEntries<Keys> kept;
    kept.all = first_key >= unmasked.begin && first_key + Keys <= unmasked.end;
    if (kept.all) return kept;
    const auto lowest_bits = [](int count) { return __funnelshift_lc(~0u, 0u, greater(count, 0)); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range seen = tile.mask.seen_by(problem.window, own_row(half).query);
      const int begin = device::Accumulator<Keys>::entries_before(seen.begin - first_key);
      const int end = device::Accumulator<Keys>::entries_before(seen.end - first_key);
#pragma unroll
      for (int word = 0; word < ceil_div(Keys, 128); ++word) {
        kept.bits[half][word] = lowest_bits(end - 32 * word) - lowest_bits(begin - 32 * word);
      }
    }
    return kept;
  }

  /// Turns the products of these rows with the keys from `first_key` into the softmax's scores.
  template <int Keys>
  INSTRIDE_DEVICE void prepare(device::Accumulator<Keys>& scores, int first_key,
                               const KeptEntries<Keys>& kept) const {
    if constexpr (General) modify(scores, first_key);
    if (kept.all) return;
#pragma unroll
    for (int i = 0; i < 2 * scores.kPerRow; ++i) {
      const int half = i / scores.kPerRow;
      const int entry = i % scores.kPerRow;
      device::keep_if_bit(scores.at(half, entry), kept.bits[half][entry / 32], entry % 32,
                          -device::kInfinity);
    }
  }

  /// Writes the LSE and, normalised, `out`, which holds the columns from `first_column`.
  template <int Columns, class Transpose>
  INSTRIDE_DEVICE void write(const device::Accumulator<Columns>& out, const OnlineSoftmax& softmax,
                             device::RowFormat format, Transpose&& transpose,
                             int first_column = 0) const {
    const QueryRow rows[2] = {own_row(0), own_row(1)};
    const int outer = tile.query_outer;
    RowResult results[2];
    if (problem.sinks.data == nullptr) {
      results[0] = softmax.finish(0, softmax_scale());
      results[1] = softmax.finish(1, softmax_scale());
    } else {
      const float sinks[2] = {head_value(problem.sinks, rows[0]),
                              head_value(problem.sinks, rows[1])};
      results[0] = softmax.finish(0, softmax_scale(), sinks[0]);
      results[1] = softmax.finish(1, softmax_scale(), sinks[1]);
    }
    if (problem.lse.data != nullptr && first_column == 0) {
      const int half = device::lane_index() % 4;
      const QueryRow row = half == 0 ? rows[0] : rows[1];
      if (half < 2 && row.used) {
        *problem.lse.at<float>(outer, row.query, row.head) =
            half == 0 ? results[0].lse : results[1].lse;
      }
    }
    format.columns -= first_column;
    const auto target = [&](int half) {
      T* row = problem.out.at<T>(outer, rows[half].query, rows[half].head);
      return device::GlobalRow<T>{row + first_column * format.column_stride, rows[half].used};
    };
    device::warp_store<T>(out, {results[0].factor, results[1].factor}, format, target, transpose);
  }

 private:
  INSTRIDE_DEVICE QueryRow own_row(int half) const {
    return schedule.row(tile, first_row + device::Accumulator<16>::row(half));
  }

  INSTRIDE_DEVICE float head_value(const HeadValues& values, const QueryRow& row) const {
    const std::int64_t index =
        tile.batch * values.batch + lesser(row.head, tile.head_end - 1) * values.head;
    return values.is_float32 ? __ldg(static_cast<const float*>(values.data) + index)
                             : static_cast<float>(static_cast<const T*>(values.data)[index]);
  }

  template <int Keys>
  INSTRIDE_DEVICE void modify(device::Accumulator<Keys>& scores, int first_key) const {
    if (problem.softcap > 0.0f) {
      const float inner = __fdividef(problem.scale, problem.softcap);
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) {
        scores.values[i] = problem.softcap * device::fast_tanh(scores.values[i] * inner);
      }
    } else {
      scores.scale_rows({problem.scale, problem.scale});
    }
    if (problem.alibi_slopes.data != nullptr) add_alibi(scores, first_key);
    if (problem.bias.data == nullptr) return;
    if (problem.bias.dtype == DType::boolean) {
      apply_bias<unsigned char>(scores, first_key);
    } else if (problem.bias.dtype == DType::float32) {
      apply_bias<float>(scores, first_key);
    } else {
      apply_bias<T>(scores, first_key);
    }
  }

  template <int Keys>
  INSTRIDE_DEVICE void add_alibi(device::Accumulator<Keys>& scores, int first_key) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = own_row(half);
      const float slope = head_value(problem.alibi_slopes, row);
      const auto distance =
          static_cast<float>(row.query + tile.mask.diagonal - first_key - scores.column(0));
#pragma unroll
      for (int entry = 0; entry < scores.kPerRow; ++entry) {
        const auto ahead = static_cast<float>(scores.column_step(entry));
        scores.at(half, entry) -= slope * fabsf(distance - ahead);
      }
    }
  }

  template <class Stored, int Keys>
  INSTRIDE_DEVICE void apply_bias(device::Accumulator<Keys>& scores, int first_key) const {
    const Bias& bias = problem.bias;
    const bool contiguous =
        bias.key == 1 && first_key >= 0 && first_key + Keys <= bias.last_key + 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = own_row(half);
      const Stored* line = static_cast<const Stored*>(bias.data) + tile.batch * bias.batch +
                           lesser(row.head, tile.head_end - 1) * bias.head +
                           clamped(row.query, 0, bias.last_query) * bias.query;
      const auto apply = [&](auto offset_of_column) {
#pragma unroll
        for (int entry = 0; entry < scores.kPerRow; ++entry) {
          const Stored value = __ldg(line + offset_of_column(scores.column(entry)));
          float& score = scores.at(half, entry);
          if constexpr (std::is_same_v<Stored, unsigned char>) {
            score = value != 0 ? score : -device::kInfinity;
          } else {
            score += static_cast<float>(value);
          }
        }
      };
      if (contiguous) {
        apply([&](int column) { return std::int64_t{first_key} + column; });
      } else {
        apply([&](int column) { return clamped(first_key + column, 0, bias.last_key) * bias.key; });
      }
    }
  }
};

}  // namespace instride::attention
