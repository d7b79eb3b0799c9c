// A pass of attention backward (see gpu/pass.cuh) on Ampere and later.
//
// Warp roles. One block a tile. Its warps all load, and each owns 16 rows. Gradients wider than
// kPartColumns are split across the grid's y, and each part recomputes dS.
//
// Tiles. The rows' operands stay in shared memory; a step takes kStep rows of the other two, in
// kStages buffers. With two, a step loads under the one before.
//
// Barriers. One block-wide barrier a step, and a second if there is one buffer.
#pragma once

#include "attention/common/backward/pass.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"

namespace instride::attention::sm80 {

using namespace device;

struct BackwardParams {
  PassParams pass;
  RowFormat q, k, v, out;
};

template <class Config>
struct BackwardStorage {
  using T = typename Config::Element;
  static constexpr int kRows = 16 * Config::kWarps;

  SharedTile<T, kRows, Config::kHeadSize> q;
  SharedTile<T, kRows, Config::kValueSize> out;
  SharedTile<T, Config::kStep, Config::kHeadSize> k[Config::kStages];
  SharedTile<T, Config::kStep, Config::kValueSize> v[Config::kStages];
  SharedStatistics<Config::kTransposed ? Config::kStep : kRows, Config::kGeneral>
      statistics[Config::kStages];
  Tile tile;
};

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  using T = typename Config::Element;
  constexpr int kBlockThreads = 32 * Config::kWarps;
  constexpr int kStep = Config::kStep;
  constexpr int kSlopeColumns = min(Config::kHeadSize, Config::kPartColumns);
  constexpr int kWeightColumns = min(Config::kValueSize, Config::kPartColumns);
  const PassParams& pass = params.pass;
  const Problem& problem = pass.problem;
  auto& shared = shared_storage<BackwardStorage<Config>>();
  if (threadIdx.x == 0) shared.tile = pass.schedule.tile(problem, blockIdx.x);
  __syncthreads();
  const Tile& tile = shared.tile;
  if (tile.steps == 0) return;

  const auto load_rows = [&](auto& target, const Operand& operand, const RowFormat& format) {
    block_copy<kBlockThreads>(target, format, [&](int index) {
      const QueryRow row = pass.schedule.row(tile, index);
      return GlobalRow<const T>{operand.at<T>(tile.query_outer, row.query, row.head), row.used};
    });
  };
  const auto load_step = [&](const StepPlace& at, int stage) {
    block_copy<kBlockThreads>(shared.k[stage], params.k,
                              problem.k.at<const T>(tile.key_outer, 0, at.head), problem.k.row,
                              at.first_key);
    block_copy<kBlockThreads>(shared.v[stage], params.v,
                              problem.v.at<const T>(tile.key_outer, 0, at.head), problem.v.row,
                              at.first_key);
    if constexpr (Config::kTransposed) {
      shared.statistics[stage].template copy_step<kBlockThreads>(
          threadIdx.x, pass.statistics, tile.key_outer, at.first_key, at.head);
    }
  };
  load_rows(shared.q, problem.q, params.q);
  if (Config::kFromSlopes) load_rows(shared.out, problem.out, params.out);
  if constexpr (!Config::kTransposed) {
    shared.statistics[0].template copy_rows<kBlockThreads>(threadIdx.x, pass.statistics,
                                                           pass.schedule, tile, 0);
  }

  WarpRows<T, Config::kGeneral, Config::kTransposed> rows{problem, pass.schedule, tile,
                                                          16 * warp_index()};
  PassSums<Config, kSlopeColumns, kWeightColumns> sums;
  StepWalk<Config> walk(pass, tile);
  load_step(walk.place(), 0);
  // Rows that face nothing get zeros whatever they hold.
  for (int stage = 0; walk.reaches({0, tile.key_end}); stage = (stage + 1) % Config::kStages) {
    const int first_key = walk.place().first_key;
    rows.step_head = walk.place().head;
    walk.advance();
    block_wait_for_copies();
    if (Config::kStages > 1 && walk.more()) load_step(walk.place(), stage ^ 1);

    Accumulator<kStep> scores[1] = {}, slopes[1] = {};
    warp_mma_nt(scores, shared.q, rows.first_row, shared.k[stage]);
    if (Config::kFromSlopes) warp_mma_nt(slopes, shared.out, rows.first_row, shared.v[stage]);
    const WarpStatistics<Config::kTransposed> statistics(
        shared.statistics[Config::kTransposed ? stage : 0], rows.first_row);
    differentiate<Config>(
        rows, first_key, rows.template kept_entries<kStep>(first_key, tile.unmasked),
        rows.template spared_entries<kStep>(first_key), statistics, scores[0], slopes[0]);
    Fragment<T, kStep> left;
    if constexpr (Config::kFromWeights) {
      left.round_from(scores[0]);
      warp_mma_nn<1>(&sums.from_weights, &left,
                     shared.v[stage].template part<kWeightColumns>(blockIdx.y));
    }
    if constexpr (Config::kFromSlopes) {
      left.round_from(slopes[0]);
      warp_mma_nn<1>(&sums.from_slopes, &left,
                     shared.k[stage].template part<kSlopeColumns>(blockIdx.y));
    }
    if (Config::kStages == 1 && walk.more()) {
      __syncthreads();
      load_step(walk.place(), 0);
    }
  }
  wait_for_copies();
  sums.store(rows, pass, ShuffleTranspose{}, blockIdx.y);
}

template <class Config>
Status launch_pass(const BackwardProblem& backward, const BackwardScratch& scratch,
                   const Launch& launch) {
  using Storage = BackwardStorage<Config>;
  const auto pass =
      PassParams::of<Config>(backward, scratch, Storage::kRows, Config::kStep, launch.device);
  if (pass.schedule.tiles == 0) return {};
  const Problem& p = pass.problem;
  const BackwardParams params{pass, format_of(p.q, p.head_size), format_of(p.k, p.head_size),
                              format_of(p.v, p.value_size), format_of(p.out, p.value_size)};
  const int parts =
      ceil_div(Config::kFromSlopes ? p.head_size : p.value_size, Config::kPartColumns);
  return launch_kernel<backward_kernel<Config>>(
      {dim3(pass.schedule.tiles, parts), 32 * Config::kWarps, kPortableBytes<Storage>}, params,
      launch);
}

}  // namespace instride::attention::sm80
