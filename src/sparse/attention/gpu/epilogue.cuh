// The end of a row's online softmax, in both engines' forward kernels.
#pragma once

#include "device/softmax.cuh"
#include "sparse/gpu/access.cuh"

namespace instride::sparse {

/// `OnlineSoftmax` needs a positive scale. Any other is applied to the scores beforehand.
INSTRIDE_PORTABLE float softmax_scale(const Attention& p) { return p.scale > 0 ? p.scale : 1; }

/// From a whole warp: writes the LSE of one of the thread's two rows, unless its `head` is past the
/// last, and returns the factor on its output. Logits that are all -inf have no softmax, and give
/// NaN if the row `has_keys`.
template <class T>
INSTRIDE_DEVICE float finish_row(const Attention& p, const device::OnlineSoftmax& softmax, int half,
                                 int row, int head, bool has_keys) {
  const device::RowResult result = softmax.finish(half, softmax_scale(p));
  const float fault = has_keys && result.factor == 0 ? kNotANumber : 0;
  if (p.lse.present() && head < p.heads && device::lane_index() % 4 == 0) {
    *p.lse.at<float>(row, head) = result.lse + fault;
  }
  __syncwarp();
  if (!p.sinks.present()) return result.factor + fault;
  const float sink = read_number<T>(p.sinks, min(head, p.heads - 1));
  return softmax.finish(half, softmax_scale(p), sink).factor + fault;
}

}  // namespace instride::sparse
