// For each of a row's columns, a sum over heads of a function of q . k, with mma.sync.
//
// A block has 128 columns of one row, and each warp 32 of them. A step copies 128 elements of those
// keys and of 64 heads. There is one stage: the blocks on an SM overlap one another.
#include "sparse/loss/gpu/distributions.cuh"

#include <cfloat>

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "sparse/gpu/access.cuh"
#include "sparse/gpu/head_reduction.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kThreads = 128, kKeys = kThreads, kHeads = 64, kTileK = 128;
/// So many rows take each tile at about the same time, and share dense keys through L2.
constexpr int kRowGroup = 8;

struct Params {
  Distributions chunk;
  Strided<3> q;
  Strided<2> k, per_head;  ///< The latter is (T, H): weights or LSE.
  int heads = 0, head_size = 0;
  float scale = 1;
  int tiles = 0;
};

template <class T>
struct Storage {
  SharedTile<T, kKeys, kTileK> k;
  SharedTile<T, kHeads, kTileK> q;
  int keys[kKeys];
  float per_head[kHeads];
};

/// As `HeadReduction`, for the log of the sum of the heads' probabilities. They may be of any size,
/// since an LSE can come from an attention over other keys.
class TargetReduction {
 public:
  /// Overwrites `dots`.
  INSTRIDE_DEVICE void add(Accumulator<kHeads> (&dots)[2], int heads, const float* lse,
                           float scale) {
    float maxima[4] = {maxima_[0], maxima_[1], maxima_[2], maxima_[3]};
#pragma unroll
    for (int entry = 0; entry < kHeads / 4; ++entry) {
      const int head = dots[0].column(entry);
      const float own = lse[head];
      const bool counts = head < heads && !isinf(own);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& exponent = dots[i / 2].at(i % 2, entry);
        exponent = counts ? fmaf(exponent, scale, -own) : -kInfinity;
        maxima[i] = fmaxf(maxima[i], exponent);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums_[i] *= exp_of(maxima_[i] - maxima[i]);
      maxima_[i] = maxima[i];
#pragma unroll
      for (int entry = 0; entry < kHeads / 4; ++entry) {
        sums_[i] += exp_of(dots[i / 2].at(i % 2, entry) - maxima[i]);
      }
    }
  }

  INSTRIDE_DEVICE float finish() const {
    float own_max = 0, own_sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float row_max = quad_max(maxima_[i]);
      const float sum = quad_sum(sums_[i] * exp_of(maxima_[i] - row_max));
      if (lane_index() % 4 == i) own_max = row_max, own_sum = sum;
    }
    return own_max + logf(own_sum);
  }

 private:
  static INSTRIDE_DEVICE float exp_of(float x) { return fast_exp2(kLog2E * x); }

  float maxima_[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  float sums_[4] = {};
};

template <class T, bool IsTarget>
__global__ void __launch_bounds__(kThreads, 3)
    distribution_kernel(const __grid_constant__ Params p) {
  auto& storage = shared_storage<Storage<T>>();
  const Columns& columns = p.chunk.columns;
  const unsigned work = blockIdx.x / kRowGroup, first_offset = work % p.tiles * kKeys;
  const unsigned own_row = work / p.tiles * kRowGroup + blockIdx.x % kRowGroup;
  if (own_row >= p.chunk.rows.size()) return;
  const int row = p.chunk.rows.begin + static_cast<int>(own_row);
  const Range range = columns.of(row);
  const int thread = static_cast<int>(threadIdx.x), warp_key = thread / 32 * 32;
  const int key = columns.key(row, range, first_offset + thread);
  storage.keys[thread] = key;
  if (__syncthreads_or(key >= 0) == 0) return;

  std::conditional_t<IsTarget, TargetReduction, HeadReduction> sums;
  for (int first_head = 0; first_head < p.heads; first_head += kHeads) {
    const int heads = p.heads - first_head;
    Accumulator<kHeads> dots[2] = {};
// K Q^T of 64 heads.
#pragma unroll 1
    for (int first = 0; first < p.head_size; first += kTileK) {
      const int step_k = min(p.head_size - first, kTileK);
      __syncthreads();
      block_copy<kThreads>(storage.k, row_format(p.k, step_k), [&](int i) {
        const int key = storage.keys[i];
        return GlobalRow<const T>{p.k.at<const T>(max(key, 0), first), key >= 0};
      });
      block_copy<kThreads>(storage.q, row_format(p.q, step_k), [&](int i) {
        return GlobalRow<const T>{p.q.at<const T>(row, first_head + i, first), i < heads};
      });
      if (first == 0 && thread < kHeads) {
        storage.per_head[thread] =
            thread < heads ? read_number<T>(p.per_head, row, first_head + thread) : 0;
      }
      block_wait_for_copies();
      warp_mma_nt(dots, storage.k, warp_key, storage.q);
    }
    // Reduce over them.
    if constexpr (IsTarget) {
      sums.add(dots, heads, storage.per_head, p.scale);
    } else {
      sums.add(dots, heads, [&](int head) { return ScoreTerm{storage.per_head[head]}; });
    }
  }

  const float sum = sums.finish();
  const unsigned offset = first_offset + warp_key + HeadReduction::own_key();
  if (offset >= range.size()) return;
  const std::int64_t place = p.chunk.start_of(row) + range.begin + offset;
  (IsTarget ? p.chunk.targets : p.chunk.scores)[place] = IsTarget ? sum : p.scale * sum;
}

}  // namespace

Status fill_distributions(const Loss& problem, const Distributions& chunk, const Launch& launch) {
  if (chunk.columns.width() == 0) return {};
  const Attention& a = problem.attention;
  const Indexer& i = problem.indexer;
  const int tiles = (chunk.columns.width() - 1) / kKeys + 1;
  const Params targets{chunk, a.q, a.kv, a.lse, a.heads, a.head_size, a.scale, tiles};
  const Params scores{chunk, i.q, i.k, i.weights, i.heads, kIndexSize, i.scale, tiles};
  const dim3 blocks(ceil_div(chunk.rows.size(), kRowGroup) * kRowGroup * tiles);
  return with_element_type(i.dtype, [&]<class T>() {
    const Grid grid{blocks, kThreads, kPortableBytes<Storage<T>>};
    INSTRIDE_TRY((launch_kernel<distribution_kernel<T, true>>(grid, targets, launch)));
    return launch_kernel<distribution_kernel<T, false>>(grid, scores, launch);
  });
}

}  // namespace instride::sparse
