// P, dS and dQ of a block of 64 heads, which are the rows of every GEMM. Wide GEMMs read less
// shared memory, and that leaves more of its cycles to the atomics on dkv.
//
// Warpgroup 0 computes P, and warpgroup 1 dP and then dS. Each takes half of dQ's columns.
#pragma once

#include "device/wgmma.cuh"
#include "sparse/attention/sm90/backward_storage.cuh"

namespace instride::sparse::sm90 {

template <class T, int D>
class Dq {
 public:
  using Shared = BackwardStorage<T, 64, D>;

  INSTRIDE_DEVICE Dq(const AttentionBackward& problem, Shared& shared, int warp)
      : problem_(problem), shared_(shared), warpgroup_(warp / 4), own_heads_(warp % 4 * 16) {}

  INSTRIDE_DEVICE void step(const int* keys, PipelineState<1> state) {
    ScoreTile tile;
    if (warpgroup_ == 0) {
      compute_p(tile, keys, state);
    } else {
      compute_ds(tile);
    }
    shared_.pipeline.commit(state);
    sync_dq_warps();
    add_to_dq(tile);
  }

  INSTRIDE_DEVICE void store(int row, int first_head) const {
    // With `warp_store_heads` instead, the main loop spills at head size 576.
    const auto store_from = [&](int column, const auto& source) {
      const Attention& p = problem_.forward;
      const Strided<3>& dq = problem_.dq;
      const auto target = [&](int half) {
        const int head = first_head + own_heads_ + source.row(half);
        return GlobalRow<T>{dq.at<T>(row, head, column), head < p.heads};
      };
      warp_store<T>(source, {p.scale, p.scale}, row_format(dq, D), target, ShuffleTranspose{});
    };
    store_from(warpgroup_ * kHalf, dq_);
    if constexpr (D > kValueSize) store_from(kValueSize + warpgroup_ * kHalfRope, dq_rope_);
  }

 private:
  static constexpr int kHalf = kValueSize / 2, kHalfRope = kPanelColumns / 2;
  using ScoreTile = Accumulator<kTileKeys>;

  INSTRIDE_DEVICE LseDelta lse_delta(int half) const {
    return shared_.lse_delta[own_heads_ + ScoreTile::row(half)];
  }

  /// The 16 bytes that this lane will give `store_matrices`. Until then those of `p` and `ds` hold
  /// its P of the slice, unrounded.
  INSTRIDE_DEVICE float4& own_chunk(SharedTile<T, 64, kTileKeys>& tile, int slice) const {
    const int lane = unhoisted(lane_index()) & 31;
    return reinterpret_cast<float4&>(
        tile.bytes[own_heads_ * kPanelRowBytes + tile.offset(lane % 16, 2 * slice + lane / 16)]);
  }

  INSTRIDE_DEVICE void compute_p(ScoreTile& p, const int* keys, PipelineState<1> state) {
    // S = Q K^T, and P = exp(S - LSE).
    wgmma_start(p, k_major(shared_.q).unhoisted(), k_major(shared_.kv).unhoisted(), false);
    wgmma_wait<0>(p);
    const float scale2 = problem_.forward.scale * kLog2E;
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      p.values[i] = lse_delta(i / 2 % 2).probability(p.values[i], scale2);
    }
    // The zeros that stand for a slot or a head give NaN with an infinity.
    const bool used[2] = {lse_delta(0).is_used(), lse_delta(1).is_used()};
    if (warp_any((keys[lane_index()] | keys[32 + lane_index()]) < 0 || !used[0] || !used[1])) {
#pragma unroll
      for (int i = 0; i < 2 * p.kPerRow; ++i) {
        if (keys[p.column(i / 2)] < 0 || !used[i % 2]) p.at(i % 2, i / 2) = 0;
      }
    }
    shared_.pipeline.acquire(state);
#pragma unroll
    for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      const float* own = p.values + 8 * slice;
      own_chunk(shared_.p, slice) = {own[0], own[1], own[2], own[3]};
      own_chunk(shared_.ds, slice) = {own[4], own[5], own[6], own[7]};
    }
    sync_dq_warps();
  }

  INSTRIDE_DEVICE void compute_ds(ScoreTile& dp) {
    // dP = dO V^T, less delta. Then dS = P (dP - delta), once P is there.
    wgmma_start(dp, k_major(shared_.dout).unhoisted(), k_major(shared_.kv).unhoisted(), false);
    wgmma_wait<0>(dp);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) dp.values[i] -= lse_delta(i / 2 % 2).delta;
    sync_dq_warps();
#pragma unroll
    for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      const float4 low = own_chunk(shared_.p, slice), high = own_chunk(shared_.ds, slice);
      const float2 exact_p[4] = {
          {low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
      std::uint32_t p[4], ds[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* own = dp.values + 8 * slice + 2 * i;
        p[i] = pack<T>(exact_p[i].x, exact_p[i].y);
        ds[i] = pack<T>(exact_p[i].x * own[0], exact_p[i].y * own[1]);
      }
      __syncwarp();
      store_matrices(shared_address(&own_chunk(shared_.p, slice)), p);
      store_matrices(shared_address(&own_chunk(shared_.ds, slice)), ds);
    }
    fence_for_async_reads();
  }

  /// The registers that wgmma can write do not hold the RoPE columns too: they pass through `tile`.
  INSTRIDE_DEVICE void add_to_dq(ScoreTile& tile) {
    if constexpr (D > kValueSize) {
      const auto& keys = shared_.kv.template part<kPanelColumns>(kValueSize / kPanelColumns);
      wgmma_start(tile, k_major(shared_.ds), mn_major(keys), false);
    }
    wgmma_start(dq_, k_major(shared_.ds), mn_major(shared_.kv.template part<kHalf>(warpgroup_)),
                true);
    if constexpr (D > kValueSize) {
      wgmma_wait<1>(tile);
#pragma unroll
      for (int i = 0; i < kHalfRope / 2; ++i) {
        dq_rope_.values[i] += warpgroup_ == 0 ? tile.values[i] : tile.values[kHalfRope / 2 + i];
      }
    }
    wgmma_wait<0>(dq_);
  }

  const AttentionBackward& problem_;
  Shared& shared_;
  const int warpgroup_, own_heads_;
  Accumulator<kHalf> dq_{};
  Accumulator<kHalfRope> dq_rope_{};
};

}  // namespace instride::sparse::sm90
