// The indexer's scores with wgmma. Keys are the GEMM's rows, so the reduction over heads runs along
// a thread's own registers.
//
// Warp roles. A block takes a few rows and a span of keys. One producer warp loads the keys with
// TMA. Each of three consumer warpgroups multiplies them by its own rows' heads, and reduces while
// the others have the tensor cores.
//
// Tiles. A step is 64 keys. A warpgroup has 128 columns: one, two or four rows' heads.
//
// Barriers. A full and an empty barrier for each stage of keys.

#include "device/launch.cuh"
#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "sparse/gpu/access.cuh"
#include "sparse/gpu/head_reduction.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm90 {
namespace {

using namespace device;

constexpr int kWarpgroups = 3, kThreads = kWarpgroups * kWarpgroupThreads + 32;
constexpr int kStepKeys = 64, kColumns = kMaxIndexerHeads, kStages = 4;

struct Params {
  CUtensorMap k;
  Scores scores;
  Divisor spans;  ///< Of each row.
  int span_keys;
};

template <class T, bool E4m3>
struct Storage {
  using Element = std::conditional_t<E4m3, Fp8, T>;

  SharedTile<Element, kColumns, kIndexSize> q[kWarpgroups];
  SharedTile<Element, kStepKeys, kIndexSize> k[kStages];
  Pipeline<kStages> pipeline;
};

INSTRIDE_DEVICE float read_weight(const Indexer& p, int row, int head) {
  if (row >= p.rows || head >= p.heads) return 0;
  const Strided<2>& weights = p.weights;
  // With E4M3 the kernel is built for one type alone.
  const float weight = weights.dtype == DType::float16 ? read_number<Float16>(weights, row, head)
                                                       : read_number<BFloat16>(weights, row, head);
  const float factor = p.q_scales.present() ? *p.q_scales.at<const float>(row, head) : 1;
  return weight * p.scale * checked_scale(factor);
}

/// A whole warp: the whole steps of `span` that hold the ranges of `rows`, at most 32.
INSTRIDE_DEVICE Range keys_needed(const Indexer& p, Range rows, Range span) {
  Range own = lane_index() < rows.size() ? p.ranges.of(rows.begin + lane_index()) : Range{};
  own = {max(own.begin, span.begin), min(own.end, span.end)};
  if (own.size() <= 0) own = {span.end, span.begin};
  const int begin = __reduce_min_sync(kWholeWarp, own.begin);
  const int end = __reduce_max_sync(kWholeWarp, own.end);
  return begin < end ? Range{begin / kStepKeys * kStepKeys, end} : Range{span.end, span.end};
}

/// After the sums, a thread has one key in every other row of its warpgroup's `Rows`.
template <int Rows, class T, bool E4m3>
INSTRIDE_DEVICE void score_keys(const Scores& problem, Storage<T, E4m3>& shared, int first_row,
                                Range keys, int warp) {
  constexpr int kPerRow = kColumns / Rows / 4, kOwnRows = ceil_div(Rows, 2);
  const Indexer& p = problem.indexer;
  Accumulator<kColumns> dots;
  float weights[Rows * kPerRow];
#pragma unroll
  for (int i = 0; i < Rows * kPerRow; ++i) {
    weights[i] =
        read_weight(p, first_row + i / kPerRow, dots.column(i % kPerRow)) * (E4m3 ? 0.5F : 1);
  }
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    // A bad row has every key, and this reaches each of their sums.
    if (first_row + row < p.rows && p.ranges.is_bad(first_row + row)) {
      weights[row * kPerRow] = kNotANumber;
    }
  }
  // From here on keys count from the thread's first.
  const int first_key = keys.begin + warp % 4 * 16 + dots.row(lane_index() % 2);
  struct Own {
    float* target;
    int stored, begin;  ///< A row that does not exist stores nothing.
    unsigned scored;
  } rows[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int own = 2 * i + lane_index() / 2 % 2, row = first_row + own;
    const bool exists = own < Rows && row < p.rows;
    const Range range = exists ? p.ranges.of(row) : Range{};
    rows[i] = {problem.scores.at<float>(row, first_key), exists ? keys.end - first_key : 0,
               range.begin - first_key, static_cast<unsigned>(range.size())};
  }
  const int scaled = E4m3 && p.k_scales.present() ? keys.end - first_key : 0;
  const float* k_scale = p.k_scales.at<const float>(first_key);
  float next_scale = scaled > 0 ? __ldg(k_scale) : 1;
  __syncwarp();

  // The count of instructions sets the speed, and with known stages there are fewer.
  const auto take_step = [&](PipelineState<kStages> state, int key) INSTRIDE_INLINED {
    // K Q^T.
    shared.pipeline.wait(state);
    wgmma_start(dots, k_major(shared.k[state.stage()]), k_major(shared.q[warp / 4]), false);
    const float scale = E4m3 ? checked_scale(next_scale) : 1;
    k_scale += kStepKeys * p.k_scales.stride[0];
    if (E4m3 && key + kStepKeys < scaled) next_scale = __ldg(k_scale);
    wgmma_wait<0>(dots);
    shared.pipeline.warp_release(state);
    // ReLU, and the weighted sum over heads.
    float sums[Rows];
    const auto sum_heads = [&](auto has_head) INSTRIDE_INLINED {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        float halves[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * kPerRow; ++i) {
          const int entry = row * kPerRow + i / 2;
          const float dot = dots.at(i % 2, entry);
          // This sum is twice the maximum, and faster. E4M3's q . k cannot overflow it.
          const float relu = E4m3 ? dot + fabsf(dot) : at_least(dot, 0);
          halves[i % 2] = fmaf(has_head(i / 2) ? relu : 0, weights[entry], halves[i % 2]);
        }
        sums[row] = add_across(halves[0], halves[1], 1);
      }
    };
    sum_heads([](int) { return true; });
    // The zeros that pad the heads give NaN with an infinite key, in every row. E4M3 has none.
    if (!E4m3 && p.heads < kColumns / Rows && warp_any(isnan(sums[0]))) {
      const int past = unhoisted(p.heads) - dots.column(0);
      sum_heads([&](int entry) { return dots.column_step(entry) < past; });
    }
// Mask and store.
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Own& own = rows[i];
      const float sum = add_across(sums[2 * i], sums[min(2 * i + 1, Rows - 1)], 2) * scale;
      const float score = static_cast<unsigned>(key - own.begin) < own.scored ? sum : -kInfinity;
      if (key < own.stored) *own.target = score;
      own.target += kStepKeys * problem.scores.stride[1];
    }
    __syncwarp();
  };
