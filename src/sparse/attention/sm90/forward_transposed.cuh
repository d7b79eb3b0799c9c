// Sparse attention's forward with wgmma for up to 32 heads. Tiles and barriers are MLA's.
//
// Warp roles. Warpgroup 0, the QK consumer, has eight heads in each warp, which halves its softmax.
// Its GEMM keeps 64 rows: with keys as the rows, Q would take the third stage. Warpgroup 1 holds
// all of O, transposed and so unpadded. Warpgroups 2 and 3, the producers, refill each `empty`
// stage.
#pragma once

#include "device/launch.cuh"
#include "sparse/attention/sm90/forward_roles.cuh"

namespace instride::sparse::sm90 {

inline constexpr int kTransposedHeads = 32;

/// O^T += V^T P^T.
template <class T, int D>
class TransposedPvConsumer {
 public:
  INSTRIDE_DEVICE TransposedPvConsumer(const ForwardParams& params, ForwardStorage<T, D>& shared,
                                       int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    shared_.p_ready[0].wait(0);
    release();
    for (int row = blockIdx.x; row < params_.items; row += gridDim.x) {
      Output out = {};
#pragma unroll 1
      for (bool is_last = false; !is_last; release()) {
        wait_and_rescale(out);
        start_pv(out);
        is_last = shared_.is_last[state_.stage()] != 0;
        wgmma_wait<0>();
#pragma unroll
        for (auto& part : out) pin(part);
      }
      wait_and_rescale(out);
      store(out, row);
      release();
    }
  }

 private:
  static constexpr int kPanels = kValueSize / kPanelColumns;
  using Output = Accumulator<kTransposedHeads>[kPanels];

  INSTRIDE_DEVICE void release() {
    shared_.own.empty[state_.stage()].arrive();
    state_.advance();
  }

  INSTRIDE_DEVICE void wait_and_rescale(Output& out) {
    shared_.p_ready[state_.stage()].wait(state_.parity());
    const float* factors = shared_.factors[state_.stage()];
    if (!warp_any(factors[lane_index()] != 1)) return;
#pragma unroll
    for (int entry = 0; entry < out[0].kPerRow; ++entry) {
      const float factor = factors[out[0].column(entry)];
#pragma unroll
      for (auto& part : out) part.at(0, entry) *= factor, part.at(1, entry) *= factor;
    }
  }

  INSTRIDE_DEVICE void start_pv(Output& out) {
    const auto& values = shared_.stages[state_.stage()];
#pragma unroll
    for (auto& part : out) pin(part);
    wgmma_fence();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto p = k_major(shared_.p(state_.stage())).unhoisted();
      wgmma<kTileKeys / 16>(
          out[panel], mn_major(values.template part<kPanelColumns>(panel)).unhoisted(), p, true);
    }
    wgmma_commit();
  }

  /// Through the stage that brought the last factors, whose Q the QK consumer has taken.
  INSTRIDE_DEVICE void store(const Output& out, int row) {
    auto& stage = shared_.stages[state_.stage()];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Fragment<T, kTransposedHeads> rounded;
      rounded.round_from(out[panel]);
#pragma unroll
      for (int i = 0; i < rounded.kSlices; ++i) {
        store_matrices<true>(
            block_address<Role::a_m_major>(stage, 16 * i, warp_) + panel * stage.kPanelBytes,
            rounded.slices[i]);
      }
    }
    named_sync<kWarpgroupThreads>(1);
    const Strided<3>& target = params_.p.out;
    const int own = warp_ % 2 * 32 + lane_index();
    const auto for_chunks = [&](auto write) {
#pragma unroll 4
      for (int head = warp_ / 2; head < params_.p.heads; head += 2) {
        write(Chunk<T>::load(stage.bytes + stage.offset(head, own)),
              target.at<T>(row, head, 8 * own));
      }
    };
    // With `store_global` in one loop instead, ptxas lengthens the main loop.
    if (target.has_aligned_rows(2)) {
      for_chunks([](Chunk<T> chunk, T* first) { chunk.store_global_if(true, first); });
    } else {
      for_chunks([&](Chunk<T> chunk, T* first) {
        store_elements(first, target.stride[2], 8, chunk.words);
      });
    }
  }

  const ForwardParams& params_;
  ForwardStorage<T, D>& shared_;
  const int warp_;
  PipelineState<kStages> state_;
};

template <class T, int D>
__global__ void __launch_bounds__(4 * kWarpgroupThreads, 1)
    transposed_forward_kernel(const __grid_constant__ ForwardParams params) {
  constexpr int kAtLaunch = 128, kQkRegisters = 200, kPvRegisters = 184, kProducerRegisters = 64;
  auto& shared = shared_storage<ForwardStorage<T, D>>();
  if (threadIdx.x < kStages) shared.own.empty[threadIdx.x].initialize(kWarpgroupThreads);
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kQkRegisters, kAtLaunch>();
    consume_qk<T, D, true>(params, shared, warp);
  } else if (warp < 8) {
    set_registers<kPvRegisters, kAtLaunch>();
    TransposedPvConsumer<T, D>(params, shared, warp - 4).run();
  } else {
    set_registers<kProducerRegisters, kAtLaunch>();
    Producer<T, D, true> producer(params, shared, warp - 8);
    PipelineState<kStages> state;
#pragma unroll 1
    for (bool done = false; !done; state.advance()) {
      done = producer.done();
      shared.own.empty[state.stage()].wait_idly(state.parity() ^ 1, 32);
      producer.prepare(state.stage());
      producer.fill(state.stage());
    }
    wait_for_copies();
  }
}

}  // namespace instride::sparse::sm90
