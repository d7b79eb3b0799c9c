// The bias's gradient, for every GPU engine.
//
// Warp roles. A block owns a region of dbias, and each of its four warps 16 rows of it. The block
// visits in turn every tile of scores that reads the region, so the sum needs no atomics.
//
// Tiles. A region is 64 x 64 entries. The last entry of an axis is a region of its own, since it
// collects every later position: all of them, if the axis is broadcast.
//
// Barriers. Block-wide ones around each load.
#include "attention/common/backward/pass.cuh"
#include "attention/common/backward/recompute.cuh"
#include "device/launch.cuh"

namespace instride::attention {
namespace {

using namespace recompute;

struct Traits : PassTraits<Pass::dq> {
  static constexpr int kBlockM = kSide, kBlockN = kSide;
  static constexpr bool kThroughSoftcap = false, kPackHeads = false;
};

struct Params {
  PassParams pass;
  Bias dbias;
};

template <class T>
struct Storage : Panels<T> {
  float sums[kSide][kSide + 1];
  SharedLseDelta<kSide, true> lse_delta;
};

/// A region along one axis whose last entry is `last`.
struct Region {
  int first, last;

  static INSTRIDE_PORTABLE int count(int last) { return ceil_div(last, kSide) + 1; }
  static INSTRIDE_DEVICE Region of(int index, int last) { return {min(index * kSide, last), last}; }

  INSTRIDE_DEVICE bool collects() const { return first == last; }
  INSTRIDE_DEVICE int entries() const { return collects() ? 1 : min(last - first, kSide); }
  /// The end of the positions that read it, in a sequence of `length`.
  INSTRIDE_DEVICE int end(int length) const {
    return collects() ? length : min(first + entries(), length);
  }
};

/// Adds dS of up to 64 x 64 positions to `sums`.
template <class T>
INSTRIDE_DEVICE void add_tile(Accumulator<kSide>& sums, Storage<T>& shared, const PassParams& pass,
                              int batch, const Mask& mask, const Rows& queries, const Rows& keys) {
  const Problem& p = pass.problem;
  Tile tile{};
  tile.batch = batch;
  tile.first_query = queries.range.begin;
  tile.first_head = queries.head;
  tile.head_end = queries.head + 1;
  tile.mask = mask;
  __syncthreads();
  shared.lse_delta.template copy<kThreads>(threadIdx.x, pass.lse_delta, [&](int index) {
    return GlobalRow<const LseDelta>{
        pass.lse_delta.at<LseDelta>(queries.outer, queries.range.begin + index, queries.head),
        index < queries.range.size()};
  });
  Accumulator<kSide> scores[1] = {}, dp[1] = {};
  const auto& operands = pass.operands;
  gemm(scores, shared, p.head_size, operands.resident_s, queries, operands.streamed_s, keys);
  gemm(dp, shared, p.value_size, operands.resident_dp, queries, operands.streamed_dp, keys);
  const WarpRows<T, true> rows{p, pass.schedule, tile, 16 * warp_index()};
  const KeyBlock<kSide> block{keys.range.begin};
  differentiate<Traits>(rows, block, rows.mask_of(block, {}), rows.dropout_mask_of(block),
                        WarpLseDelta<false>(shared.lse_delta, rows.first_row), scores[0], dp[0]);
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) sums.values[i] += dp[0].values[i];
}

template <class T>
__global__ void __launch_bounds__(kThreads) dbias_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<Storage<T>>();
  const Problem& p = params.pass.problem;
  const Bias& dbias = params.dbias;
  unsigned rest = blockIdx.x;
  const auto take = [&](unsigned count) {
    const unsigned index = rest % count;
    rest /= count;
    return static_cast<int>(index);
  };
  const auto one_or_all = [&](std::int64_t stride, int count) {
    if (stride == 0) return Range{0, count};
    const int index = take(count);
    return Range{index, index + 1};
  };
  const Region across = Region::of(take(Region::count(dbias.last_key)), dbias.last_key);
  const Region down = Region::of(take(Region::count(dbias.last_query)), dbias.last_query);
  const Range heads = one_or_all(dbias.stride[kHead], p.heads);
  const Range batches = one_or_all(dbias.stride[kBatch], p.batch);

  Accumulator<kSide> sums{};
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    const Sequence queries = p.queries.sequence(batch);
    const Sequence keys = p.keys.sequence(batch);
    const Mask mask = Mask::of(p.window, queries.length, keys.length);
    const int query_end = down.end(queries.length);
    const int key_end = across.end(keys.length);
    for (int query = down.first; query < query_end; query += kSide) {
      const Range rows{query, min(query + kSide, query_end)};
      const Range seen = mask.seen_by_any(p.window, rows);
      KeyBlocks<kSide, true> blocks(Range{across.first, min(key_end, seen.end)});
      for (; blocks.more(); blocks.advance()) {
        if (blocks.is_short_of(seen)) continue;
        const int key = blocks.current().first_key;
        for (int head = heads.begin; head < heads.end; ++head) {
          add_tile(
              sums, shared, params.pass, batch, mask, {queries.outer, head, rows},
              {keys.outer, head / params.pass.schedule.group, {key, min(key + kSide, key_end)}});
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) {
    shared.sums[16 * warp_index() + sums.row(i % 2)][sums.column(i / 2)] = sums.at(i % 2, i / 2);
  }
  __syncthreads();
  for (int entry = threadIdx.x; entry < down.entries() * across.entries(); entry += kThreads) {
    const int row = entry / across.entries();
    const int column = entry % across.entries();
    float total = 0;
    for (int i = 0; i < (down.collects() ? kSide : 1); ++i) {
      float line = 0;
      for (int j = 0; j < (across.collects() ? kSide : 1); ++j)
        line += shared.sums[row + i][column + j];
      total += line;
    }
    write_value<T>(dbias,
                   batches.begin * dbias.stride[kBatch] + heads.begin * dbias.stride[kHead] +
                       (down.first + row) * dbias.stride[kQuery] +
                       (across.first + column) * dbias.stride[kKey],
                   total);
  }
}

}  // namespace

Status compute_dbias(const BackwardProblem& problem, const BackwardScratch& scratch,
                     const Launch& launch) {
  const std::int64_t blocks = dbias_regions(problem);
  if (blocks == 0) return {};
  const Params params{PassParams::of<Traits>(problem, scratch, launch.device), problem.dbias};
  return with_element_type(problem.forward.dtype, [&]<class T>() {
    return launch_kernel<dbias_kernel<T>>({dim3(blocks), kThreads, kPortableBytes<Storage<T>>},
                                          params, launch);
  });
}

}  // namespace instride::attention
