// Sparse attention's backward with wgmma.
//
// Warp roles. A block takes up to 64 heads of one row. Warpgroups 0 and 1 gather the keys, and
// compute P, dS and dQ in one of two ways. Warpgroup 2 computes dKV and adds it with atomics, which
// takes longest: all else runs beside it.
//
// Tiles. Q and dO stay in shared memory. There is one stage of 64 keys, which dKV does not read,
// and one of P and dS, which warpgroup 2 moves to registers at once.
//
// Barriers. A full and an empty barrier for P and dS. A named barrier for each of warpgroups 0 and
// 1, and one for both.
#include "device/launch.cuh"
#include "sparse/attention/sm90/dq.cuh"
#include "sparse/attention/sm90/dq_transposed.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm90 {
namespace {

struct Params {
  BackwardWork work;
  Divisor head_blocks;
};

template <class T, int Heads, int D>
INSTRIDE_DEVICE void load_heads(const BackwardWork& work, BackwardStorage<T, Heads, D>& shared,
                                int row, int first_head, int warp) {
  const Attention& p = work.problem.forward;
  if (kWarpRows * warp >= Heads) return;
  const Strided<3>& dout = work.problem.dout;
  int head = head_to_gather(p, first_head, warp);
  const LseDelta own =
      head < 0 ? LseDelta{-kInfinity, 0} : work.lse_delta[std::int64_t{row} * p.heads + head];
  if (!own.is_used()) head = -1;  // It has no gradient, whatever q and dout hold.
  warp_gather<D>(shared.q, warp, p.q.at<const T>(row), p.q.stride[1], head);
  warp_gather<kValueSize>(shared.dout, warp, dout.at<const T>(row), dout.stride[1], head);
  if (lane_index() < kWarpRows) shared.lse_delta[kWarpRows * warp + lane_index()] = own;
  __syncwarp();
}

/// One of the eight warps that hold dq.
template <class T, int Heads, int D>
INSTRIDE_DEVICE void compute_dq(const BackwardWork& work, BackwardStorage<T, Heads, D>& shared,
                                int row, int first_head, int length, int warp) {
  const Attention& p = work.problem.forward;
  PendingKey pending;
  pending.fetch(p.slots, row, own_slot(0, warp), length);
  if (length > 0) load_heads(work, shared, row, first_head, warp);
  std::conditional_t<Heads == 64, Dq<T, D>, TransposedDq<T, Heads, D>> dq(work.problem, shared,
                                                                          warp);
  PipelineState<1> state;
#pragma unroll 1
  for (int slot = 0; slot < length; slot += kTileKeys, state.advance()) {
    // Gather 64 keys, and prefetch the next indices.
    const int key = pending.get(p.slots);
    pending.fetch(p.slots, row, own_slot(slot + kTileKeys, warp), length);
    warp_gather<D>(shared.kv, warp, p.kv.at<const T>(0), p.kv.stride[0], key);
    int* keys = shared.keys[state.parity()];
    if (lane_index() < kWarpRows) keys[kWarpRows * warp + lane_index()] = key;
    __syncwarp();
    wait_for_copies();
    fence_for_async_reads();
    sync_dq_warps();
    // S and dP, P and dS, dQ += dS K.
    dq.step(keys, state);
    sync_dq_warps();
  }
  dq.store(row, first_head);
}

template <class T, int Heads, int D>
INSTRIDE_DEVICE void add_to_dkv(const BackwardWork& work, BackwardStorage<T, Heads, D>& shared,
                                int length, int warp) {
  constexpr int kSlices = Heads / 16;
  PipelineState<1> state;
#pragma unroll 1
  for (int slot = 0; slot < length; slot += kTileKeys) {
    Fragment<T, Heads> p, ds;
    Accumulator<kPanelColumns> dkv;
    // Take P^T and dS^T into registers, and free their stage.
    shared.pipeline.wait(state);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      warp_load_block<Role::a_m_major>(p.slices[i], shared.p, 16 * i, warp);
      warp_load_block<Role::a_m_major>(ds.slices[i], shared.ds, 16 * i, warp);
    }
    const int* of_warp = shared.keys[state.parity()] + 16 * warp;
    const int keys[2] = {of_warp[dkv.row(0)], of_warp[dkv.row(1)]};
    shared.pipeline.template warp_release<true>(state);
    // dKV = scale dS^T Q + P^T dO, and its atomics, 64 columns at a time.
    const auto add_panel = [&](int panel, bool has_values) INSTRIDE_INLINED {
      wgmma_start(dkv, ds, mn_major(shared.q.template part<kPanelColumns>(panel)), false);
      wgmma_wait<0>(dkv);
      dkv.scale_rows({work.problem.forward.scale, work.problem.forward.scale});
      if (has_values) {
        pin(dkv);
        wgmma_start(dkv, p, mn_major(shared.dout.template part<kPanelColumns>(panel)), true);
        wgmma_wait<0>(dkv);
      }
      work.dkv.warp_add(dkv, keys, panel * kPanelColumns);
    };
#pragma unroll 1
    for (int panel = 0; panel < kValueSize / kPanelColumns; ++panel) add_panel(panel, true);
    if constexpr (D > kValueSize) add_panel(kValueSize / kPanelColumns, false);
  }
}

template <class T, int Heads, int D>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    backward_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 168, kDqRegisters = 200, kDkvRegisters = 104;
  auto& shared = shared_storage<BackwardStorage<T, Heads, D>>();
  const int block = static_cast<int>(blockIdx.x), row = params.head_blocks.divide(block);
  const int first_head = (block - row * params.head_blocks.value()) * Heads;
  const int length = params.work.problem.forward.slots.length(row);
  if (threadIdx.x == 0) shared.pipeline.initialize(kWarpgroupThreads, kDqThreads);
  __syncthreads();
  const int warp = warp_index();
  if (warp < 8) {
    set_registers<kDqRegisters, kAtLaunch>();
    compute_dq<T, Heads, D>(params.work, shared, row, first_head, length, warp);
  } else {
    set_registers<kDkvRegisters, kAtLaunch>();
    add_to_dkv(params.work, shared, length, warp - 8);
  }
}

template <int Heads, int D>
Status launch_blocks(const BackwardWork& work, const Launch& launch) {
  const Attention& p = work.problem.forward;
  const int head_blocks = ceil_div(p.heads, Heads);
  return with_element_type(p.dtype, [&]<class T>() {
    const Grid grid{dim3(p.rows * head_blocks), 3 * kWarpgroupThreads,
                    kHopperBytes<BackwardStorage<T, Heads, D>>};
    return launch_kernel<backward_kernel<T, Heads, D>>(grid, Params{work, Divisor(head_blocks)},
                                                       launch);
  });
}

}  // namespace

template <int Heads, int D>
Status backward(const AttentionBackward& problem, const Launch& launch) {
  if constexpr (is_compiled_head_size(D)) {
    const int wave_rows = launch.device.sm_count / max(ceil_div(problem.forward.heads, Heads), 1);
    return run_backward(problem, launch_blocks<Heads, D>, launch, wave_rows);
  } else {
    return left_out();
  }
}

template Status backward<16, 512>(const AttentionBackward&, const Launch&);
template Status backward<16, 576>(const AttentionBackward&, const Launch&);
template Status backward<32, 512>(const AttentionBackward&, const Launch&);
template Status backward<32, 576>(const AttentionBackward&, const Launch&);
template Status backward<64, 512>(const AttentionBackward&, const Launch&);
template Status backward<64, 576>(const AttentionBackward&, const Launch&);

}  // namespace instride::sparse::sm90
