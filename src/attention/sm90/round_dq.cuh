// Turns the fused pass's float32 sums into dq.
#pragma once

#include "attention/gpu/pass.cuh"
#include "attention/sm90/dq_sums.hpp"
#include "device/launch.cuh"

namespace instride::attention::sm90 {

struct RoundParams {
  Problem problem;
  Schedule schedule;
  DqSums sums;
  Operand dq;
  device::RowFormat format;
};

/// A block for each block of the sums, whose threads hold it as the fused pass's did. The last
/// come first, being still in L2.
template <class T, int Columns>
__global__ void __launch_bounds__(128) round_dq_kernel(const __grid_constant__ RoundParams params) {
  using namespace device;
  const Tile tile = params.schedule.tile(params.problem, gridDim.x - 1 - blockIdx.x);
  wait_for_previous_kernel();
  if (tile.steps == 0) return;
  const int length = tile.mask.keys - tile.mask.diagonal;
  const auto* source = reinterpret_cast<const float4*>(
      params.sums.block(tile.first_head, params.sums.first_block(tile.batch, tile.query_outer),
                        length - tile.first_query - DqSums::kQueries));
  Accumulator<Columns> dq;
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i) {
    const float4 four =
        __ldcs(source + ((i / 8 * 4 + warp_index()) * 8 + i % 8) * 32 + lane_index());
    dq.values[4 * i] = four.x;
    dq.values[4 * i + 1] = four.y;
    dq.values[4 * i + 2] = four.z;
    dq.values[4 * i + 3] = four.w;
  }
  const float scale = params.problem.scale;
  WarpRows<T, false>{params.problem, params.schedule, tile, 16 * warp_index()}.store(
      dq, {scale, scale}, params.dq, params.format, ShuffleTranspose{});
}

template <class T, int Columns>
Status round_dq(const BackwardProblem& backward, const BackwardScratch& scratch,
                const Launch& launch) {
  Problem problem = backward.forward;
  problem.window = {};  // The diagonal then gives each tile its sequence's length.
  const RoundParams params{
      problem, Schedule::make(problem, {DqSums::kQueries, 64, false}, launch.device),
      DqSums::of(problem, scratch.sums), backward.dq, format_of(backward.dq, problem.head_size)};
  if (params.schedule.tiles == 0 || problem.queries.rows == 0) return {};
  return device::launch_kernel<round_dq_kernel<T, Columns>>(
      {dim3(params.schedule.tiles), 128, 0, true}, params, launch);
}

}  // namespace instride::attention::sm90
