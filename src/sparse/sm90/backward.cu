// Sparse attention's backward on Hopper. Keys are the rows of every product and heads its columns,
// so 16 or 32 heads need no padding.
//
// Warp roles. A block takes up to 64 heads of one row. Warpgroups 0 and 1 gather the keys, and each
// computes P, dS and dq for half of the heads. Warpgroup 2 computes dkv and adds it to the sums,
// which takes longest: all else runs beside it.
//
// Tiles. q and dout stay in shared memory. There is one stage of 64 keys, which dkv does not read,
// and one of P and dS, which warpgroup 2 moves to registers at once.
//
// Barriers. A full and an empty barrier for P and dS. A named barrier for each of warpgroups 0 and
// 1, before it reads its dS, and one for both around their reading of the keys.
#include "device/pipeline.cuh"
#include "device/wgmma.cuh"
#include "sparse/engines.hpp"
#include "sparse/gpu/backward.cuh"
#include "sparse/sm90/gather.cuh"

namespace instride::sparse::sm90 {
namespace {

constexpr int kQueryThreads = 2 * kWarpgroupThreads;

struct Params {
  BackwardWork work;
  Divisor head_blocks;
};

template <class T, int Heads, int D>
struct Storage {
  SharedTile<T, kTileKeys, D> kv;  ///< In the end, dq.
  SharedTile<T, Heads, D> q;
  SharedTile<T, Heads, kValueSize> dout;
  SharedTile<T, Heads, kTileKeys> p,
      ds;  ///< Without the scale, under which float16 would underflow.
  alignas(16) RowStatistics statistics[Heads];
  int keys[2][kTileKeys];
  Ring<1> ring;
};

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

/// One of the eight warps that hold dq.
template <class T, int Heads, int D>
class QueryWarp {
 public:
  using Shared = Storage<T, Heads, D>;

  INSTRIDE_DEVICE QueryWarp(const BackwardWork& work, Shared& shared, int row, int first_head,
                            int warp)
      : work_(work),
        p_(work.problem.forward),
        shared_(shared),
        row_(row),
        first_head_(first_head),
        warp_(warp) {}

  INSTRIDE_DEVICE void run(int length) {
    PendingKey pending;
    pending.fetch(p_.slots, row_, own_slot(0, warp_), length);
    if (length > 0) load_heads();
    Result dq[kPanels] = {};
    Cursor<1> cursor;
#pragma unroll 1
    for (int slot = 0; slot < length; slot += kTileKeys, cursor.advance()) {
      const int key = pending.get(p_.slots);
      pending.fetch(p_.slots, row_, own_slot(slot + kTileKeys, warp_), length);
      warp_gather<D>(shared_.kv, warp_, p_.kv.at<const T>(0), p_.kv.row, key);
      int* keys = shared_.keys[cursor.parity()];
      if (lane_index() < kWarpRows) keys[kWarpRows * warp_ + lane_index()] = key;
      __syncwarp();
      wait_for_copies();
      fence_for_async_reads();
      meet<kQueryThreads>(2);
      hand_over_slopes(keys, cursor);
      meet<kWarpgroupThreads>(warp_ / 4);
      add_to_dq(dq);
      meet<kQueryThreads>(2);
    }
    store_dq(dq);
  }

 private:
  static constexpr int kOwnHeads = Heads / 2, kPanels = D / kPanelColumns;
  using Result = Accumulator<kOwnHeads>;

  INSTRIDE_DEVICE int own_heads() const { return warp_ / 4 * kOwnHeads; }

  INSTRIDE_DEVICE void load_heads() {
    if (kWarpRows * warp_ >= Heads) return;
    const Array& dout = work_.problem.dout;
    int head = head_to_gather(p_, first_head_, warp_);
    const RowStatistics own = head < 0 ? RowStatistics{-kInfinity, 0}
                                       : work_.statistics[std::int64_t{row_} * p_.heads + head];
    if (own.shift == -kInfinity) head = -1;  // It has no gradient, whatever q and dout hold.
    warp_gather<D>(shared_.q, warp_, p_.q.at<const T>(row_), p_.q.head, head);
    warp_gather<kValueSize>(shared_.dout, warp_, dout.at<const T>(row_), dout.head, head);
    if (lane_index() < kWarpRows) shared_.statistics[kWarpRows * warp_ + lane_index()] = own;
    __syncwarp();
  }

  INSTRIDE_DEVICE void hand_over_slopes(const int* keys, Cursor<1> cursor) {
    // The registers that wgmma can write hold only one of the two products.
    Result product, p, ds;
    const int first_key = warp_ % 4 * 16;
    const bool valid[2] = {keys[first_key + p.row(0)] >= 0, keys[first_key + p.row(1)] >= 0};
    const auto statistics = [&](int entry) {
      return shared_.statistics[own_heads() + p.column(entry)];
    };
    WarpgroupBatch().multiply_transposed<D / 16>(product, shared_.kv, shared_.q, false,
                                                 own_heads());
    warpgroup_wait<0>(product);
#pragma unroll
    for (int i = 0; i < 2 * p.kPerRow; ++i) {
      const float weight =
          statistics(i / 2).probability(product.at(i % 2, i / 2), p_.scale * kLog2E);
      p.at(i % 2, i / 2) = valid[i % 2] ? weight : 0;
    }
    pin(p);
    WarpgroupBatch().multiply_transposed<kValueSize / 16>(product, shared_.kv, shared_.dout, false,
                                                          own_heads());
    warpgroup_wait<0>(product);
#pragma unroll
    for (int i = 0; i < 2 * p.kPerRow; ++i) {
      const float slope = product.at(i % 2, i / 2) - statistics(i / 2).delta;
      ds.at(i % 2, i / 2) = p.at(i % 2, i / 2) * slope;
    }
    Barrier& full = shared_.ring.acquire(cursor);
    warp_store_transposed(shared_.p, own_heads(), first_key, p);
    warp_store_transposed(shared_.ds, own_heads(), first_key, ds);
    fence_for_async_reads();
    full.arrive();
  }

