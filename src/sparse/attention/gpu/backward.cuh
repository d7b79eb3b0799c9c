// What both engines' backward kernels share, and their preprocess and postprocess.
#pragma once

#include "sparse/gpu/access.cuh"
#include "sparse/gpu/key_grad_passes.cuh"

namespace instride::sparse {

/// What the preprocess leaves for one head of one row.
struct alignas(8) LseDelta {
  /// Minus the LSE with the sink, in base 2. -inf for a head that an engine's kernel leaves out.
  float shift;
  float delta;  ///< out . dout, less the part of dlse. NaN if `shift` is.

  INSTRIDE_DEVICE bool is_used() const { return shift != -device::kInfinity; }

  /// `scale2` is the scale in base 2. Rounding could push a probability past 1, and on to infinity.
  INSTRIDE_DEVICE float probability(float score, float scale2) const {
    return device::fast_exp2(device::at_most(fmaf(score, scale2, shift), 0));
  }
};

template <class T>
INSTRIDE_DEVICE float sink_of(const Attention& p, int head) {
  return p.sinks.present() ? read_number<T>(p.sinks, head) : -device::kInfinity;
}

INSTRIDE_DEVICE float dlse_of(const AttentionBackward& problem, int row, int head) {
  return problem.dlse.present() ? *problem.dlse.at<const float>(row, head) : 0;
}

struct BackwardWork {
  AttentionBackward problem;
  const LseDelta* lse_delta;  ///< (T, H), compact.
  KeyGrads dkv;               ///< Cleared.
};

/// Queues an engine's kernel, which writes all of dq and adds to dkv. There are rows and
/// heads. A head whose `LseDelta` is NaN gets a dq of NaN, unless its row's length is 0.
using BackwardKernel = Status (*)(const BackwardWork& work, const Launch& launch);

/// Runs the preprocess and `kernel`, and writes dkv and dsinks. `wave_rows` is how many rows the
/// GPU takes at once, for a kernel with one block on an SM, and 0 for any other.
Status run_backward(const AttentionBackward& problem, BackwardKernel kernel, const Launch& launch,
                    int wave_rows = 0);

/// Replaces the slots of up to `space.sorted_rows` rows by their valid ones, roughly in the order
/// of their keys. With no `wave_rows` all rows go in one direction.
Status sort_slots(Attention& p, int wave_rows, const BackwardWorkspace& space,
                  const Launch& launch);

}  // namespace instride::sparse
