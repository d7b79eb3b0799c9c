// The backward of the rare heads that a float32 LSE cannot serve, a warp to a head and with no
// tensor cores.
//
// Beside a huge logit an LSE has lost the log of the count of keys, and two orders of summing give
// logits that differ by more than 1. So a head takes its softmax again here, from the very logits
// that it then differentiates.
#pragma once

#include "sparse/attention/gpu/backward.cuh"

namespace instride::sparse {

/// A lane's columns of one head or key, with zeros past the last.
template <class T>
struct LaneColumns {
  static constexpr int kValueChunks = kValueSize / (8 * 32), kChunks = kValueChunks + 1;

  device::Chunk<T> chunks[kChunks];

  static INSTRIDE_DEVICE int column(int chunk) { return 8 * (32 * chunk + device::lane_index()); }

  /// `index` is of all the view's axes but the last.
  template <int Rank, class... Index>
  INSTRIDE_DEVICE LaneColumns(const Strided<Rank>& view, int columns, Index... index) {
    const auto read = [&](const T* first) {
      if (view.has_aligned_rows(2)) return device::Chunk<T>::load(first);
      return device::Chunk<T>::gather(8, [&](int i) { return first + i * view.stride[Rank - 1]; });
    };
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = column(i) < columns ? read(view.template at<const T>(index..., column(i)))
                                      : device::Chunk<T>{};
    }
    __syncwarp();
  }

  INSTRIDE_DEVICE float operator[](int index) const { return chunks[index / 8][index % 8]; }

  /// From the whole warp. Every layout sums in the same order.
  template <int Chunks = kChunks>
  INSTRIDE_DEVICE float dot(const LaneColumns& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * Chunks; ++i) sum = fmaf((*this)[i], other[i], sum);
    return device::warp_sum(sum);
  }

  INSTRIDE_DEVICE float dot_of_values(const LaneColumns& other) const {
    return dot<kValueChunks>(other);
  }
};

/// From a whole warp: overwrites the head's dq and adds to dkv. Returns its term of dsinks.
template <class T>
INSTRIDE_DEVICE float differentiate_fallback_head(const BackwardWork& work, int row, int head) {
  using Line = LaneColumns<T>;
  const AttentionBackward& problem = work.problem;
  const Attention& p = problem.forward;
  const Line q(p.q, p.head_size, row, head), dout(problem.dout, kValueSize, row, head);
  const float delta = dout.dot_of_values(Line(p.out, kValueSize, row, head));
  const float sign = p.scale < 0 ? -1 : 1, size = fabsf(p.scale);
  const int length = p.slots.length(row);
  const auto each_key = [&](auto use) INSTRIDE_INLINED {
#pragma unroll 1
    for (int slot = 0; slot < length; ++slot) {
      const int key = p.slots.key(row, slot, length);
      if (key < 0) continue;
      const Line kv(p.kv, p.head_size, key);
      use(key, kv, sign * q.dot(kv));
    }
  };

  // Row max and sum.
  float row_max = -device::kInfinity, total = 0;
  each_key([&](int, const Line&, float score) { row_max = fmaxf(row_max, score); });
  each_key([&](int, const Line&, float score) { total += expf((score - row_max) * size); });
  // The largest logit is rounded as forward rounds it.
  const float gap = sink_of<T>(p, head) - __fmul_rn(row_max, size) - logf(total);
  const float kept = 1 / (1 + expf(gap)), dlse = dlse_of(problem, row, head);

  // P and dS, then dq and dkv, a key at a time.
  float dq[Line::kChunks][8] = {};
  each_key([&](int key, const Line& kv, float score) INSTRIDE_INLINED {
    const float share = expf((score - row_max) * size) / total, probability = share * kept;
    const float ds = (probability * (dout.dot_of_values(kv) - delta) + share * dlse) * p.scale;
#pragma unroll
    for (int chunk = 0; chunk < Line::kChunks; ++chunk) {
      float terms[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        dq[chunk][i] = fmaf(ds, kv[8 * chunk + i], dq[chunk][i]);
        terms[i] = fmaf(ds, q[8 * chunk + i], probability * dout[8 * chunk + i]);
      }
      if (Line::column(chunk) < p.head_size) work.dkv.add(terms, key, Line::column(chunk));
    }
  });
#pragma unroll
  for (int chunk = 0; chunk < Line::kChunks; ++chunk) {
    if (Line::column(chunk) >= p.head_size) continue;
    const Strided<3>& target = problem.dq;
    device::Chunk<T>::round(dq[chunk]).store_global(target.at<T>(row, head, Line::column(chunk)),
                                                    target.stride[2], target.has_aligned_rows(2));
  }
  __syncwarp();
  return -delta / (1 + expf(-gap));
}

}  // namespace instride::sparse
