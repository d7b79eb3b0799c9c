// P, dS and dQ of a block of 16 or 32 heads. Keys are the rows of every GEMM and heads its
// columns, so nothing is padded. Each warpgroup takes half of the heads.
#pragma once

#include "device/wgmma.cuh"
#include "sparse/attention/sm90/backward_storage.cuh"

namespace instride::sparse::sm90 {

/// Stores the transpose of a warp's accumulator from (`first_row`, `first_column`), both multiples
/// of 8.
template <class T, int Rows, int Columns, int N>
INSTRIDE_DEVICE void warp_store_transposed(SharedTile<T, Rows, Columns>& tile, int first_row,
                                           int first_column, const Accumulator<N>& source) {
  const int lane = unhoisted(lane_index()) & 31;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, odd = i % 2;
    unsigned char* own = tile.bytes + first_row * kPanelRowBytes + lane / 4 * sizeof(T) +
                         tile.offset(lane % 4 * 2 + odd, first_column / 8 + half);
#pragma unroll
    for (int block = 0; block < N / 8; ++block) {
      *reinterpret_cast<T*>(own + 8 * block * kPanelRowBytes) =
          static_cast<T>(source.at(half, 2 * block + odd));
    }
  }
}

template <class T, int Heads, int D>
class TransposedDq {
 public:
  using Shared = BackwardStorage<T, Heads, D>;

  INSTRIDE_DEVICE TransposedDq(const AttentionBackward& problem, Shared& shared, int warp)
      : problem_(problem), p_(problem.forward), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void step(const int* keys, PipelineState<1> state) {
    compute_p_and_ds(keys, state);
    named_sync<kWarpgroupThreads>(warp_ / 4);
    add_to_dq();
  }

  /// By way of the keys' stage.
  INSTRIDE_DEVICE void store(int row, int first_head) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      dq_[panel].scale_rows({p_.scale, p_.scale});
      warp_store_transposed(shared_.kv, own_heads(), panel * kPanelColumns + warp_ % 4 * 16,
                            dq_[panel]);
    }
    sync_dq_warps();
    const Strided<3>& target = problem_.dq;
    const int chunks = min(Heads, p_.heads - first_head) * (D / 8);
    for (int i = 32 * warp_ + lane_index(); i < chunks; i += kDqThreads) {
      const int head = i / (D / 8), column = i % (D / 8) * 8;
      const auto chunk = Chunk<T>::load(shared_.kv.bytes + shared_.kv.offset(head, column / 8));
      chunk.store_global(target.at<T>(row, first_head + head, column), target.stride[2],
                         target.has_aligned_rows(2));
    }
  }

 private:
  static constexpr int kOwnHeads = Heads / 2, kPanels = D / kPanelColumns;
  using Result = Accumulator<kOwnHeads>;

  INSTRIDE_DEVICE int own_heads() const { return warp_ / 4 * kOwnHeads; }

  INSTRIDE_DEVICE void compute_p_and_ds(const int* keys, PipelineState<1> state) {
    // The registers that wgmma can write hold only one of S and dP.
    Result tile, p, ds;
    const int first_key = warp_ % 4 * 16;
    const bool valid[2] = {keys[first_key + p.row(0)] >= 0, keys[first_key + p.row(1)] >= 0};
    const auto lse_delta = [&](int entry) {
      return shared_.lse_delta[own_heads() + p.column(entry)];
    };
    // S^T = K Q^T, and P = exp(S - LSE).
    wgmma_start(tile, k_major(shared_.kv).unhoisted(), own_rows(shared_.q), false);
    wgmma_wait<0>(tile);
#pragma unroll
    for (int i = 0; i < 2 * p.kPerRow; ++i) {
      const float probability =
          lse_delta(i / 2).probability(tile.at(i % 2, i / 2), p_.scale * kLog2E);
      p.at(i % 2, i / 2) = valid[i % 2] && lse_delta(i / 2).is_used() ? probability : 0;
    }
    pin(p);
    // dP^T = V dO^T, and dS = P (dP - delta).
    wgmma_start(tile, k_major(shared_.kv).unhoisted(), own_rows(shared_.dout), false);
    wgmma_wait<0>(tile);
#pragma unroll
    for (int i = 0; i < 2 * p.kPerRow; ++i) {
      const float dp = tile.at(i % 2, i / 2) - lse_delta(i / 2).delta;
      ds.at(i % 2, i / 2) = p.at(i % 2, i / 2) * dp;
    }
    Barrier& full = shared_.pipeline.acquire(state);
    warp_store_transposed(shared_.p, own_heads(), first_key, p);
    warp_store_transposed(shared_.ds, own_heads(), first_key, ds);
    fence_for_async_reads();
    full.arrive();
  }

  template <class Tile>
  INSTRIDE_DEVICE auto own_rows(const Tile& tile) const {
    return k_major(tile).unhoisted().from_row(own_heads());
  }

  INSTRIDE_DEVICE void add_to_dq() {
    wgmma_fence();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto keys = mn_major(shared_.kv.template part<kPanelColumns>(panel)).unhoisted();
      wgmma<keys.kSlices>(dq_[panel], keys, own_rows(shared_.ds), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (Result& part : dq_) pin(part);
  }

  const AttentionBackward& problem_;
  const Attention& p_;
  Shared& shared_;
  const int warp_;
  Result dq_[kPanels] = {};
};

}  // namespace instride::sparse::sm90
