// Sparse attention backward on Ampere and later. Its speed is that of the additions to dkv.
//
// Warp roles. A block has one or two slabs of 16 heads, and four warps for each. In a step of 16
// keys, a slab's warps compute half the columns each of the scores and of dP, then a quarter each
// of P and dS, then a quarter of the columns each of dq. All the block's warps share out the
// columns of dkv, whose product sums over both slabs.
//
// Tiles. q and dout stay in shared memory, and dq in registers. The keys have one buffer: the next
// load under the additions to dkv, which do not read them.
//
// Barriers. Four block-wide ones a step, one before each of those parts.
#include "sparse/attention/gpu/backward.cuh"

#include "sparse/attention/sm80/gather.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm80 {
namespace {

constexpr int kSlabWarps = 4;
constexpr int kValueSlices = kValueSize / 16;
constexpr int kDqColumns = kValueSize / kSlabWarps;
static_assert(kMostHeadSize - kValueSize == 16 * kSlabWarps, "a slice of the tail for each warp");

/// The slices of `Slab::weights`.
constexpr int kP = 0, kDs = 1;

struct Params {
  BackwardWork work;
  RowFormat kv;
};

template <class T>
struct Slab {
  WideTile<T> q;
  SharedTile<T, kSlabHeads, kValueSize> dout;
  SharedTile<T, kSlabHeads, 2 * kStepKeys> weights;
  /// By warp, pair of accumulator values and lane. Warps 0 and 1 have the scores, 2 and 3 dP.
  float2 halves[kSlabWarps][4][32];
};

template <class T, int Slabs>
struct Storage {
  WideTile<T> keys;
  Slab<T> slabs[Slabs];
};

template <class T>
INSTRIDE_DEVICE void multiply_half(Slab<T>& slab, const WideTile<T>& keys, int quarter,
                                   bool has_tail) {
  constexpr int kColumns = kValueSize / 2;
  const int side = quarter % 2;
  const bool is_scores = quarter < 2;
  Accumulator<kStepKeys> sums[1] = {};
  warp_mma_nt(
      sums,
      is_scores ? slab.q.template part<kColumns>(side) : slab.dout.template part<kColumns>(side), 0,
      keys.template part<kColumns>(side));
  if (is_scores && has_tail) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slice = kValueSlices + 2 * unhoisted(side) + i;
      std::uint32_t left[4];
      warp_load_block<Role::a_k_major>(left, slab.q, 0, slice);
      multiply_slice<Role::b_k_major>(sums[0], left, keys, slice);
    }
  }
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    slab.halves[quarter][pair][lane_index()] = {sums[0].values[2 * pair],
                                                sums[0].values[2 * pair + 1]};
  }
}

/// The head, within its slab, of a thread's `pair` of accumulator values.
INSTRIDE_DEVICE int head_of(int pair) { return Accumulator<kStepKeys>::row(pair % 2); }

/// P and dS, without the scale, for one head and two neighbouring slots.
template <class T>
INSTRIDE_DEVICE void weigh(Slab<T>& slab, int pair, const RowStatistics& statistics, float scale,
                           unsigned valid) {
  const auto sum = [&](int warp) {
    const float2 a = slab.halves[warp][pair][lane_index()];
    const float2 b = slab.halves[warp + 1][pair][lane_index()];
    return float2{a.x + b.x, a.y + b.y};
  };
  const float2 scores = sum(0), dp = sum(2);
  const int slot = pair / 2 * 8 + lane_index() % 4 * 2;
  const unsigned own = statistics.is_used() ? valid >> slot : 0;
  const std::uint32_t kept = (own & 1 ? 0xffffu : 0) | (own & 2 ? 0xffff0000u : 0);
  const auto store = [&](int slice, float low, float high) {
    const int offset = slab.weights.offset(head_of(pair), 2 * slice + slot / 8) + slot % 8 * 2;
    *reinterpret_cast<std::uint32_t*>(slab.weights.bytes + offset) = pack<T>(low, high) & kept;
  };
  const float low = statistics.probability(scores.x, scale * kLog2E);
  const float high = statistics.probability(scores.y, scale * kLog2E);
  store(kP, low, high);
  store(kDs, low * (dp.x - statistics.delta), high * (dp.y - statistics.delta));
}

