// P, dS and dq of a block of 64 heads, which are the rows of every product. Wide products read less
// shared memory, and that leaves more of its cycles to the additions to dkv.
//
// Warpgroup 0 computes P, and warpgroup 1 the slopes and then dS. Each takes half of dq's columns.
#pragma once

#include "device/store.cuh"
#include "device/wgmma.cuh"
#include "sparse/attention/sm90/backward_storage.cuh"

namespace instride::sparse::sm90 {

template <class T, int D>
class DqOf64Heads {
 public:
  using Shared = BackwardStorage<T, 64, D>;

  INSTRIDE_DEVICE DqOf64Heads(const AttentionBackward& problem, Shared& shared, int warp)
      : problem_(problem), shared_(shared), warpgroup_(warp / 4), own_heads_(warp % 4 * 16) {}

  INSTRIDE_DEVICE void step(const int* keys, PipelineState<1> cursor) {
    Product product;
    if (warpgroup_ == 0) {
      hand_over_weights(product, keys, cursor);
    } else {
      hand_over_slopes(product);
    }
    shared_.ring.commit(cursor);
    meet_query_warps();
    add_to_dq(product);
  }

  INSTRIDE_DEVICE void store(int row, int first_head) const {
    const auto store_from = [&](int column, const auto& sums) {
      const Attention& p = problem_.forward;
      const Array& dq = problem_.dq;
      const auto target = [&](int half) {
        const int head = first_head + own_heads_ + sums.row(half);
        return GlobalRow<T>{dq.at<T>(row, head, column), head < p.heads};
      };
      warp_store<T>(sums, {p.scale, p.scale}, {D, dq.column, dq.has_aligned_rows()}, target,
                    ShuffleTranspose{});
    };
    store_from(warpgroup_ * kHalf, dq_);
    if constexpr (D > kValueSize) store_from(kValueSize + warpgroup_ * kHalfTail, tail_);
  }

 private:
  static constexpr int kHalf = kValueSize / 2, kHalfTail = kPanelColumns / 2;
  using Product = Accumulator<kTileKeys>;

  INSTRIDE_DEVICE RowStatistics statistics(int half) const {
    return shared_.statistics[own_heads_ + Product::row(half)];
  }

  /// The 16 bytes that this lane will give `store_matrices`. Until then those of `p` and `ds` hold
  /// its weights of the slice, unrounded.
  INSTRIDE_DEVICE float4& slot(SharedTile<T, 64, kTileKeys>& tile, int slice) const {
    const int lane = unhoisted(lane_index()) & 31;
    return reinterpret_cast<float4&>(
        tile.bytes[own_heads_ * kPanelRowBytes + tile.offset(lane % 16, 2 * slice + lane / 16)]);
  }

  INSTRIDE_DEVICE void hand_over_weights(Product& p, const int* keys, PipelineState<1> cursor) {
    wgmma_start(p, k_major(shared_.q).unhoisted(), k_major(shared_.kv).unhoisted(), false);
    wgmma_wait<0>(p);
    const float scale2 = problem_.forward.scale * kLog2E;
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      p.values[i] = statistics(i / 2 % 2).probability(p.values[i], scale2);
    }
    // The zeros that stand for a slot or a head give NaN with an infinity.
    const bool used[2] = {statistics(0).is_used(), statistics(1).is_used()};
    if (warp_any((keys[lane_index()] | keys[32 + lane_index()]) < 0 || !used[0] || !used[1])) {
#pragma unroll
      for (int i = 0; i < 2 * p.kPerRow; ++i) {
        if (keys[p.column(i / 2)] < 0 || !used[i % 2]) p.at(i % 2, i / 2) = 0;
      }
    }
    shared_.ring.acquire(cursor);
#pragma unroll
    for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      const float* own = p.values + 8 * slice;
      slot(shared_.p, slice) = {own[0], own[1], own[2], own[3]};
      slot(shared_.ds, slice) = {own[4], own[5], own[6], own[7]};
    }
    meet_query_warps();
  }

  INSTRIDE_DEVICE void hand_over_slopes(Product& slopes) {
    wgmma_start(slopes, k_major(shared_.dout).unhoisted(), k_major(shared_.kv).unhoisted(), false);
    wgmma_wait<0>(slopes);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) slopes.values[i] -= statistics(i / 2 % 2).delta;
    meet_query_warps();
#pragma unroll
    for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      const float4 low = slot(shared_.p, slice), high = slot(shared_.ds, slice);
      const float2 weights[4] = {
          {low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
      std::uint32_t p[4], ds[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* own = slopes.values + 8 * slice + 2 * i;
        p[i] = pack<T>(weights[i].x, weights[i].y);
        ds[i] = pack<T>(weights[i].x * own[0], weights[i].y * own[1]);
      }
      __syncwarp();
      store_matrices(shared_address(&slot(shared_.p, slice)), p);
      store_matrices(shared_address(&slot(shared_.ds, slice)), ds);
    }
    fence_for_async_reads();
  }

  /// The registers that wgmma can write do not hold the tail too, so it passes through `product`.
  INSTRIDE_DEVICE void add_to_dq(Product& product) {
    if constexpr (D > kValueSize) {
      const auto& keys = shared_.kv.template part<kPanelColumns>(kValueSize / kPanelColumns);
      wgmma_start(product, k_major(shared_.ds), mn_major(keys), false);
    }
    wgmma_start(dq_, k_major(shared_.ds), mn_major(shared_.kv.template part<kHalf>(warpgroup_)),
                true);
    if constexpr (D > kValueSize) {
      wgmma_wait<1>(product);
#pragma unroll
      for (int i = 0; i < kHalfTail / 2; ++i) {
        tail_.values[i] += warpgroup_ == 0 ? product.values[i] : product.values[kHalfTail / 2 + i];
      }
    }
    wgmma_wait<0>(dq_);
  }

  const AttentionBackward& problem_;
  Shared& shared_;
  const int warpgroup_, own_heads_;
  Accumulator<kHalf> dq_{};
  Accumulator<kHalfTail> tail_{};  ///< Of the columns that are not values.
};

}  // namespace instride::sparse::sm90
