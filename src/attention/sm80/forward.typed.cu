// Attention forward on Ampere and later.
//
// Warp roles. One block a tile. Its four warps all load, and each owns kMmaTiles times 16 rows. A
// value head wider than kValueSize is divided across the grid's y, and each block recomputes S.
//
// Tiles. Q stays in shared memory; a step takes kBlockN rows of K and of V, with one buffer for
// each. V loads under Q Kᵀ, and the next K under the softmax and P V.
//
// Barriers. Two block-wide ones a step, each after a wait for the copies in flight.
#include "attention/common/kv_copy.cuh"
#include "attention/common/row_fill.hpp"
#include "attention/common/variant.cuh"
#include "attention/common/warp_rows.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"

namespace instride::attention::sm80 {
namespace {

constexpr int kThreads = 128;

template <class Variant>
struct ForwardConfig : Variant {
  static constexpr int kMmaTiles = Variant::kBlockM / 64;
  static constexpr int kValueSize = min(Variant::kValueSize, 256);
};

struct Params {
  Problem problem;
  Schedule schedule;
  RowFormat q, k, v;
  ResultFormat out;
  KvRows k_rows, v_rows[2];  ///< The second is for the grid's second y.
};

template <class Config>
struct Storage {
  using T = typename Config::Element;
  SharedTile<T, Config::kBlockM, Config::kHeadSize> q;
  SharedTile<T, Config::kBlockN, Config::kHeadSize> k;
  SharedTile<T, Config::kBlockN, Config::kValueSize> v;
  Tile tile;
};

template <class Config>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Params params) {
  using T = typename Config::Element;
  constexpr int kMmaTiles = Config::kMmaTiles;
  constexpr int kBlockN = Config::kBlockN;
  const Problem& problem = params.problem;
  auto& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) shared.tile = params.schedule.tile(problem, blockIdx.x);
  __syncthreads();
  const Tile& tile = shared.tile;
  // Counting with `blocks.more()` instead makes ptxas spill at head size 128.
  int steps_left = tile.steps;
  if (steps_left == 0) return;

  const int first_column = blockIdx.y * Config::kValueSize;
  const int key_outer = tile.key_outer;
  const int kv_head = tile.kv_head;
  const T* keys = problem.k.at<T>(key_outer, 0, kv_head);
  const T* values =
      problem.v.at<T>(key_outer, 0, kv_head) + first_column * problem.v.stride[kColumn];
  RowFormat value_format = params.v;
  value_format.columns -= first_column;
  KeyBlocks<kBlockN> blocks(tile);

  const WarpKvCopy<kBlockN / 4, true> kv_copy{Config::kGeneral && problem.e4m3,
                                              static_cast<int>(threadIdx.x / 32) * (kBlockN / 4)};
  const auto copy_block = [&](auto& target, KeyBlock<kBlockN> block, const KvRows& cached,
                              const RowFormat& format, const T* dense, std::int64_t row_stride) {
    if constexpr (Config::kKvCache) {
      const KvSource source(problem, params.schedule, tile);
      const int key = block.first_key + kv_copy.first_row + lane_index() % (kBlockN / 4);
      Pages::Place place[1];
      source.locate(place, key);
      const char* own = source.row(cached, place[0], key);
      kv_copy.copy(target, cached,
                   [&](int i) { return row_of_lane(own, 4 * i + lane_index() / 8); });
    } else {
      block_copy<kThreads>(target, format, dense, row_stride, block.first_key);
    }
  };
  const auto copy_keys = [&](KeyBlock<kBlockN> block) {
    copy_block(shared.k, block, params.k_rows, params.k, keys, problem.k.stride[kRow]);
  };
  const auto wait_for = [&](auto& target) {
    wait_for_copies();
    if constexpr (Config::kKvCache) kv_copy.dequantize(target);
    __syncthreads();
  };

