// For each of a row's columns, a sum over heads of a function of q . k, with mma.sync.
//
// A block has 128 columns of one row, and each warp 32 of them. A step copies 128 elements of those
// keys and of 64 heads. There is one stage: the blocks on a multiprocessor overlap one another.
#include "sparse/gpu/slot_sums.cuh"

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "sparse/gpu/access.cuh"
#include "sparse/gpu/head_sums.cuh"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kThreads = 128, kKeys = kThreads, kHeads = 64, kDepth = 128;
/// So many rows take each tile at about the same time, and share dense keys through L2.
constexpr int kRowGroup = 8;

struct Params {
  Distributions chunk;
  Array q, k;
  Array numbers;  ///< (T, H): weights or lse.
  int heads = 0, head_size = 0;
  float scale = 1;
  int tiles = 0;
};

template <class T>
struct Storage {
  SharedTile<T, kKeys, kDepth> k;
  SharedTile<T, kHeads, kDepth> q;
  int keys[kKeys];
  float numbers[kHeads];
};

/// A head's part in the target. Rounding could push a probability past 1, and on to infinity.
struct TargetTerm {
  float scale, lse;

  INSTRIDE_DEVICE float operator()(float sum, float product) const {
    const float probability = fast_exp2(kLog2E * at_most(fmaf(product, scale, -lse), 0));
    return isinf(lse) ? sum : sum + probability;
  }
};

template <class T, bool IsTarget>
__global__ void __launch_bounds__(kThreads, 3) slot_sums_kernel(const __grid_constant__ Params p) {
  auto& storage = shared_storage<Storage<T>>();
  const Columns& columns = p.chunk.columns;
  const unsigned pair = blockIdx.x / kRowGroup, first_offset = pair % p.tiles * kKeys;
  const unsigned own_row = pair / p.tiles * kRowGroup + blockIdx.x % kRowGroup;
  if (own_row >= p.chunk.rows.size()) return;
  const int row = p.chunk.rows.begin + static_cast<int>(own_row);
  const Range range = columns.of(row);
  const int thread = static_cast<int>(threadIdx.x), warp_key = thread / 32 * 32;
  const int key = columns.key(row, range, first_offset + thread);
  storage.keys[thread] = key;
  if (__syncthreads_or(key >= 0) == 0) return;

  HeadSums sums;
  for (int first_head = 0; first_head < p.heads; first_head += kHeads) {
    const int heads = p.heads - first_head;
    Accumulator<kHeads> products[2] = {};
#pragma unroll 1
    for (int first = 0; first < p.head_size; first += kDepth) {
      const int depth = lesser(p.head_size - first, kDepth);
      __syncthreads();
      block_copy<kThreads>(storage.k, row_format(p.k, depth), [&](int i) {
        const int key = storage.keys[i];
        return GlobalRow<const T>{p.k.at<const T>(greater(key, 0), 0, first), key >= 0};
      });
      block_copy<kThreads>(storage.q, row_format(p.q, depth), [&](int i) {
        return GlobalRow<const T>{p.q.at<const T>(row, first_head + i, first), i < heads};
      });
      if (first == 0 && thread < kHeads) {
        storage.numbers[thread] =
            thread < heads ? read_number<T>(p.numbers, row, first_head + thread) : 0;
      }
      block_wait_for_copies();
      warp_multiply_transposed(products, storage.k, warp_key, storage.q);
    }
    sums.add(products, heads, [&](int head) {
      if constexpr (IsTarget) {
        return TargetTerm{p.scale, storage.numbers[head]};
      } else {
        return ScoreTerm{storage.numbers[head]};
      }
    });
  }

  const float sum = sums.finish();
  const unsigned offset = first_offset + warp_key + HeadSums::own_key();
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
    INSTRIDE_TRY((launch_kernel<slot_sums_kernel<T, true>>(grid, targets, launch)));
    return launch_kernel<slot_sums_kernel<T, false>>(grid, scores, launch);
  });
}

}  // namespace instride::sparse
