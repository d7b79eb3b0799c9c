// From the gradients of the indexer's scores to those of its queries, keys and weights.
#pragma once

#include "sparse/gpu/columns.cuh"
#include "sparse/gpu/sums.cuh"

namespace instride::sparse {

/// A caller runs `begin`, `add` once for every row, and `finish`. The sums of dk are at the start
/// of the workspace.
struct IndexerBackward {
  Indexer indexer;
  Columns columns;
  IndexerGradients gradients;
  /// On every score's gradient: one number from the host and, unless null, one on the device.
  float host_factor = 1;
  const float* device_factor = nullptr;

  SumsSpace space() const { return {indexer.ranges.keys, kIndexSize, gradients.deterministic}; }

  /// Takes the scores' gradients of all rows, if no row names a key twice. If they are absent, a
  /// row's add up to at most 2 in magnitude, and are 0 unless `lse` has a head that is not
  /// infinite.
  Status begin(const Array& dscores, const Array& lse, int lse_heads, const Launch& launch) const;

  /// Row 0 of `dscores` is the first of `rows`. Columns that have no key are not read.
  Status add(const Array& dscores, Range rows, const Launch& launch) const;

  Status finish(const Launch& launch) const { return space().round_into(gradients.dk, launch); }
};

}  // namespace instride::sparse
