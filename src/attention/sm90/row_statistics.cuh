// The statistics of a warp's 16 query rows, in the pass for dq.
//
// They are read from the workspace, or computed here and left there for the other passes. The pass
// holds dO anyway, so that saves reading it once, and hides the reading of O.
#pragma once

#include "attention/sm90/backward_loader.cuh"

namespace instride::attention::sm90 {

/// Loads when it is made, so that `finish` can come after a wait.
template <class Config>
class RowStatistics {
 public:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral>;

  INSTRIDE_DEVICE RowStatistics(const BackwardParams& params, const Rows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = rows.own_row(half);
      const int outer = rows.tile.query_outer;
      if (!row.used) continue;
      if (params.forward_out.data == nullptr) {
        loaded_[half] = *params.pass.statistics.at<Statistics>(outer, row.query, row.head);
        continue;
      }
      loaded_[half].shift = *rows.problem.lse.template at<float>(outer, row.query, row.head);
      if (params.dlse.data != nullptr) {
        loaded_[half].delta = *params.dlse.at<float>(outer, row.query, row.head);
      }
      const T* out = params.forward_out.at<T>(outer, row.query, row.head) + lane_index() % 4 * 8;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (32 * i + lane_index() % 4 * 8 < rows.problem.value_size) {
          out_[half][i] = Chunk<T>::load(out + 32 * i);
        }
      }
    }
    __syncwarp();
  }

  /// Sums in the order of gpu/statistics.cu, for the same bits.
  INSTRIDE_DEVICE WarpStatistics<false> finish(const BackwardParams& params, const Rows& rows,
                                               const SharedTile<T, 64, Config::kValueSize>& dout) {
    if (params.forward_out.data != nullptr) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const int half = i % 2, row = rows.first_row % 64 + Accumulator<16>::row(half);
        const int offset = dout.offset(row, i / 2 * 4 + lane_index() % 4);
        sums[half] = add_dot(out_[half][i / 2], Chunk<T>::load(dout.bytes + offset), sums[half]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const QueryRow row = rows.own_row(half);
        const float delta = quad_sum(sums[half]) - loaded_[half].delta;
        if (row.used) loaded_[half] = Statistics::of(rows.problem, loaded_[half].shift, delta);
        if (row.used && lane_index() % 4 == 0) {
          *params.pass.statistics.at<Statistics>(rows.tile.query_outer, row.query, row.head) =
              loaded_[half];
        }
        __syncwarp();
      }
    }
    WarpStatistics<false> result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result.shifts.values[half] = loaded_[half].shift;
      result.deltas.values[half] = loaded_[half].delta;
    }
    return result;
  }

 private:
  static constexpr int kChunks = ceil_div(Config::kValueSize, 32);

  Statistics loaded_[2] = {};  ///< Or, until `finish`, the row's lse and dlse.
  Chunk<T> out_[2][kChunks] = {};
};

}  // namespace instride::attention::sm90
