// From the gradients of the indexer's scores to those of its queries, keys and weights.
#pragma once

#include "sparse/gpu/columns.cuh"
#include "sparse/gpu/key_grad_passes.cuh"

namespace instride::sparse {

/// The accumulators of dk are at the start of the workspace.
struct IndexerBackward {
  Indexer indexer;
  Columns columns;
  IndexerGradients gradients;
  /// On every score's gradient: one number from the host and, unless null, one on the device.
  float host_factor = 1;
  const float* device_factor = nullptr;

  /// `add_rows(dk)` calls `add` once for every row, as often as `accumulate` asks.
  template <class AddRows>
  Status run(const Launch& launch, AddRows add_rows) const {
    const KeyGradPasses passes{dk_layout(indexer, gradients)};
    INSTRIDE_TRY(passes.clear(launch));
    INSTRIDE_TRY(passes.accumulate(launch, add_rows));
    return passes.round_into(gradients.dk, launch);
  }

  /// Row 0 of `dscores` is the first of `rows`. Columns that have no key are not read.
  Status add(const KeyGrads& dk, const Strided<2>& dscores, Range rows, const Launch& launch) const;
};

}  // namespace instride::sparse
