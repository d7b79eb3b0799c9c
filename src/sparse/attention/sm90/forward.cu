// Sparse attention's forward with wgmma. A work item is 64 heads of one row, and a persistent block
// runs through its items with no pause. attention/sm90/mla/consumers.cuh has the warp roles, tiles
// and barriers.
#include "device/launch.cuh"
#include "sparse/attention/sm90/forward_transposed.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm90 {
namespace {

/// `warp` is one of the eight of warpgroups 1 and 2.
template <class T, int D>
INSTRIDE_DEVICE void consume_pv(const ForwardParams& params, ForwardStorage<T, D>& shared,
                                int warp) {
  const Attention& p = params.p;
  Producer<T, D> producer(params, shared, warp);
  mla::PvConsumer consumer(shared, warp);
  consumer.start(producer);
  for (int item = blockIdx.x; item < params.items; item += gridDim.x) {
    consumer.attend(producer, [&](const auto& out, const float(&factors)[2]) INSTRIDE_INLINED {
      constexpr int kColumns = decltype(consumer)::kColumns;
      const auto target = [&](int half) {
        const int head = params.first_head_of(item) + warp % 4 * 16 + out.row(half);
        return GlobalRow<T>{p.out.at<T>(params.row_of(item), head, warp / 4 * kColumns),
                            head < p.heads};
      };
      warp_store<T>(out, factors, row_format(p.out, kColumns), target, ShuffleTranspose{});
    });
  }
}

template <class T, int D>
__global__ void __launch_bounds__(mla::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = shared_storage<ForwardStorage<T, D>>();
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<mla::kQkRegisters, mla::kLaunchRegisters>();
    consume_qk<T, D>(params, shared, warp);
  } else {
    set_registers<mla::kPvRegisters, mla::kLaunchRegisters>();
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
