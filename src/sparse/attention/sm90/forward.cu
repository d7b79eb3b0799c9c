// Sparse attention's forward on Hopper.
//
// Warp roles. One block a multiprocessor takes items in turn, each 64 heads of one row. Warpgroup 0
// holds q in registers, and turns keys into weights. Warpgroups 1 and 2 each hold half of the
// output's columns. They multiply weights by values, and refill each stage that they finish with.
//
// Tiles. Three stages of 64 by 576 carry an item's q, and then its keys. A tile's weights overwrite
// its last panel, which holds no values.
//
// Barriers. For each stage `loaded`, which the scorer waits for, and `weighed`, which the others
// do. A named barrier for the scorer and one for the others, before either overwrites a stage.
#include "sparse/attention/sm90/forward_transposed.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm90 {
namespace {

/// `warp` is one of the eight of warpgroups 1 and 2.
template <class T, int D>
INSTRIDE_DEVICE void add_values(const ForwardParams& params, ForwardStorage<T, D>& shared,
                                int warp) {
  constexpr int kColumns = kValueSize / 2;
  const Attention& p = params.p;
  Loader<T, D> loader(params, shared, warp);
  PipelineState<kStages> cursor;
  float factors[2];
  const auto wait_for_stage = [&] {
    shared.weighed[cursor.stage()].wait(cursor.parity());
    const float* own =
        shared.factors[cursor.stage()] + warp % 4 * 16 + (unhoisted(lane_index()) & 31) / 4;
    factors[0] = own[0], factors[1] = own[8];
  };
  const auto refill = [&] {
    loader.fill(cursor.stage());
    cursor.advance();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.fill(stage);
  shared.weighed[0].wait(0);
  refill();
  for (int item = blockIdx.x; item < params.items; item += gridDim.x) {
    Accumulator<kColumns> out = {};
#pragma unroll 1
    for (bool is_last = false; !is_last;) {
      const int stage = cursor.stage();
      wait_for_stage();
      if (warp_any(factors[0] != 1 || factors[1] != 1)) out.scale_rows(factors);
      pin(out);
      wgmma_start(out, k_major(shared.weights(stage)),
                  mn_major(shared.stages[stage].template part<kColumns>(warp / 4)), true);
      is_last = shared.is_last[stage] != 0;
      wgmma_wait<0>(out);
      named_sync<32 * kLoaderWarps>(1);
      refill();
    }
    wait_for_stage();
    __syncwarp();
    refill();
    const auto target = [&](int half) {
      const int head = params.first_head_of(item) + warp % 4 * 16 + out.row(half);
      return GlobalRow<T>{p.out.at<T>(params.row_of(item), head, warp / 4 * kColumns),
                          head < p.heads};
    };
    warp_store<T>(out, factors, row_format(p.out, kColumns), target, ShuffleTranspose{});
  }
}

template <class T, int D>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  constexpr int kAtLaunch = 168, kScorerRegisters = 184, kAdderRegisters = 160;
  auto& shared = shared_storage<ForwardStorage<T, D>>();
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kScorerRegisters, kAtLaunch>();
    Scorer<T, D>(params, shared, warp).run();
  } else {
    set_registers<kAdderRegisters, kAtLaunch>();
    add_values<T, D>(params, shared, warp - 4);
  }
}

}  // namespace

Status forward(const Attention& p, const Launch& launch) {
  // mma.sync keeps up with the gather for the fewest heads. It also takes any scale.
  if (p.heads <= 16 || p.scale <= 0) return sm80::forward(p, launch);
  const int head_blocks = ceil_div(p.heads, kHeads);
  const ForwardParams params{p, Divisor(head_blocks), p.rows * head_blocks};
  return with_shape(p, [&]<class T, int D>() {
    const int blocks = min(params.items, launch.device.sm_count);
    const Grid grid{dim3(blocks), (p.heads <= kFewHeads ? 4 : 3) * kWarpgroupThreads,
                    kHopperBytes<ForwardStorage<T, D>>};
    if (p.heads <= kFewHeads) return launch_kernel<few_heads_kernel<T, D>>(grid, params, launch);
    return launch_kernel<forward_kernel<T, D>>(grid, params, launch);
  });
}

}  // namespace instride::sparse::sm90