  block_copy<kThreads>(shared.q, params.q, [&](int index) {
    const QueryRow row = params.schedule.row(tile, index);
    return GlobalRow<const T>{problem.q.at<T>(tile.query_outer, row.query, row.head), row.used};
  });
  copy_keys(blocks.current());

  const int first_row = warp_index() * 16 * kMmaTiles;
  const auto rows = [&](int m) {
    return WarpRows<T, Config::kGeneral>{problem, params.schedule, tile, first_row + 16 * m};
  };
  const Range unmasked = tile.unmasked;
  const float scale = rows(0).softmax_scale();
  OnlineSoftmax softmax[kMmaTiles];
  Accumulator<Config::kValueSize> out[kMmaTiles] = {};

  for (; steps_left > 0; --steps_left, blocks.advance()) {
    // S = Q Kᵀ, while V loads.
    const KeyBlock<kBlockN> block = blocks.current();
    wait_for(shared.k);
    copy_block(shared.v, block, params.v_rows[blockIdx.y], value_format, values,
               problem.v.stride[kRow]);
    Accumulator<kBlockN> scores[kMmaTiles] = {};
    warp_mma_nt(scores, shared.q, first_row, shared.k);

    // Mask, row max and rescale, while the next K loads.
    wait_for(shared.v);
    if (steps_left > 1) copy_keys(blocks.ahead(1));

#pragma unroll
    for (int m = 0; m < kMmaTiles; ++m) {
      rows(m).make_logits(scores[m], block, rows(m).mask_of(block, unmasked));
      softmax[m].template update_max<false>(scores[m], scale).apply(out[m]);
    }
    // P and O += P V. Apart from the branches above, so that the two interleave.
    Fragment<T, kBlockN> p[kMmaTiles];
#pragma unroll
    for (int m = 0; m < kMmaTiles; ++m) {
      StepSums sums;
      softmax[m].template exponentiate<0, kBlockN / 16>(p[m], sums, scores[m], scale);
      softmax[m].add_sums(sums);
      rows(m).dropout_mask_of(block).clear_others(p[m]);
    }
    warp_mma_nn<kMmaTiles>(out, p, shared.v);
  }

#pragma unroll
  for (int m = 0; m < kMmaTiles; ++m) {
    rows(m).epilogue(out[m], softmax[m], params.out, ShuffleTranspose{}, first_column);
  }
}

template <class Config>
Status launch_forward(const Problem& problem, const Launch& launch) {
  const Params params{
      problem,
      Schedule::make(problem, Tiling::of_forward(problem, Config::kBlockM, Config::kBlockN),
                     launch.device),
      format_of(problem.q, problem.head_size),
      format_of(problem.k, problem.head_size),
      format_of(problem.v, problem.value_size),
      ResultFormat::of(problem.out, problem.value_size),
      KvRows::of(problem, problem.k, problem.head_size),
      {KvRows::of(problem, problem.v, problem.value_size),
       KvRows::of(problem, problem.v, problem.value_size, Config::kValueSize)}};
  if (params.schedule.tiles == 0) return {};
  const dim3 blocks(params.schedule.tiles, ceil_div(problem.value_size, Config::kValueSize));
  return launch_kernel<forward_kernel<Config>>({blocks, kThreads, kPortableBytes<Storage<Config>>},
                                               params, launch);
}

}  // namespace

template <>
Status forward<kCompiledType>(const ForwardKernels& kernels, const Problem& problem,
                              const Launch& launch) {
  RowFill fill = RowFill::of_forward(problem);
  if (kernels.decode != nullptr) {
    INSTRIDE_TRY(decode::forward<kCompiledType>(*kernels.decode, problem, nullptr, launch));
    fill.gaps_are_clear = true;
  }
  const auto launch_as = [&]<class Own>() {
    return launch_forward<ForwardConfig<Own>>(problem, launch);
  };
  INSTRIDE_TRY((with_variant<kCompiledType, table::kSm80Forward>(*kernels.main, launch_as)));
  return fill_after(fill, launch);
}

}  // namespace instride::attention::sm80
