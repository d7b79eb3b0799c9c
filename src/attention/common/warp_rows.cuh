// What a warp does to 16 rows of a tile on every GPU engine: the masks and score options between
// the GEMMs, and the epilogue.
#pragma once

#include "attention/common/key_blocks.hpp"
#include "attention/common/row_format.cuh"
#include "attention/common/softcap.cuh"
#include "attention/common/staged_bias.cuh"
#include "device/softmax.cuh"
#include "device/store.cuh"

namespace instride::attention {

template <class T>
INSTRIDE_DEVICE float read_value(const Operand& values, int batch, int head) {
  const std::int64_t index = batch * values.stride[kBatch] + head * values.stride[kHead];
  return values.is_float32() ? __ldg(static_cast<const float*>(values.data) + index)
                             : static_cast<float>(static_cast<const T*>(values.data)[index]);
}

template <class T>
INSTRIDE_DEVICE void write_value(const Operand& values, std::int64_t index, float value) {
  if (values.is_float32()) {
    static_cast<float*>(values.data)[index] = value;
  } else {
    static_cast<T*>(values.data)[index] = T(value);
  }
}

/// Which of a key block's entries a thread keeps, one bit each.
template <int Keys>
struct EntryMask {
  bool all;
  unsigned bits[2][ceil_div(Keys, 128)];
  bool covers_bias = false;  ///< The bias does nothing more to this step.

  /// Sets the other entries to `value`.
  INSTRIDE_DEVICE void fill_others(Accumulator<Keys>& entries, float value) const {
    if (all) return;
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      const int half = i / entries.kPerRow;
      const int entry = i % entries.kPerRow;
      keep_if_bit(entries.at(half, entry), bits[half][entry / 32], entry % 32, value);
    }
  }

  template <class T>
  INSTRIDE_DEVICE void clear_others(Fragment<T, Keys>& fragment) const {
    if (all) return;
#pragma unroll
    for (int word = 0; word < Keys / 4; ++word) {
      const unsigned pair = bits[word % 2][word / 32] >> (word / 2 * 2 % 32);
      fragment.slices[word / 4][word % 4] &= (pair & 1) * 0xffffu | (pair & 2) * 0x7fff8000u;
    }
  }
};

/// 16 rows of a tile, from `first_row`. In a `Transposed` problem the rows are the real keys, and a
/// step's columns are the real queries of `step_head`.
template <class T, bool General, bool Transposed = false>
struct WarpRows {
  const Problem& problem;
  const Schedule& schedule;
  const Tile& tile;
  int first_row;
  int step_head = 0;
  StagedBias staged_bias = {};

  /// A general kernel scales the scores itself.
  INSTRIDE_DEVICE float softmax_scale() const { return General ? 1.0f : problem.scale; }

  /// Apart from `make_logits`, so that it can run under a GEMM.
  template <int Keys>
  INSTRIDE_DEVICE EntryMask<Keys> mask_of(KeyBlock<Keys> block, Range seen_by_all) const {
    EntryMask<Keys> mask;
    mask.all = block.is_unmasked(seen_by_all);
    if (!mask.all) apply_window(mask, block.first_key);
    if (General && staged_bias.form == BiasStaging::padding) cover_padding(mask);
    return mask;
  }

  /// Turns S = Q Kᵀ into the softmax's input. `gradient`, if given, is multiplied by softcap's
  /// derivative.
  template <int Keys>
  INSTRIDE_DEVICE void make_logits(Accumulator<Keys>& scores, KeyBlock<Keys> block,
                                   const EntryMask<Keys>& mask,
                                   Accumulator<Keys>* gradient = nullptr) const {
    if constexpr (General) {
      scale_and_cap(scores, gradient);
      if (problem.alibi_slopes.present()) add_alibi(scores, block.first_key);
      if (problem.bias.present() && !mask.covers_bias) apply_bias(scores, block.first_key);
    }
    mask.fill_others(scores, -kInfinity);
  }

  /// Starts to fetch a key block's bias. `shared` is this warp's, or null.
  template <int Keys>
  INSTRIDE_DEVICE void stage_bias(BiasStaging form, SharedBias<Keys, Transposed>* shared,
                                  KeyBlock<Keys> block) {
    if (form == BiasStaging::padding) stage_padding<Keys>(block.first_key);
    if (shared == nullptr) return;
    if (form == BiasStaging::lines) stage_lines(*shared, block.first_key);
    staged_bias.bytes = shared->bytes;
  }

