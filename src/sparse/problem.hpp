// Validated calls of the sparse family, as the engines receive them. At least one output has an
// element, but any other size may be 0.
//
// Views have their public tensors' axes. An axis of size 1, like every axis of an empty tensor, has
// stride 1 if it is the last, and 0 otherwise.
#pragma once

#include <instride/core.hpp>
#include <limits>

#include "core/integers.hpp"
#include "core/strided.hpp"

namespace instride::sparse {

/// An MLA key is the 512 latent columns that are also its value, and may add 64 RoPE columns.
inline constexpr int kValueSize = 512, kMaxHeadSize = 576, kIndexSize = 128;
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

/// The keys that each row names.
struct Slots {
  Strided<2> indices;  ///< (T, K), int32 or int64.
  Integers lengths;    ///< Null when every slot counts.
  int count = 0;       ///< K.
  int keys = 0;        ///< S.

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
                                   ? *indices.at<const std::int64_t>(row, slot)
                                   : *indices.at<const std::int32_t>(row, slot);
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
  Strided<3> q;
  Strided<2> kv;
  Strided<3> out;
  Strided<2> lse;    ///< May be absent in forward.
  Strided<1> sinks;  ///< May be absent.
  Slots slots;
  float scale = 1;  ///< Finite, of any sign.
};

struct AttentionBackward {
  Attention forward;
  Strided<3> dout, dq;
  Strided<2> dkv;
  Strided<1> dsinks;  ///< May be absent, as may `dlse`.
  Strided<2> dlse;
  bool deterministic = false;
  bool sorts_slots = false;  ///< Set by the choice of kernels.
};

struct Indexer {
  DType dtype = DType::bfloat16;  ///< The description's. q and k have it, or else uint8.
  int rows = 0, heads = 0;
  Strided<3> q;
  Strided<2> k, weights;  ///< With fewer than two keys, k's row stride is `kIndexSize`.
  Strided<2> q_scales;    ///< May be absent, as may `k_scales`.
  Strided<1> k_scales;
  Ranges ranges;
  float scale = 1;

  INSTRIDE_PORTABLE bool is_e4m3() const { return q.dtype == DType::uint8; }
};

struct Scores {
  Indexer indexer;
  Strided<2> scores;
  bool fills = true;  ///< If not, what lies outside a row's range need not be written.
};

struct IndexerGradients {
  Strided<3> dq;
  Strided<2> dk, dweights;
  bool deterministic = false;
};

struct ScoresBackward {
  Indexer indexer;
  Strided<2> dscores;
  IndexerGradients gradients;
};

/// Indices count from column 0, not from the range's start.
struct Topk {
  int rows = 0, count = 0;
  Strided<2> scores, values, indices;
  Ranges ranges;
};

/// Scores and then top-k, which host/indexer_topk.cpp composes from an engine's own.
struct IndexerTopk {
  Indexer indexer;
  int count = 0;
  Strided<2> values, indices;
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
