// Sparse attention's backward with mma.sync. Its speed is that of the atomics on dkv.
//
// Warp roles. A block has one or two tiles of 16 heads, and four warps for each. In a step of 16
// keys, those four compute half the columns each of S and of dP, then a quarter each of P and dS,
// then a quarter of the columns each of dQ. All the block's warps share out the columns of dKV,
// whose GEMM partial over both tiles of heads.
//
// Tiles. Q and dO stay in shared memory, and dQ in registers. The keys have one buffer: the next
// load under the atomics, which do not read them.
//
// Barriers. Four block-wide ones a step, one before each of those phases.
#include "sparse/attention/gpu/backward.cuh"
#include "sparse/attention/sm80/blocks.cuh"

namespace instride::sparse::sm80 {
namespace {

constexpr int kTileWarps = 4;
constexpr int kValueSlices = kValueSize / 16;
constexpr int kDqColumns = kValueSize / kTileWarps;
static_assert(kMaxHeadSize - kValueSize == 16 * kTileWarps,
              "a slice of the RoPE columns for each warp");

/// The slices of `HeadTile::p_ds`.
constexpr int kP = 0, kDs = 1;

struct Params {
  BackwardWork work;
  RowFormat kv;
};

template <class T>
struct HeadTile {
  WideTile<T> q;
  SharedTile<T, kTileHeads, kValueSize> dout;
  SharedTile<T, kTileHeads, 2 * kStepKeys> p_ds;
  /// By warp, pair of accumulator values and lane. Warps 0 and 1 have the scores, 2 and 3 dP.
  float2 halves[kTileWarps][4][32];
};

template <class T, int HeadTiles>
struct Storage {
  WideTile<T> keys;
  HeadTile<T> tiles[HeadTiles];
};

template <class T>
INSTRIDE_DEVICE void multiply_half(HeadTile<T>& tile, const WideTile<T>& keys, int quarter,
                                   bool has_rope) {
  constexpr int kColumns = kValueSize / 2;
  const int side = quarter % 2;
  const bool is_scores = quarter < 2;
  Accumulator<kStepKeys> partial[1] = {};
  warp_mma_nt(
      partial,
      is_scores ? tile.q.template part<kColumns>(side) : tile.dout.template part<kColumns>(side), 0,
      keys.template part<kColumns>(side));
  if (is_scores && has_rope) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slice = kValueSlices + 2 * unhoisted(side) + i;
      std::uint32_t a[4];
      warp_load_block<Role::a_k_major>(a, tile.q, 0, slice);
      multiply_slice<Role::b_k_major>(partial[0], a, keys, slice);
    }
  }
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    tile.halves[quarter][pair][lane_index()] = {partial[0].values[2 * pair],
                                                partial[0].values[2 * pair + 1]};
  }
}

/// The head, within its tile, of a thread's `pair` of accumulator values.
INSTRIDE_DEVICE int head_of(int pair) { return Accumulator<kStepKeys>::row(pair % 2); }

/// P and dS, without the scale, for one head and two neighbouring slots.
template <class T>
INSTRIDE_DEVICE void compute_p_and_ds(HeadTile<T>& tile, int pair, const LseDelta& lse_delta,
                                      float scale, unsigned valid) {
  const auto sum = [&](int warp) {
    const float2 a = tile.halves[warp][pair][lane_index()];
    const float2 b = tile.halves[warp + 1][pair][lane_index()];
    return float2{a.x + b.x, a.y + b.y};
  };
  const float2 scores = sum(0), dp = sum(2);
  const int slot = pair / 2 * 8 + lane_index() % 4 * 2;
  const unsigned own = lse_delta.is_used() ? valid >> slot : 0;
  const std::uint32_t kept = (own & 1 ? 0xffffu : 0) | (own & 2 ? 0xffff0000u : 0);
  const auto store = [&](int slice, float low, float high) {
    const int offset = tile.p_ds.offset(head_of(pair), 2 * slice + slot / 8) + slot % 8 * 2;
    *reinterpret_cast<std::uint32_t*>(tile.p_ds.bytes + offset) = pack<T>(low, high) & kept;
  };
  const float low = lse_delta.probability(scores.x, scale * kLog2E);
  const float high = lse_delta.probability(scores.y, scale * kLog2E);
  store(kP, low, high);
  store(kDs, low * (dp.x - lse_delta.delta), high * (dp.y - lse_delta.delta));
}

template <class T, int HeadTiles>
INSTRIDE_DEVICE void add_dkv(const Storage<T, HeadTiles>& shared, const BackwardWork& work,
                             int warp, int key) {
  constexpr Role kHeads = Role::b_n_major;
  const Attention& p = work.problem.forward;
  const int keys[2] = {__shfl_sync(kWholeWarp, key, Accumulator<16>::row(0)),
                       __shfl_sync(kWholeWarp, key, Accumulator<16>::row(1))};
  std::uint32_t a[HeadTiles][2][4];
#pragma unroll
  for (int i = 0; i < 2 * HeadTiles; ++i) {
    warp_load_block<Role::a_m_major>(a[i / 2][i % 2], shared.tiles[i / 2].p_ds, 0, i % 2);
  }
#pragma unroll 1
  for (int slice = warp; 16 * slice < p.head_size; slice += kTileWarps * HeadTiles) {
    Accumulator<16> dkv = {};
#pragma unroll
    for (int i = 0; i < HeadTiles; ++i) {
      multiply_slice<kHeads>(dkv, a[i][kDs], shared.tiles[i].q, slice);
    }
    dkv.scale_rows({p.scale, p.scale});
    if (slice < kValueSlices) {
#pragma unroll
      for (int i = 0; i < HeadTiles; ++i) {
        multiply_slice<kHeads>(dkv, a[i][kP], shared.tiles[i].dout, slice);
      }
    }
    work.dkv.warp_add(dkv, keys, 16 * slice);
  }
}

