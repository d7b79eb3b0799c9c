// Validated calls of the sparse family, as the engines receive them. At least one output has an
// element, but any other size may be 0.
#pragma once

#include <instride/core.hpp>
#include <limits>

#include "core/integers.hpp"

namespace instride::sparse {

inline constexpr int kValueSize = 512, kMostHeadSize = 576, kIndexSize = 128;
inline constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();

/// What top-k leaves in a bad row. Any other index outside the keys is skipped, which would hide
/// the fault from whoever drops top-k's values.
inline constexpr std::int32_t kBadIndex = -1'999'999'999;

/// From this size on, a float32 LSE is too coarse to recompute 16-bit probabilities from.
inline constexpr float kHugeLse = 1024;

/// An E4M3 scale is applied after the ReLU, which is wrong for a negative one. That becomes NaN.
INSTRIDE_PORTABLE float checked_scale(float scale) {
  return std::bit_cast<float>(min(std::bit_cast<std::uint32_t>(scale), 0x7fffffffU));
}

/// A tensor of up to three axes, with strides in elements. An axis that it lacks or that has size 1
/// has the stride 0, or 1 for `column`, as has every axis of an empty tensor. Null when absent.
///
/// (T, H, D) uses all three; (S, D), (T, K) and (T, S) `row` and `column`; (T, H) `row` and `head`;
/// (H,) `head`; and (S,) `row`.
struct Array {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t row = 0, head = 0, column = 1;

  INSTRIDE_PORTABLE bool present() const { return data != nullptr; }

  INSTRIDE_PORTABLE std::int64_t index(int row_index, int head_index = 0,
                                       int column_index = 0) const {
    // No index that is used is negative, and unsigned ones multiply faster on a GPU.
    return static_cast<unsigned>(row_index) * row + static_cast<unsigned>(head_index) * head +
           static_cast<unsigned>(column_index) * column;
  }

  template <class T>
  INSTRIDE_PORTABLE T* at(int row_index, int head_index = 0, int column_index = 0) const {
    return static_cast<T*>(data) + index(row_index, head_index, column_index);
  }

  /// Whether each run of columns is contiguous and starts on a 16-byte boundary.
  INSTRIDE_PORTABLE bool has_aligned_rows() const {
    const int per_chunk = dtype == DType::uint8 ? 16 : dtype == DType::float32 ? 4 : 8;
    return column == 1 && reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
           (row | head) % per_chunk == 0;
  }
};

/// The keys that each row names.
struct Slots {
  Array indices;     ///< int32 or int64.
  Integers lengths;  ///< Null when every slot counts.
  int count = 0;     ///< K.
  int keys = 0;      ///< S.

  static constexpr int kSkipped = -1, kBad = -2;

  /// Negative if it is bad. It may pass K as far as S: a count of visible keys then serves for the
  /// results of top-k.
  INSTRIDE_PORTABLE int checked_length(int row) const {
    if (lengths.data == nullptr || count == 0) return count;
    const int most = max(count, keys), given = lengths.read_clamped(row, -1, most + 1);
    return given > most ? -1 : min(given, count);
  }

  INSTRIDE_PORTABLE bool is_bad(int row) const { return checked_length(row) < 0; }

  /// A bad row has every slot, so that its NaN reaches the gradient of any key that it names.
  INSTRIDE_PORTABLE int length(int row) const {
    const int checked = checked_length(row);
    return checked < 0 ? count : checked;
  }

  /// `kSkipped` or `kBad` for a slot without one. `row_length` is `length(row)`.
  INSTRIDE_PORTABLE int key(int row, int slot, int row_length) const {
    if (slot >= row_length) return kSkipped;
    const std::int64_t index = indices.dtype == DType::int64
                                   ? *indices.at<const std::int64_t>(row, 0, slot)
                                   : *indices.at<const std::int32_t>(row, 0, slot);
    if (index >= 0 && index < keys) return static_cast<int>(index);
    return index == kBadIndex ? kBad : kSkipped;
  }
};

/// The run of keys that each row has. Either vector may be null.
struct Ranges {
  Integers starts, ends;
  int keys = 0;  ///< S.

  INSTRIDE_PORTABLE bool is_bad(int row) const { return keys > 0 && !fits(given(row)); }

  /// A bad row has every key.
  INSTRIDE_PORTABLE Range of(int row) const {
    const Range range = given(row);
    return fits(range) ? range : Range{0, keys};
  }

 private:
  INSTRIDE_PORTABLE Range given(int row) const {
    return {starts.data != nullptr ? starts.read_clamped(row, -1, keys + 1) : 0,
            ends.data != nullptr ? ends.read_clamped(row, -1, keys + 1) : keys};
  }

  INSTRIDE_PORTABLE bool fits(Range range) const {
    return range.begin >= 0 && range.begin <= range.end && range.end <= keys;
  }
};

struct Attention {
  DType dtype = DType::bfloat16;
  int rows = 0, heads = 0, head_size = 0;
  Array q, kv, out;
  Array lse, sinks;  ///< Either may be absent, but for `lse` in backward.
  Slots slots;
  float scale = 1;  ///< Finite, of any sign.
};

struct AttentionBackward {
  Attention forward;
  Array dout, dq, dkv;
  Array dsinks, dlse;  ///< Either may be absent.
  bool deterministic = false;
};

struct Indexer {
  DType dtype = DType::bfloat16;  ///< The description's. q and k have it, or else uint8.
  int rows = 0, heads = 0;
  Array q, k, weights;       ///< With fewer than two keys, k's row stride is `kIndexSize`.
  Array q_scales, k_scales;  ///< Either may be absent.
  Ranges ranges;
  float scale = 1;

  INSTRIDE_PORTABLE bool is_e4m3() const { return q.dtype == DType::uint8; }
};

struct Scores {
  Indexer indexer;
  Array scores;
  bool fills = true;  ///< If not, what lies outside a row's range need not be written.
};

struct IndexerGradients {
  Array dq, dk, dweights;
  bool deterministic = false;
};

struct ScoresBackward {
  Indexer indexer;
  Array dscores;
  IndexerGradients gradients;
};

/// Indices count from column 0, not from the range's start.
struct Topk {
  int rows = 0, count = 0;
  Array scores, values, indices;
  Ranges ranges;
};

/// Scores and then top-k, which `chunks.hpp` composes from an engine's own.
struct IndexerTopk {
  Indexer indexer;
  int count = 0;
  Array values, indices;
};

struct Loss {
  Indexer indexer;
  /// `out` and `sinks` are absent. Without `slots.indices`, the slots are the indexer's ranges.
  Attention attention;
  float* loss = nullptr;         ///< Set in forward.
  const float* dloss = nullptr;  ///< Set in backward, as are the gradients.
  IndexerGradients gradients;
};

}  // namespace instride::sparse
