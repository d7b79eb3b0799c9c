// The LSE and delta of a warp's 16 query rows, in the dQ pass.
//
// They are read from the workspace, or computed here and left there for the other passes. The pass
// holds dO anyway, so that saves reading it once, and hides the reading of O.
#pragma once

#include "attention/common/row_format.cuh"
#include "attention/sm90/backward/producer.cuh"

namespace instride::attention::sm90 {

/// Loads when it is made, so that `finish` can come after a wait.
template <class Config>
class RowLseDelta {
 public:
  using T = typename Config::Element;
  using Rows = WarpRows<T, Config::kGeneral>;

  /// A row that is not used reads one that is, and drops it.
  INSTRIDE_DEVICE RowLseDelta(const BackwardParams& params, const Rows& rows) {
    const Tile& tile = rows.tile;
    const auto address = [&]<class Element>(const Operand& operand, int half) {
      const QueryRow row = rows.own_row(half);
      return operand.at<Element>(tile.query_outer, max(row.query, 0),
                                 min(row.head, tile.head_end - 1));
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      used_[half] = rows.own_row(half).used;
      stored_[half] = address.template operator()<LseDelta>(params.pass.lse_delta, half);
      if (Config::kGeneral && params.pass.lse_delta.has_residuals()) {
        residuals_[half] = *params.pass.lse_delta.residual_of(stored_[half]);
      }
    }
    if (!params.forward_out.present()) {
      loaded_[0] = *stored_[0];
      loaded_[1] = *stored_[1];
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = lane_index() % 4 * 8;
      const T* out = address.template operator()<T>(params.forward_out, half) + own;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (32 * i + own < rows.problem.value_size) out_[half][i] = Chunk<T>::load(out + 32 * i);
      }
      loaded_[half].neg_lse = *address.template operator()<float>(rows.problem.lse, half);
    }
    if (!params.dlse.present()) return;
    loaded_[0].delta = *address.template operator()<float>(params.dlse, 0);
    loaded_[1].delta = *address.template operator()<float>(params.dlse, 1);
  }

  /// Sums in the order of `Preprocess`, for the same bits.
  INSTRIDE_DEVICE WarpLseDelta<false> finish(const BackwardParams& params, const Rows& rows,
                                             const SharedTile<T, 64, Config::kValueSize>& dout) {
    if (params.forward_out.present()) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const int half = i % 2, row = rows.first_row % 64 + Accumulator<16>::row(half);
        const int offset = dout.offset(row, i / 2 * 4 + lane_index() % 4);
        sums[half] = add_dot(out_[half][i / 2], Chunk<T>::load(dout.bytes + offset), sums[half]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        loaded_[half] = LseDelta::of(loaded_[half].neg_lse, params.pass.lse_unit,
                                     quad_sum(sums[half]) - loaded_[half].delta);
        if (used_[half]) *stored_[half] = loaded_[half];
      }
    }
    WarpLseDelta<false> result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result.neg_lses.values[half] = used_[half] ? loaded_[half].neg_lse : 0;
      result.deltas.values[half] = used_[half] ? loaded_[half].delta : 0;
      result.residuals.values[half] = used_[half] ? residuals_[half] : 0;
    }
    return result;
  }

 private:
  static constexpr int kChunks = ceil_div(Config::kValueSize, 32);

  bool used_[2];
  LseDelta* stored_[2];
  LseDelta loaded_[2] = {};  ///< Or, until `finish`, the row's lse and dlse.
  float residuals_[2] = {};
  Chunk<T> out_[2][kChunks] = {};
};

}  // namespace instride::attention::sm90