template <class T, int Slabs>
INSTRIDE_DEVICE void add_dkv(const Storage<T, Slabs>& shared, const BackwardWork& work, int warp,
                             int key) {
  constexpr Role kHeads = Role::b_n_major;
  const Attention& p = work.problem.forward;
  const int keys[2] = {__shfl_sync(kWholeWarp, key, Accumulator<16>::row(0)),
                       __shfl_sync(kWholeWarp, key, Accumulator<16>::row(1))};
  std::uint32_t left[Slabs][2][4];
#pragma unroll
  for (int i = 0; i < 2 * Slabs; ++i) {
    warp_load_block<Role::a_m_major>(left[i / 2][i % 2], shared.slabs[i / 2].weights, 0, i % 2);
  }
#pragma unroll 1
  for (int slice = warp; 16 * slice < p.head_size; slice += kSlabWarps * Slabs) {
    Accumulator<16> dkv = {};
#pragma unroll
    for (int i = 0; i < Slabs; ++i) {
      multiply_slice<kHeads>(dkv, left[i][kDs], shared.slabs[i].q, slice);
    }
    dkv.scale_rows({p.scale, p.scale});
    if (slice < kValueSlices) {
#pragma unroll
      for (int i = 0; i < Slabs; ++i) {
        multiply_slice<kHeads>(dkv, left[i][kP], shared.slabs[i].dout, slice);
      }
    }
    work.sums.warp_add(dkv, keys, 16 * slice);
  }
}

template <class T, int Slabs>
__global__ void __launch_bounds__(32 * kSlabWarps * Slabs, Slabs == 1 ? 3 : 2)
    backward_kernel(const __grid_constant__ Params params) {
  constexpr int kThreads = 32 * kSlabWarps * Slabs;
  const AttentionBackward& problem = params.work.problem;
  const Attention& p = problem.forward;
  auto& shared = shared_storage<Storage<T, Slabs>>();
  const BlockHeads<Slabs> block(p);
  const int warp = warp_index();
  const int quarter = warp % kSlabWarps;
  const int first_head = block.first + warp / kSlabWarps * kSlabHeads;
  const bool has_tail = p.head_size > kValueSize;
  Slab<T>& slab = shared.slabs[warp / kSlabWarps];

  KeyStream stream(p.slots, block.row);
  const auto statistics_of = [&](int head) {
    return head < p.heads ? params.work.statistics[std::int64_t{block.row} * p.heads + head]
                          : RowStatistics{-kInfinity, 0};
  };
  const auto used = [&](int head) { return statistics_of(head).is_used(); };
#pragma unroll 1
  for (int i = 0; i < Slabs; ++i) {
    const int first = block.first + i * kSlabHeads;
    block_copy_heads<kThreads>(shared.slabs[i].q, p.q, p.head_size, block.row, first, used);
    block_copy_heads<kThreads>(shared.slabs[i].dout, problem.dout, kValueSize, block.row, first,
                               used);
  }
  const RowStatistics statistics = statistics_of(first_head + head_of(quarter));

  Accumulator<kDqColumns> dq = {};
  Accumulator<16> dq_tail = {};
  int key = -1;  // Step -1 has no valid slot: it only loads.
#pragma unroll 1
  for (int step = -1; step < stream.steps(); ++step) {
    const unsigned valid = valid_slots(key);
    if (valid != 0) {
      block_wait_for_copies();
      multiply_half(slab, shared.keys, quarter, has_tail);
      __syncthreads();
      weigh(slab, quarter, statistics, p.scale, valid);
      __syncthreads();
      Fragment<T, kStepKeys> ds;
      warp_load_block<Role::a_k_major>(ds.slices[0], slab.weights, 0, kDs);
      warp_mma_nn<1>(&dq, &ds, shared.keys.template part<kDqColumns>(quarter));
      if (has_tail) {
        multiply_slice<Role::b_n_major>(dq_tail, ds.slices[0], shared.keys, kValueSlices + quarter);
      }
      __syncthreads();
    }
    const int next = stream.take(p.slots, block.row, step + 1);
    if (valid_slots(next) != 0) block_gather<kThreads>(shared.keys, p, params.kv, next);
    if (valid != 0) add_dkv(shared, params.work, warp, key);
    key = next;
  }
  wait_for_copies();

  // A bad row may have no valid slot.
  const auto factor = [&](int half) {
    return isnan(statistics_of(first_head + dq.row(half)).shift) ? kNotANumber : p.scale;
  };
  const float factors[2] = {factor(0), factor(1)};
  const Range heads{first_head, p.heads};
  warp_store_heads<T>(dq, factors, problem.dq, block.row, heads, quarter * kDqColumns);
  if (has_tail) {
    warp_store_heads<T>(dq_tail, factors, problem.dq, block.row, heads, kValueSize + 16 * quarter);
  }
}

Status launch_backward(const BackwardWork& work, const Launch& launch) {
  const Attention& p = work.problem.forward;
  const Params params{work, row_format(p.kv, p.head_size)};
  return with_variant(p, [&]<class T, int Slabs>() {
    return launch_kernel<backward_kernel<T, Slabs>>(
        {BlockHeads<Slabs>::blocks(p), 32 * kSlabWarps * Slabs, kPortableBytes<Storage<T, Slabs>>},
        params, launch);
  });
}

}  // namespace

Status backward(const AttentionBackward& problem, const Launch& launch) {
  return run_backward(problem, launch_backward, launch);
}

}  // namespace instride::sparse::sm80