  /// `all` without dropout.
  template <int Keys>
  INSTRIDE_DEVICE EntryMask<Keys> dropout_mask_of(KeyBlock<Keys> block) const {
    static_assert(!General || Keys <= 128);
    EntryMask<Keys> dropout_mask;
    dropout_mask.all = !General || !problem.dropout.on();
    if (dropout_mask.all) return dropout_mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = own_row(half);
      const DropoutStream stream = problem.dropout.stream(tile.batch, query_head(row));
      unsigned bits = 0;
#pragma unroll
      for (int entry = 0; entry < Keys / 4; ++entry) {
        const int key = block.first_key + Accumulator<Keys>::column(entry);
        const bool keeps = Transposed ? stream.keeps(key, row.query) : stream.keeps(row.query, key);
        bits |= keeps ? 1u << entry : 0u;
      }
      dropout_mask.bits[half][0] = bits;
    }
    return dropout_mask;
  }

  /// Stores `values`, which hold the columns from `first_column`, times `factors`.
  template <int Columns, class Transpose>
  INSTRIDE_DEVICE void store(const Accumulator<Columns>& values, const float (&factors)[2],
                             const Operand& operand, const ResultFormat& format,
                             Transpose&& transpose, int first_column = 0) const {
    if (format.in_chunks) {
      store_as<true>(values, factors, operand, format, transpose, first_column);
    } else {
      store_as<false>(values, factors, operand, format, transpose, first_column);
    }
  }

  /// One branch of `store`. Each jump over cold code costs a short tile a miss in the instruction
  /// cache, so a caller with two results chooses once.
  template <bool InChunks, int Columns, class Transpose>
  INSTRIDE_DEVICE void store_as(const Accumulator<Columns>& values, const float (&factors)[2],
                                const Operand& operand, const ResultFormat& result,
                                Transpose&& transpose, int first_column) const {
    const QueryRow rows[2] = {own_row(0), own_row(1)};
    const int outer = tile.query_outer;
    RowFormat format = result;
    format.columns -= first_column;
    if (InChunks) format = {format.columns & ~7, 1, true};
    const auto target = [&]<class Stored>(Stored, int half) {
      Stored* row = operand.at<Stored>(outer, rows[half].query, rows[half].head);
      return GlobalRow<Stored>{row + first_column * format.column_stride, rows[half].used};
    };
    if (!InChunks && result.float32) {
      return warp_store_unrounded(values, factors, format,
                                  [&](int half) { return target(0.0f, half); });
    }
    format.aligned = InChunks;
    warp_store<T>(
        values, factors, format, [&](int half) { return target(T{}, half); }, transpose);
  }

  /// Forward's: writes the LSE and, normalised, `out`, which holds the columns from `first_column`.
  template <int Columns, class Transpose>
  INSTRIDE_DEVICE void epilogue(const Accumulator<Columns>& out, const OnlineSoftmax& softmax,
                                const ResultFormat& format, Transpose&& transpose,
                                int first_column = 0) const {
    float factors[2];
    finish(softmax, factors, first_column == 0);
    store(out, factors, problem.out, format, transpose, first_column);
  }

  /// Its first half, which gives the `factors` that normalise the output.
  INSTRIDE_DEVICE void finish(const OnlineSoftmax& softmax, float (&factors)[2],
                              bool writes_lse = true) const {
    const QueryRow rows[2] = {own_row(0), own_row(1)};
    RowResult results[2];
    if (!problem.sinks.present()) {
      results[0] = softmax.finish(0, softmax_scale());
      results[1] = softmax.finish(1, softmax_scale());
    } else {
      const float sinks[2] = {head_value(problem.sinks, rows[0]),
                              head_value(problem.sinks, rows[1])};
      results[0] = softmax.finish(0, softmax_scale(), sinks[0]);
      results[1] = softmax.finish(1, softmax_scale(), sinks[1]);
    }
    if (problem.lse.present() && writes_lse) {
      const int half = lane_index() % 4;
      const QueryRow row = half == 0 ? rows[0] : rows[1];
      if (half < 2 && row.used) {
        *problem.lse.at<float>(tile.query_outer, row.query, row.head) =
            half == 0 ? results[0].lse : results[1].lse;
      }
    }
    const float gain = General ? problem.dropout.gain * problem.v_scale.of(tile.kv_head) : 1.0f;
    factors[0] = results[0].factor * gain, factors[1] = results[1].factor * gain;
  }

  INSTRIDE_DEVICE QueryRow own_row(int half) const {
    return schedule.row(tile, first_row + Accumulator<16>::row(half));
  }

 private:
  template <int Keys>
  INSTRIDE_DEVICE void apply_window(EntryMask<Keys>& mask, int first_key) const {
    const auto lowest_bits = [](int count) { return __funnelshift_lc(~0u, 0u, max(count, 0)); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = own_row(half);
      const Range seen =
          Transposed && !row.used ? Range{} : tile.mask.seen_by(problem.window, row.query);
      const int begin = Accumulator<Keys>::entries_before(seen.begin - first_key);
      const int end = Accumulator<Keys>::entries_before(seen.end - first_key);
#pragma unroll
      for (int word = 0; word < ceil_div(Keys, 128); ++word) {
        mask.bits[half][word] = lowest_bits(end - 32 * word) - lowest_bits(begin - 32 * word);
      }
    }
  }

  template <int Keys>
  INSTRIDE_DEVICE void stage_padding(int first_key) {
    const Bias& bias = problem.bias;
    static_assert(Transposed || Keys <= 64);
    const int lane = lane_index();
    std::int64_t indices[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // Each half of a ballot is to hold the entries of one thread of a quad.
      const int column = Accumulator<Keys>::column_step(lane % 16) + 4 * i + lane / 16 * 2;
      const int key = Transposed ? own_row(i).query : first_key + column;
      indices[i] = tile.batch * bias.stride[kBatch] +
                   (Transposed ? step_head : tile.first_head) * bias.stride[kHead] +
                   (Transposed ? clamp(key, 0, bias.last_query) * bias.stride[kQuery]
                               : clamp(key, 0, bias.last_key) * bias.stride[kKey]);
    }
    const auto load = [&](const auto* data) {
      staged_bias = {
          BiasStaging::padding, nullptr, {__ldg(data + indices[0]), __ldg(data + indices[1])}};
    };
    if (bias.dtype == DType::boolean) return load(static_cast<const unsigned char*>(bias.data));
    if (bias.is_float32()) return load(static_cast<const int*>(bias.data));
    load(static_cast<const unsigned short*>(bias.data));
  }

  /// Does nothing if the chunks would pass an edge.
  template <int Keys>
  INSTRIDE_DEVICE void stage_lines(SharedBias<Keys, Transposed>& shared, int first_key) {
    const Bias& bias = problem.bias;
    const int size = bias.dtype == DType::boolean ? 1 : 2;
    const QueryRow first = schedule.row(tile, first_row);
    StagedBias& staged = staged_bias;
    const char* starts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::int64_t offset =
          bias_line(Transposed ? first : own_row(half)) + first_key * bias.stride[kKey];
      starts[half] = static_cast<const char*>(bias.data) + size * offset;
      staged.words[half] = shared.skew_of(starts[half]);
    }
    if (Transposed) staged.words[1] = static_cast<int>(size * bias.stride[kKey] % 16);
    const int excess = warp_any((staged.words[0] | staged.words[1]) != 0) ? 15 / size : 0;
    const bool inside =
        first_key >= 0 && first_key + Keys - 1 + (Transposed ? 0 : excess) <= bias.last_key &&
        (!Transposed || (first.query >= 0 && first.query + 15 + excess <= bias.last_query));
    staged.form = inside ? BiasStaging::lines : BiasStaging::none;
    if (!inside) return;
    __syncwarp();
    if constexpr (Transposed) {
#pragma unroll
      for (int line = 0; line < Keys; line += 16) {
        const int own = line + lane_index() / 2;
        shared.template copy_line<2>(own, starts[0] + own * size * bias.stride[kKey], 16 * size);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shared.template copy_line<4>(Accumulator<Keys>::row(half), starts[half], Keys * size);
      }
    }
    __syncwarp();
  }

  template <int Keys>
  INSTRIDE_DEVICE void cover_padding(EntryMask<Keys>& mask) const {
    const Bias& bias = problem.bias;
    const int lane = lane_index();
    const bool neutral[2] = {(staged_bias.words[0] != 0) == (bias.dtype == DType::boolean),
                             (staged_bias.words[1] != 0) == (bias.dtype == DType::boolean)};
    const unsigned ballots[2] = {__ballot_sync(kWholeWarp, neutral[0]),
                                 __ballot_sync(kWholeWarp, neutral[1])};
    const bool does_nothing = (ballots[0] & ballots[1]) == ~0u;
    mask.covers_bias = does_nothing || bias.dtype == DType::boolean;
    if (does_nothing || !mask.covers_bias) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned own = Transposed ? (neutral[half] ? ~0u : 0u)
                                      : (lane % 4 < 2 ? ballots[0] : ballots[1]) >> lane % 2 * 16;
      mask.bits[half][0] = mask.all ? own : own & mask.bits[half][0];
    }
    mask.all = false;
  }

  INSTRIDE_DEVICE int query_head(const QueryRow& row) const {
    return Transposed ? step_head : min(row.head, tile.head_end - 1);
  }

  INSTRIDE_DEVICE std::int64_t bias_line(const QueryRow& row) const {
    const Bias& bias = problem.bias;
    return tile.batch * bias.stride[kBatch] + query_head(row) * bias.stride[kHead] +
           clamp(row.query, 0, bias.last_query) * bias.stride[kQuery];
  }

  INSTRIDE_DEVICE float head_value(const Operand& values, const QueryRow& row) const {
    return read_value<T>(values, tile.batch, query_head(row));
  }

  template <int Keys>
  INSTRIDE_DEVICE void scale_and_cap(Accumulator<Keys>& scores, Accumulator<Keys>* gradient) const {
    const float scale = problem.scale * problem.k_scale.of(tile.kv_head);
    const Softcap softcap{problem.softcap};
    if (!softcap.on()) return scores.scale_rows({scale, scale});
    const float inner = softcap.inner_scale(scale);
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      scores.values[i] = softcap.logit(scores.values[i] * inner,
                                       gradient != nullptr ? &gradient->values[i] : nullptr);
    }
  }

  template <int Keys>
  INSTRIDE_DEVICE void apply_bias(Accumulator<Keys>& scores, int first_key) const {
    if (problem.bias.dtype == DType::boolean) {
      apply_bias_of<unsigned char>(scores, first_key);
    } else if (problem.bias.is_float32()) {
      apply_bias_of<float>(scores, first_key);
    } else {
      apply_bias_of<T>(scores, first_key);
    }
  }

  template <int Keys>
  INSTRIDE_DEVICE void add_alibi(Accumulator<Keys>& scores, int first_key) const {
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
  INSTRIDE_DEVICE void apply_bias_of(Accumulator<Keys>& scores, int first_key) const {
    const Bias& bias = problem.bias;
    const auto apply = [&](int half, auto value_of_entry) {
#pragma unroll
      for (int entry = 0; entry < scores.kPerRow; ++entry) {
        const Stored value = value_of_entry(entry);
        float& score = scores.at(half, entry);
        if constexpr (std::is_same_v<Stored, unsigned char>) {
          score = value != 0 ? score : -kInfinity;
        } else {
          score += static_cast<float>(value);
        }
      }
    };
    if (sizeof(Stored) <= 2 && staged_bias.form == BiasStaging::lines) {
      wait_for_copies();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        apply(half,
              [&](int entry) { return staged_bias.at<Stored, Keys, Transposed>(half, entry); });
      }
      return;
    }
    const bool contiguous =
        bias.stride[kKey] == 1 && first_key >= 0 && first_key + Keys <= bias.last_key + 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Stored* line = static_cast<const Stored*>(bias.data) + bias_line(own_row(half));
      if (contiguous) {
        apply(half, [&](int entry) { return __ldg(line + first_key + scores.column(entry)); });
      } else {
        apply(half, [&](int entry) {
          return __ldg(line + clamp(first_key + scores.column(entry), 0, bias.last_key) *
                                  bias.stride[kKey]);
        });
      }
    }
  }
};

}  // namespace instride::attention
