// Validated calls, as the engines receive them, and the engines' entry points.
#pragma once

#include "attention/common/problem.hpp"
#include "core/launch.hpp"

namespace instride::cache {

using attention::kColumn, attention::KvScale, attention::Operand, attention::Pages,
    attention::Sequence, attention::Side;

/// Of the rows in a call, and of the elements in a row.
inline constexpr int kMaxCount = 1 << 30;

struct Array : Operand {
  bool aligned = false;  ///< Each row is contiguous and starts on a 16-byte boundary.
};

/// The keys or the values of an `Append`.
struct Transfer {
  Array source, cache;  ///< A cache of uint8 holds E4M3.
  KvScale scale;
  int size = 0;  ///< Of a head.
};

struct Append {
  /// Where one new row lies and where it goes, for `Operand::at`.
  struct Move {
    bool kept = false;
    Pages::Place from{}, to{};
    int sequence = 0;
  };

  int batch = 0, heads = 0;
  int rows = 0;        ///< New ones in all sequences, used or not. 0 when there is no sequence.
  Divisor dense_rows;  ///< In one sequence of a dense batch.
  Side fresh;
  Integers lengths;  ///< With the new rows.
  int room = 0;      ///< The positions that each sequence has.
  Pages pages;
  Transfer transfers[2];
  Integers slots;  ///< If given, these place the rows, and `pages` has no table.

  INSTRIDE_PORTABLE Move move(int row) const {
    if (slots.data != nullptr) return move_to_slot(row);
    const int index = fresh.varlen() ? varlen_sequence_of(row) : dense_rows.divide(row);
    const Sequence sequence = fresh.sequence(index);
    const int own = row - (fresh.varlen() ? sequence.outer : index * fresh.rows);
    if (own < 0 || own >= sequence.length) return {};

    // Clamping a length to the room would move the new rows onto old ones.
    const int position =
        lengths.read_clamped(index, 0, 2 * attention::kMaxRows) - sequence.length + own;
    if (position < 0 || position >= room) return {};
    const Pages::Place to = pages.place(index, position);
    return {to.exists(), {sequence.outer, own}, to, index};
  }

  /// Whether a sequence's offsets or count are bad, so that NaN takes the place of its rows. Either
  /// offset of a fall may be the bad one, so the sequences on both sides are spoiled too.
  INSTRIDE_PORTABLE bool is_spoiled(int index) const {
    if (!fresh.has_valid_length(index)) return true;
    if (!fresh.varlen()) return false;
    const std::int64_t begin = fresh.offsets.read(index), end = fresh.offsets.read(index + 1);
    if (begin < 0 || begin > end || end > fresh.rows) return true;
    return (index > 0 && fresh.offset(index - 1) > begin) ||
           (index + 1 < batch && fresh.offset(index + 2) < end);
  }

 private:
  INSTRIDE_PORTABLE Move move_to_slot(int row) const {
    const std::int64_t slot = slots.read(row), size = pages.size.value();
    if (slot < 0 || slot >= pages.count * size) return {};
    const std::int64_t page = slot / size;
    return {true, {0, row}, {static_cast<int>(page), static_cast<int>(slot - page * size)}};
  }

  /// The last that starts at or before `row`, or the first. Some sequence, if the offsets fall.
  INSTRIDE_PORTABLE int varlen_sequence_of(int row) const {
    int low = 0;
    for (int high = batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      (fresh.offset(middle) <= row ? low : high) = middle;
    }
    return low;
  }
};

/// One head of one query, which is what a merge works on.
struct HeadRow {
  int outer, row, head;

  template <class T>
  INSTRIDE_PORTABLE T* in(const Operand& operand) const {
    return operand.at<T>(outer, row, head);
  }
};

struct Part {
  Array out;
  Operand lse;
};

struct Merge {
  DType narrow = DType::bfloat16;  ///< Of the arrays that are not float32, if there are any.
  int head_rows = 0, size = 0;
  Divisor heads, rows;
  Part a, b, merged;

  INSTRIDE_PORTABLE HeadRow head_row(int number) const {
    const int query = heads.divide(number);
    const int outer = rows.divide(query);
    return {outer, query - outer * rows.value(), number - query * heads.value()};
  }
};

/// The weights come from the parts, so `forward.merged`, which is rounded, is not read.
struct MergeBackward {
  Merge forward;
  Array dout;
  Operand dlse;  ///< Null when absent.
  Part da, db;
};

namespace gpu {
Status append_copy(const Append& problem, const Launch& launch);
Status append_e4m3(const Append& problem, const Launch& launch);
template <bool Aligned>
Status merge(const Merge& problem, const Launch& launch);
template <bool Aligned>
Status merge_backward(const MergeBackward& problem, const Launch& launch);
}  // namespace gpu

namespace cpu {
Status append(const Append& problem, const Launch& launch);
Status merge(const Merge& problem, const Launch& launch);
Status merge_backward(const MergeBackward& problem, const Launch& launch);
}  // namespace cpu

}  // namespace instride::cache
