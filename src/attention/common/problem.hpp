// A validated attention call, as the engines receive it.
#pragma once

#include "attention/common/dropout.hpp"
#include "attention/common/mask.hpp"
#include "core/integers.hpp"
#include "core/strided.hpp"

namespace instride::attention {

/// Where a sequence lies in the tensors of one side (queries or keys).
struct Sequence {
  int outer;   ///< Its batch index when dense, its first row when varlen.
  int length;  ///< Used rows.
  int span;    ///< Rows that it owns, used or not.
};

/// Any tensor of a call. In a varlen batch the outer stride equals the row stride, so one formula
/// addresses both forms. The stride of a size-1 axis is 0, or 1 for the columns.
using Operand = Strided<4>;
inline constexpr int kOuter = 0, kRow = 1, kHead = 2, kColumn = 3;
/// The same axes in a bias, the sinks and the ALiBi slopes.
inline constexpr int kBatch = kOuter, kQuery = kRow, kKey = kColumn;

/// How the queries or the keys divide into sequences. Whatever the device-side values hold, every
/// sequence lies inside the tensor; faults.hpp says which results are then NaN.
struct Side {
  Integers offsets;  ///< Null when dense.
  Integers lengths;  ///< Null when every row is used.
  int rows = 0;      ///< S when dense, T when varlen.

  INSTRIDE_PORTABLE bool varlen() const { return offsets.data != nullptr; }

  /// In all the sequences of a batch.
  std::int64_t total_rows(int batch) const { return std::int64_t{rows} * (varlen() ? 1 : batch); }

  /// A negative one, unless it is the first, stands for the end: the sequences before it keep their
  /// rows to themselves.
  INSTRIDE_PORTABLE int offset(int index) const {
    const std::int64_t value = offsets.read(index);
    if (index == 0 && value < 0) return 0;
    return static_cast<int>(min<std::uint64_t>(value, rows));
  }

  INSTRIDE_PORTABLE Sequence sequence(int index) const {
    const int outer = varlen() ? offset(index) : index;
    const int span = varlen() ? max(offset(index + 1) - outer, 0) : rows;
    return {outer, lengths.data != nullptr ? lengths.read_clamped(index, 0, span) : span, span};
  }

  /// Whether a sequence's two offsets lie inside the tensor, in order.
  INSTRIDE_PORTABLE bool has_valid_offsets(int index) const {
    if (!varlen()) return true;
    const std::int64_t begin = offsets.read(index), end = offsets.read(index + 1);
    return 0 <= begin && begin <= end && end <= rows;
  }

  INSTRIDE_PORTABLE bool has_valid_length(int index) const {
    return lengths.data == nullptr || lengths.read(index) == sequence(index).length;
  }
};

/// A paged KV cache. The keys' side is then dense, with all the rows that a row of the table can
/// name, and the outer axis of k and v counts pages.
struct Pages {
  /// For `Operand::at`.
  struct Place {
    int outer, row;

    /// False if the key's entry in the table names no page. Such a key and its value read as NaN.
    INSTRIDE_PORTABLE bool exists() const { return outer >= 0; }
  };

  Integers table;          ///< Of the first sequence. Null when there are no pages.
  std::int64_t batch = 0;  ///< From one sequence's entries to the next one's.
  Divisor size;
  int count = 0;  ///< If it is 0, so are the keys' rows.

  INSTRIDE_PORTABLE bool present() const { return table.data != nullptr; }

  INSTRIDE_PORTABLE Integers entries_of(int sequence) const {
    return {static_cast<const char*>(table.data) + sequence * batch * (table.wide ? 8 : 4),
            table.stride, table.wide};
  }

  /// Of a used key of the sequence with this `Sequence::outer`, with pages or without.
  INSTRIDE_PORTABLE Place place(int outer, int key) const {
    return present() ? place(entries_of(outer), key) : Place{outer, key};
  }

  INSTRIDE_PORTABLE Place place(const Integers& entries, int key) const {
    return place_in(entries.read(size.divide(key)), key);
  }

  /// Given the key's entry in the table.
  INSTRIDE_PORTABLE Place place_in(std::int64_t entry, int key) const {
    const bool is_page = static_cast<std::uint64_t>(entry) < static_cast<unsigned>(count);
    return {is_page ? static_cast<int>(entry) : -1, key - size.divide(key) * size.value()};
  }
};

/// The float32 scale of each KV head in an E4M3 KV cache. Absent, it is 1.
struct KvScale : Strided<1> {
  INSTRIDE_PORTABLE float of(int kv_head) const {
    return present() ? static_cast<const float*>(data)[kv_head * stride[0]] : 1;
  }
};

/// Positions are clamped to `last_query` and `last_key`.
struct Bias : Operand {
  int last_query = 0, last_key = 0;
};

/// `out` has at least one element. `batch` may be 0 when varlen; `keys.rows` may be 0, and then
/// `k.data` and `v.data` may be null.
struct Problem {
  DType dtype = DType::bfloat16;
  int batch = 0, heads = 0, kv_heads = 0, head_size = 0, value_size = 0;
  Side queries, keys;
  Operand q, k, v, out;  ///< `out` may be float32 whatever `dtype` is.
  Operand lse;           ///< Null when not wanted.
  Window window;
  float scale = 1;
  float softcap = 0;            ///< 0 when off.
  Operand sinks, alibi_slopes;  ///< By sequence and query head, in float32 or `dtype`.
  Bias bias;
  Dropout dropout;
  bool deterministic = false;
  Pages pages;
  bool e4m3 = false;  ///< The type of k and v, which their operands give as uint8.
  KvScale k_scale, v_scale;
  /// On a GPU, sequences of at most this many queries go to split-KV decode, and the main kernel
  /// skips them.
  int max_decode_queries = 0;

  /// Whether keys and values need more than a plain copy of a run of rows.
  INSTRIDE_PORTABLE bool has_kv_cache() const { return pages.present() || e4m3; }

  /// Whether something is added to the scaled scores, which can then be huge in a whole row.
  INSTRIDE_PORTABLE bool has_additive_terms() const {
    return (bias.present() && bias.dtype != DType::boolean) || alibi_slopes.present();
  }

  /// Whether P is the softmax of Q Kᵀ under a positive scale, and no more. Other calls need a
  /// general kernel.
  INSTRIDE_PORTABLE bool has_plain_scores() const {
    return scale > 0 && softcap == 0 && !has_positional_options() && !e4m3;
  }

  /// Whether an option needs to know a score's query and key.
  INSTRIDE_PORTABLE bool has_positional_options() const {
    return bias.present() || alibi_slopes.present() || dropout.on();
  }
};

/// A backward call. `forward.out` and `forward.lse` are inputs. At least one output has an element,
/// but `forward.batch` and the rows of either side may be 0, and empty tensors may be null.
struct BackwardProblem {
  Problem forward;
  Operand dout, dq, dk, dv;  ///< The last three may be float32.
  Operand dlse;              ///< Null when absent.
  Operand dsinks;            ///< An output. Null when not wanted.
  /// An output, null when not wanted. Entries that no kept score reads become 0. Its batch and head
  /// strides are 0 exactly where it has size 1.
  Bias dbias;
};

}  // namespace instride::attention