template <class T, int HeadTiles>
__global__ void __launch_bounds__(32 * kTileWarps * HeadTiles, HeadTiles == 1 ? 3 : 2)
    backward_kernel(const __grid_constant__ Params params) {
  constexpr int kThreads = 32 * kTileWarps * HeadTiles;
  const AttentionBackward& problem = params.work.problem;
  const Attention& p = problem.forward;
  auto& shared = shared_storage<Storage<T, HeadTiles>>();
  const BlockHeads<HeadTiles> block(p);
  const int warp = warp_index();
  const int quarter = warp % kTileWarps;
  const int first_head = block.first + warp / kTileWarps * kTileHeads;
  const bool has_rope = p.head_size > kValueSize;
  HeadTile<T>& tile = shared.tiles[warp / kTileWarps];

  KeyStream stream(p.slots, block.row);
  const auto lse_delta_of = [&](int head) {
    return head < p.heads ? params.work.lse_delta[std::int64_t{block.row} * p.heads + head]
                          : LseDelta{-kInfinity, 0};
  };
  const auto used = [&](int head) { return lse_delta_of(head).is_used(); };
#pragma unroll 1
  for (int i = 0; i < HeadTiles; ++i) {
    const int first = block.first + i * kTileHeads;
    block_copy_heads<kThreads>(shared.tiles[i].q, p.q, p.head_size, block.row, first, used);
    block_copy_heads<kThreads>(shared.tiles[i].dout, problem.dout, kValueSize, block.row, first,
                               used);
  }
  const LseDelta lse_delta = lse_delta_of(first_head + head_of(quarter));

  Accumulator<kDqColumns> dq = {};
  Accumulator<16> dq_rope = {};
  int key = -1;  // Step -1 has no valid slot: it only loads.
#pragma unroll 1
  for (int step = -1; step < stream.steps(); ++step) {
    const unsigned valid = valid_slots(key);
    if (valid != 0) {
      // S = Q K^T and dP = dO V^T, in halves of K.
      block_wait_for_copies();
      multiply_half(tile, shared.keys, quarter, has_rope);
      __syncthreads();
      // P and dS.
      compute_p_and_ds(tile, quarter, lse_delta, p.scale, valid);
      __syncthreads();
      // dQ += dS K.
      Fragment<T, kStepKeys> ds;
      warp_load_block<Role::a_k_major>(ds.slices[0], tile.p_ds, 0, kDs);
      warp_mma_nn<1>(&dq, &ds, shared.keys.template part<kDqColumns>(quarter));
      if (has_rope) {
        multiply_slice<Role::b_n_major>(dq_rope, ds.slices[0], shared.keys, kValueSlices + quarter);
      }
      __syncthreads();
    }
    // Gather the next keys, under dKV += dS^T Q + P^T dO.
    const int next = stream.take(p.slots, block.row, step + 1);
    if (valid_slots(next) != 0) block_gather<kThreads>(shared.keys, p.kv, params.kv, next);
    if (valid != 0) add_dkv(shared, params.work, warp, key);
    key = next;
  }
  wait_for_copies();

  // Epilogue. A bad row may have no valid slot.
  const auto factor = [&](int half) {
    return isnan(lse_delta_of(first_head + dq.row(half)).shift) ? kNotANumber : p.scale;
  };
  const float factors[2] = {factor(0), factor(1)};
  const Range heads{first_head, p.heads};
  warp_store_heads<T>(dq, factors, problem.dq, block.row, heads, quarter * kDqColumns);
  if (has_rope) {
    warp_store_heads<T>(dq_rope, factors, problem.dq, block.row, heads, kValueSize + 16 * quarter);
  }
}

template <int HeadTiles>
Status launch_blocks(const BackwardWork& work, const Launch& launch) {
  const Attention& p = work.problem.forward;
  const Params params{work, row_format(p.kv, p.head_size)};
  return with_element_type(p.dtype, [&]<class T>() {
    const Grid grid{BlockHeads<HeadTiles>::blocks(p), 32 * kTileWarps * HeadTiles,
                    kPortableBytes<Storage<T, HeadTiles>>};
    return launch_kernel<backward_kernel<T, HeadTiles>>(grid, params, launch);
  });
}

}  // namespace

template <int Heads>
Status backward(const AttentionBackward& problem, const Launch& launch) {
  return run_backward(problem, launch_blocks<Heads / kTileHeads>, launch);
}

template Status backward<16>(const AttentionBackward&, const Launch&);
template Status backward<32>(const AttentionBackward&, const Launch&);

}  // namespace instride::sparse::sm80
