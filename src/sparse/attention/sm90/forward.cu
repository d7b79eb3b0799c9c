// Sparse attention's forward with wgmma. All heads share one KV head (MQA), so heads are the rows
// of both GEMMs.
//
// Warp roles. One persistent block an SM takes work items, each 64 heads of one row. Warpgroup 0,
// the QK consumer, holds Q in registers and turns keys into P. Warpgroups 1 and 2, the PV
// consumers, each hold half of O's columns. They are the producers too, and refill each stage that
// they finish.
//
// Tiles. Three stages of 64 by 576 carry an item's Q, and then its keys. A tile's P overwrites its
// last panel, which holds no values.
//
// Barriers. For each stage `full`, which the QK consumer waits for, and `p_ready`, which the PV
// consumers do. A named barrier for each kind of consumer, before it overwrites a stage.
#include "device/launch.cuh"
#include "sparse/attention/sm90/forward_transposed.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm90 {
namespace {

/// `warp` is one of the eight of warpgroups 1 and 2.
template <class T, int D>
INSTRIDE_DEVICE void consume_pv(const ForwardParams& params, ForwardStorage<T, D>& shared,
                                int warp) {
  constexpr int kColumns = kValueSize / 2;
  const Attention& p = params.p;
  Producer<T, D> producer(params, shared, warp);
  PipelineState<kStages> state;
  float factors[2];
  const auto wait_for_stage = [&] {
    shared.p_ready[state.stage()].wait(state.parity());
    const float* own =
        shared.factors[state.stage()] + warp % 4 * 16 + (unhoisted(lane_index()) & 31) / 4;
    factors[0] = own[0], factors[1] = own[8];
  };
  const auto refill = [&] {
    producer.fill(state.stage());
    state.advance();
  };
// Prologue: fill every stage, and refill the first once its Q is in registers.
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) producer.fill(stage);
  shared.p_ready[0].wait(0);
  refill();
  for (int item = blockIdx.x; item < params.items; item += gridDim.x) {
    Accumulator<kColumns> out = {};
#pragma unroll 1
    for (bool is_last = false; !is_last;) {
      // Rescale O if a row max has moved.
      const int stage = state.stage();
      wait_for_stage();
      if (warp_any(factors[0] != 1 || factors[1] != 1)) out.scale_rows(factors);
      pin(out);
      // O += P V.
      wgmma_start(out, k_major(shared.p(stage)),
                  mn_major(shared.stages[stage].template part<kColumns>(warp / 4)), true);
      is_last = shared.is_last[stage] != 0;
      wgmma_wait<0>(out);
      // Both halves of V are read: gather into the stage.
      named_sync<32 * kProducerWarps>(1);
      refill();
    }
    // Epilogue. The stage of the next item's Q brings 1 / row sum.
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
  constexpr int kAtLaunch = 168, kQkRegisters = 184, kPvRegisters = 160;
  auto& shared = shared_storage<ForwardStorage<T, D>>();
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kQkRegisters, kAtLaunch>();
    QkConsumer<T, D>(params, shared, warp).run();
  } else {
    set_registers<kPvRegisters, kAtLaunch>();
    consume_pv<T, D>(params, shared, warp - 4);
  }
}

}  // namespace

template <int Heads, int D>
Status forward(const Attention& p, const Launch& launch) {
  if constexpr (is_compiled_head_size(D)) {
    const int head_blocks = ceil_div(p.heads, kHeads);
    const ForwardParams params{p, Divisor(head_blocks), p.rows * head_blocks};
    const dim3 blocks(min(params.items, launch.device.sm_count));
    return with_element_type(p.dtype, [&]<class T>() {
      const Grid grid{blocks, (Heads == kTransposedHeads ? 4 : 3) * kWarpgroupThreads,
                      kHopperBytes<ForwardStorage<T, D>>};
      if constexpr (Heads == kTransposedHeads) {
        return launch_kernel<transposed_forward_kernel<T, D>>(grid, params, launch);
      } else {
        return launch_kernel<forward_kernel<T, D>>(grid, params, launch);
      }
    });
  } else {
    return left_out();
  }
}

template Status forward<32, 512>(const Attention&, const Launch&);
template Status forward<32, 576>(const Attention&, const Launch&);
template Status forward<64, 512>(const Attention&, const Launch&);
template Status forward<64, 576>(const Attention&, const Launch&);

}  // namespace instride::sparse::sm90
