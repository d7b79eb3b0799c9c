// A validated attention call, as the engines receive it.
#pragma once

#include <instride/core.hpp>

#include "attention/common/dropout.hpp"
#include "attention/common/mask.hpp"
#include "core/integers.hpp"

namespace instride::attention {

/// Where a sequence lies in the tensors of one side (queries or keys).
struct Sequence {
  int outer;   ///< Its batch index when dense, its first row when packed.
  int length;  ///< Used rows.
  int span;    ///< Rows that it owns, used or not.
};

/// q, k, v, out or lse, with strides in elements. In a packed batch `outer` equals `row`, so one
/// formula addresses both forms. The stride of a size-1 axis is 0, or 1 for `column`.
struct Operand {
  void* data = nullptr;
  std::int64_t outer = 0, row = 0, head = 0, column = 0;
  bool wide = false;  ///< Holds float32, as out, dq, dk and dv may whatever the problem's type.

  template <class T>
  INSTRIDE_PORTABLE T* at(int outer_index, int row_index, int head_index) const {
    // No index that is used is negative, and unsigned ones multiply faster on a GPU.
    return static_cast<T*>(data) + static_cast<unsigned>(outer_index) * outer +
           static_cast<unsigned>(row_index) * row + static_cast<unsigned>(head_index) * head;
  }

  /// Whether each row of 16-bit elements is contiguous and starts on a 16-byte boundary.
  INSTRIDE_PORTABLE bool has_aligned_rows() const {
    return column == 1 && reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
           (outer | row | head) % 8 == 0;
  }
};

/// How the queries or the keys divide into sequences. Whatever the device-side values hold, every
/// sequence lies inside the tensor; faults.hpp says which results are then NaN.
struct Side {
  Integers offsets;  ///< Null when dense.
  Integers lengths;  ///< Null when every row is used.
  int rows = 0;      ///< S when dense, T when packed.

  INSTRIDE_PORTABLE bool packed() const { return offsets.data != nullptr; }

  /// In all the sequences of a batch.
  std::int64_t total_rows(int batch) const { return std::int64_t{rows} * (packed() ? 1 : batch); }

  /// A negative one, unless it is the first, stands for the end: the sequences before it keep their
  /// rows to themselves.
  INSTRIDE_PORTABLE int offset(int index) const {
    const std::int64_t value = offsets.read(index);
    if (index == 0 && value < 0) return 0;
    return static_cast<int>(min<std::uint64_t>(value, rows));
  }

  INSTRIDE_PORTABLE Sequence sequence(int index) const {
    const int outer = packed() ? offset(index) : index;
    const int span = packed() ? max(offset(index + 1) - outer, 0) : rows;
    return {outer, lengths.data != nullptr ? lengths.read_clamped(index, 0, span) : span, span};
  }

  /// Whether a sequence's two offsets lie inside the tensor, in order.
  INSTRIDE_PORTABLE bool has_valid_offsets(int index) const {
    if (!packed()) return true;
    const std::int64_t begin = offsets.read(index), end = offsets.read(index + 1);
    return 0 <= begin && begin <= end && end <= rows;
  }

  INSTRIDE_PORTABLE bool has_valid_length(int index) const {
    return lengths.data == nullptr || lengths.read(index) == sequence(index).length;
  }
};

/// The pages of the keys and values. Their side is then dense, with all that a row of the table can
/// name, and their operands' `outer` counts pages.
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
    const int entry = size.divide(key);
    return {page_named(entries.read(entry)), key - entry * size.value()};
  }

  /// -1 if there is none.
  INSTRIDE_PORTABLE int page_named(std::int64_t entry) const {
    return static_cast<std::uint64_t>(entry) < static_cast<unsigned>(count)
               ? static_cast<int>(entry)
               : -1;
  }
};

/// A float32 factor for each KV head. Null stands for 1.
struct CacheScale {
  const float* data = nullptr;
  std::int64_t head = 0;

  INSTRIDE_PORTABLE float of(int kv_head) const {
    return data != nullptr ? data[kv_head * head] : 1;
  }
};

/// One number for each sequence and query head: float32 or the problem's type. Null when absent.
struct HeadValues {
  const void* data = nullptr;
  std::int64_t batch = 0, head = 0;
  bool is_float32 = true;
};

/// Null when absent. Positions are clamped to `last_query` and `last_key`.
struct Bias {
  const void* data = nullptr;
  std::int64_t batch = 0, head = 0, query = 0, key = 0;
  int last_query = 0, last_key = 0;
  DType dtype = DType::float32;
};

/// `out` has at least one element. `batch` may be 0 when packed; `keys.rows` may be 0, and then
/// `k.data` and `v.data` may be null.
struct Problem {
  DType dtype = DType::bfloat16;
  int batch = 0, heads = 0, kv_heads = 0, head_size = 0, value_size = 0;
  Side queries, keys;
  Operand q, k, v, out;
  Operand lse;  ///< Null when not wanted.
  Window window;
  float scale = 1;
  float softcap = 0;  ///< 0 when off.
  HeadValues sinks, alibi_slopes;
  Bias bias;
  Dropout dropout;
  bool deterministic = false;
  Pages pages;
  bool e4m3 = false;  ///< k and v hold codes, and their strides count bytes.
  CacheScale k_scale, v_scale;
  /// A GPU engine's main kernel leaves sequences of at most this many queries to the split kernel.
  int most_split_queries = 0;

  /// Whether keys and values need more than a plain copy of a run of rows.
  INSTRIDE_PORTABLE bool has_cache() const { return pages.present() || e4m3; }

  /// Whether something is added to the scaled products, which can then be huge in a whole row.
  INSTRIDE_PORTABLE bool has_additive_terms() const {
    return (bias.data != nullptr && bias.dtype != DType::boolean) || alibi_slopes.data != nullptr;
  }

  /// Whether the weights are the softmax of the products under a positive scale, and no more.
  INSTRIDE_PORTABLE bool has_plain_scores() const {
    return scale > 0 && softcap == 0 && bias.data == nullptr && alibi_slopes.data == nullptr &&
           !dropout.on() && !e4m3;
  }
};

/// A backward call. `forward.out` and `forward.lse` are inputs. At least one output has an element,
/// but `forward.batch` and the rows of either side may be 0, and empty tensors may be null.
struct BackwardProblem {
  Problem forward;
  Operand dout, dq, dk, dv;
  Operand dlse;       ///< Null when absent.
  HeadValues dsinks;  ///< An output. Null when not wanted.
  /// An output, null when not wanted. Entries that no kept score reads become 0. Its batch and head
  /// strides are 0 exactly where it has size 1.
  Bias dbias;
};

}  // namespace instride::attention
