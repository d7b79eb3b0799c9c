// Puts rows' slots in the order of their keys, roughly.
//
// Where the sums of dkv outgrow L2, nearly every addition goes to memory and back. Blocks that all
// sweep the keys in one direction add to the same part of the sums at the same time. Each wave
// of blocks turns back from where the last one ended.
#pragma once

#include "core/launch.hpp"
#include "sparse/gpu/key_grad_passes.cuh"

namespace instride::sparse {

class OrderedSlots {
 public:
  OrderedSlots(const Attention& p, const SumsSpace& sums, const DeviceFacts& device);

  /// How many rows are ordered at once, or 0 if ordering would not pay.
  int rows() const { return rows_; }
  /// At most half of dkv's.
  std::size_t bytes() const { return sizeof(int) * rows_ * (count_ + std::size_t{1}); }

  /// Replaces the slots of up to `rows()` rows by their valid ones, kept in `scratch`. With no
  /// `wave_rows` all rows go in one direction.
  Status order(Attention& p, int wave_rows, void* scratch, const Launch& launch) const;

  /// How many of the rows that are `left` to launch together. Some multiprocessors are faster than
  /// others, and within a few waves they would be sweeping different parts of the sums.
  int next_launch(int left, int wave_rows) const {
    return passes_l2_ && wave_rows > 0 && left >= 3 * wave_rows ? 2 * wave_rows : left;
  }

 private:
  int rows_ = 0, count_;
  bool passes_l2_;
};

}  // namespace instride::sparse
