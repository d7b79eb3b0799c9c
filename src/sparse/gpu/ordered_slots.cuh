// Puts rows' slots in the order of their keys, roughly.
//
// Where the sums of dkv outgrow L2, nearly every addition goes to memory and back. Blocks that all
// sweep the keys in one direction add to the same part of the sums at the same time.
#pragma once

#include "core/launch.hpp"
#include "sparse/gpu/sums.cuh"

namespace instride::sparse {

class OrderedSlots {
 public:
  OrderedSlots(const Attention& p, const SumsSpace& sums, const DeviceFacts& device);

  /// How many rows are ordered at once, or 0 if ordering would not pay.
  int rows() const { return rows_; }
  /// At most half of dkv's.
  std::size_t bytes() const { return sizeof(int) * rows_ * (count_ + std::size_t{1}); }

  /// Replaces the slots of up to `rows()` rows by their valid ones, kept in `scratch`.
  Status order(Attention& p, void* scratch, const Launch& launch) const;

 private:
  int rows_ = 0, count_;
};

}  // namespace instride::sparse