#pragma unroll 1
  for (unsigned round = 0;; ++round) {
#pragma unroll
    for (unsigned stage = 0; stage < kStages; ++stage) {
      const unsigned step = round * kStages + stage;
      if (step * kStepKeys >= static_cast<unsigned>(keys.size())) return;
      take_step(PipelineState<kStages>(step), static_cast<int>(step * kStepKeys));
    }
  }
}

template <int Rows, class T, bool E4m3>
__global__ void __launch_bounds__(kThreads, 1)
    scores_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<Storage<T, E4m3>>();
  const Indexer& p = params.scores.indexer;
  const int block = static_cast<int>(blockIdx.x), row_block = params.spans.divide(block);
  const int first_key = (block - row_block * params.spans.value()) * params.span_keys;
  const int first_row = row_block * kWarpgroups * Rows;
  const Range rows{first_row, min(first_row + kWarpgroups * Rows, p.rows)};
  const Range span{first_key, first_key + min(params.span_keys, p.ranges.keys - first_key)};
  const Range keys = keys_needed(p, rows, span);

  if (threadIdx.x == 0) shared.pipeline.initialize(4 * kWarpgroups), publish_barriers();
  for (int i = 0; i < kWarpgroups && keys.size() > 0; ++i) {
    block_copy<kThreads>(shared.q[i], {kIndexSize, 1, true}, [&](int column) {
      const int row = first_row + i * Rows + column / (kColumns / Rows);
      const int head = column % (kColumns / Rows);
      using Element = const typename Storage<T, E4m3>::Element;
      return GlobalRow<Element>{p.q.at<Element>(row, head), row < p.rows && head < p.heads};
    });
  }
  for (int row = rows.begin; row < rows.end && params.scores.fills; ++row) {
    for (int i = threadIdx.x; i < span.size() - keys.size(); i += kThreads) {
      const int key = span.begin + i + (span.begin + i < keys.begin ? 0 : keys.size());
      *params.scores.scores.at<float>(row, key) = -kInfinity;
    }
  }
  if (keys.size() == 0) return;
  wait_for_copies();
  fence_for_async_reads();
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4 * kWarpgroups) {
    score_keys<Rows>(params.scores, shared, first_row + warp / 4 * Rows, keys, warp);
  } else if (elect_one()) {
    PipelineState<kStages> state;
    for (int key = keys.begin; key < keys.end; key += kStepKeys, state.advance()) {
      load_tile(shared.k[state.stage()], params.k, {key, 0, 0}, shared.pipeline.acquire(state));
    }
  }
}

template <int Rows, class T, bool E4m3>
Status launch_blocks(const Scores& scores, const Launch& launch) {
  // Enough blocks that the last wave is a small part, each long enough to pay for loading q.
  constexpr int kWaves = 20, kMinSteps = 16;
  using Shared = Storage<T, E4m3>;
  constexpr int kBytes = sizeof(typename Shared::Element);
  const Indexer& p = scores.indexer;
  const int row_blocks = ceil_div(p.rows, kWarpgroups * Rows);
  const int steps = ceil_div(p.ranges.keys, kStepKeys);
  const int spans = ceil_div(kWaves * launch.device.sm_count, row_blocks);
  const int span_steps = max(ceil_div(steps, spans), kMinSteps);
  Params params{{}, scores, Divisor(ceil_div(steps, span_steps)), span_steps * kStepKeys};
  const MapAxis none{1, 0, 1};
  INSTRIDE_TRY(make_tensor_map(params.k, p.k.data, {kIndexSize, kBytes, kPanelRowBytes / kBytes},
                               {{{p.ranges.keys, p.k.stride[0], kStepKeys}, none, none}}));
  return launch_kernel<scores_kernel<Rows, T, E4m3>>(
      {dim3(row_blocks * params.spans.value()), kThreads, kHopperBytes<Shared>}, params, launch);
}

}  // namespace

template <int Heads, bool E4m3>
Status scores(const Scores& problem, const Launch& launch) {
  const auto run = [&]<class T>() {
    return launch_blocks<kColumns / Heads, T, E4m3>(problem, launch);
  };
  if constexpr (E4m3) {
    return run.template operator()<BFloat16>();
  } else {
    return with_element_type(problem.indexer.dtype, run);
  }
}

template Status scores<32, false>(const Scores&, const Launch&);
template Status scores<32, true>(const Scores&, const Launch&);
template Status scores<64, false>(const Scores&, const Launch&);
template Status scores<64, true>(const Scores&, const Launch&);
template Status scores<128, false>(const Scores&, const Launch&);
template Status scores<128, true>(const Scores&, const Launch&);

}  // namespace instride::sparse::sm90
