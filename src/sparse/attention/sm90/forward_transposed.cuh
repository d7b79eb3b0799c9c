// Sparse attention's forward on Hopper for up to 32 heads. Tiles and barriers are forward.cu's.
//
// Warp roles. Warpgroup 0 scores, with eight heads in each warp, which halves its softmax. Its
// product keeps 64 rows: with keys as the rows, q would take the third stage. Warpgroup 1 holds the
// whole output, transposed and so unpadded. Warpgroups 2 and 3 refill each stage that is `freed`.
#pragma once

#include "sparse/attention/sm90/forward_roles.cuh"

namespace instride::sparse::sm90 {

inline constexpr int kFewHeads = 32;

/// Holds the transpose of the output.
template <class T, int D>
class FewAdder {
 public:
  INSTRIDE_DEVICE FewAdder(const ForwardParams& params, ForwardStorage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    shared_.weighed[0].wait(0);
    release();
    for (int row = blockIdx.x; row < params_.items; row += gridDim.x) {
      Output out = {};
#pragma unroll 1
      for (bool is_last = false; !is_last; release()) {
        wait_and_scale(out);
        add(out);
        is_last = shared_.is_last[cursor_.stage()] != 0;
        wgmma_wait<0>();
#pragma unroll
        for (auto& part : out) pin(part);
      }
      wait_and_scale(out);
      store(out, row);
      release();
    }
  }

 private:
  static constexpr int kPanels = kValueSize / kPanelColumns;
  using Output = Accumulator<kFewHeads>[kPanels];

  INSTRIDE_DEVICE void release() {
    shared_.freed[cursor_.stage()].arrive();
    cursor_.advance();
  }

  INSTRIDE_DEVICE void wait_and_scale(Output& out) {
    shared_.weighed[cursor_.stage()].wait(cursor_.parity());
    const float* factors = shared_.factors[cursor_.stage()];
    if (!warp_any(factors[lane_index()] != 1)) return;
#pragma unroll
    for (int entry = 0; entry < out[0].kPerRow; ++entry) {
      const float factor = factors[out[0].column(entry)];
#pragma unroll
      for (auto& part : out) part.at(0, entry) *= factor, part.at(1, entry) *= factor;
    }
  }

  INSTRIDE_DEVICE void add(Output& out) {
    const auto& values = shared_.stages[cursor_.stage()];
#pragma unroll
    for (auto& part : out) pin(part);
    wgmma_fence();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto p = k_major(shared_.weights(cursor_.stage())).unhoisted();
      wgmma<kTileKeys / 16>(
          out[panel], mn_major(values.template part<kPanelColumns>(panel)).unhoisted(), p, true);
    }
    wgmma_commit();
  }

  /// Through the stage that brought the last factors, whose q the scorer has taken.
  INSTRIDE_DEVICE void store(const Output& out, int row) {
    auto& stage = shared_.stages[cursor_.stage()];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Fragment<T, kFewHeads> rounded;
      rounded.round_from(out[panel]);
#pragma unroll
      for (int i = 0; i < rounded.kSlices; ++i) {
        store_matrices<true>(
            block_address<Role::a_m_major>(stage, 16 * i, warp_) + panel * stage.kPanelBytes,
            rounded.slices[i]);
      }
    }
    named_sync<kWarpgroupThreads>(1);
    const Array& target = params_.p.out;
    const int own = warp_ % 2 * 32 + lane_index();
    const auto for_chunks = [&](auto write) {
#pragma unroll 4
      for (int head = warp_ / 2; head < params_.p.heads; head += 2) {
        write(Chunk<T>::load(stage.bytes + stage.offset(head, own)),
              target.at<T>(row, head, 8 * own));
      }
    };
    // With `store_global` in one loop instead, ptxas lengthens the main loop.
    if (target.has_aligned_rows()) {
      for_chunks([](Chunk<T> chunk, T* first) { chunk.store_global_if(true, first); });
    } else {
      for_chunks(
          [&](Chunk<T> chunk, T* first) { store_elements(first, target.column, 8, chunk.words); });
    }
  }

  const ForwardParams& params_;
  ForwardStorage<T, D>& shared_;
  const int warp_;
  PipelineState<kStages> cursor_;
};

template <class T, int D>
__global__ void __launch_bounds__(4 * kWarpgroupThreads, 1)
    few_heads_kernel(const __grid_constant__ ForwardParams params) {
  constexpr int kAtLaunch = 128, kScorerRegisters = 200, kAdderRegisters = 184,
                kLoaderRegisters = 64;
  auto& shared = shared_storage<ForwardStorage<T, D>>();
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kScorerRegisters, kAtLaunch>();
    Scorer<T, D, true>(params, shared, warp).run();
  } else if (warp < 8) {
    set_registers<kAdderRegisters, kAtLaunch>();
    FewAdder<T, D>(params, shared, warp - 4).run();
  } else {
    set_registers<kLoaderRegisters, kAtLaunch>();
    Loader<T, D, true> loader(params, shared, warp - 8);
    PipelineState<kStages> cursor;
#pragma unroll 1
    for (bool done = false; !done; cursor.advance()) {
      done = loader.done();
      shared.freed[cursor.stage()].wait_idly(cursor.parity() ^ 1, 32);
      loader.fill(cursor.stage());
    }
    wait_for_copies();
  }
}

}  // namespace instride::sparse::sm90