  INSTRIDE_DEVICE void add_to_dq(Result (&dq)[kPanels]) {
    {
      const WarpgroupBatch batch;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        batch.add_both_transposed(dq[panel], shared_.kv.template part<kPanelColumns>(panel),
                                  shared_.ds, own_heads());
      }
    }
    warpgroup_wait<0>();
#pragma unroll
    for (Result& part : dq) pin(part);
  }

  INSTRIDE_DEVICE void store_dq(Result (&dq)[kPanels]) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      dq[panel].scale_rows({p_.scale, p_.scale});
      warp_store_transposed(shared_.kv, own_heads(), panel * kPanelColumns + warp_ % 4 * 16,
                            dq[panel]);
    }
    meet<kQueryThreads>(2);
    const Array& target = work_.problem.dq;
    const int chunks = lesser(Heads, p_.heads - first_head_) * (D / 8);
    for (int i = 32 * warp_ + lane_index(); i < chunks; i += kQueryThreads) {
      const int head = i / (D / 8), column = i % (D / 8) * 8;
      const auto chunk = Chunk<T>::load(shared_.kv.bytes + shared_.kv.offset(head, column / 8));
      chunk.store_global(target.at<T>(row_, first_head_ + head, column), target.column,
                         target.has_aligned_rows());
    }
  }

  const BackwardWork& work_;
  const Attention& p_;
  Shared& shared_;
  const int row_, first_head_, warp_;
};

template <class T, int Heads, int D>
INSTRIDE_DEVICE void add_to_dkv(const BackwardWork& work, Storage<T, Heads, D>& shared, int length,
                                int warp) {
  constexpr int kSlices = Heads / 16;
  Cursor<1> cursor;
#pragma unroll 1
  for (int slot = 0; slot < length; slot += kTileKeys) {
    Fragment<T, Heads> p, ds;
    Accumulator<kPanelColumns> dkv;
    shared.ring.wait(cursor);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      warp_load_block<Role::left_stored_k_by_m>(p.slices[i], shared.p, 16 * i, warp);
      warp_load_block<Role::left_stored_k_by_m>(ds.slices[i], shared.ds, 16 * i, warp);
    }
    const int* of_warp = shared.keys[cursor.parity()] + 16 * warp;
    const int keys[2] = {of_warp[dkv.row(0)], of_warp[dkv.row(1)]};
    shared.ring.template warp_release<true>(cursor);
    const auto add_panel = [&](int panel, bool has_values) INSTRIDE_INLINED {
      warpgroup_multiply<0, kSlices>(dkv, ds, shared.q.template part<kPanelColumns>(panel), false);
      warpgroup_wait<0>(dkv);
      dkv.scale_rows({work.problem.forward.scale, work.problem.forward.scale});
      if (has_values) {
        pin(dkv);
        warpgroup_multiply<0, kSlices>(dkv, p, shared.dout.template part<kPanelColumns>(panel),
                                       true);
        warpgroup_wait<0>(dkv);
      }
      work.sums.warp_add(dkv, keys, panel * kPanelColumns);
    };
#pragma unroll 1
    for (int panel = 0; panel < kValueSize / kPanelColumns; ++panel) add_panel(panel, true);
    if constexpr (D > kValueSize) add_panel(kValueSize / kPanelColumns, false);
  }
}

template <class T, int Heads, int D>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    backward_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 168, kQueryRegisters = 200, kKeyRegisters = 104;
  auto& shared = shared_storage<Storage<T, Heads, D>>();
  const int block = static_cast<int>(blockIdx.x), row = params.head_blocks.divide(block);
  const int first_head = (block - row * params.head_blocks.value()) * Heads;
  const int length = params.work.problem.forward.slots.length(row);
  if (threadIdx.x == 0) shared.ring.initialize(kWarpgroupThreads, kQueryThreads);
  __syncthreads();
  const int warp = warp_index();
  if (warp < 8) {
    set_registers<kQueryRegisters, kAtLaunch>();
    QueryWarp<T, Heads, D>(params.work, shared, row, first_head, warp).run(length);
  } else {
    set_registers<kKeyRegisters, kAtLaunch>();
    add_to_dkv(params.work, shared, length, warp - 8);
  }
}

template <int Heads>
Status launch_blocks(const BackwardWork& work, const Launch& launch) {
  const Attention& p = work.problem.forward;
  const int head_blocks = ceil_div(p.heads, Heads);
  return with_shape(p, [&]<class T, int D>() {
    return launch_kernel<backward_kernel<T, Heads, D>>(
        {dim3(p.rows * head_blocks), 3 * kWarpgroupThreads, kHopperBytes<Storage<T, Heads, D>>},
        Params{work, Divisor(head_blocks)}, launch);
  });
}

}  // namespace

Status backward(const AttentionBackward& problem, const Launch& launch) {
  const int heads = problem.forward.heads;
  return run_backward(problem,
                      heads <= 16   ? launch_blocks<16>
                      : heads <= 32 ? launch_blocks<32>
                                    : launch_blocks<64>,
                      launch);
}

}  // namespace instride::sparse::sm90
