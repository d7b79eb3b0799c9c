// Decode's combine: merges each query's splits and its sink in a fixed order, and writes out and
// lse.
#pragma once

#include "attention/common/row_fill.cuh"
#include "attention/common/warp_rows.cuh"
#include "attention/decode/find.cuh"

namespace instride::attention::decode {

/// Four columns of a result over some splits, not yet divided by the row sum.
struct Partial {
  MaxSum max_sum{-kInfinity, 0.0f};
  float4 values{};

  INSTRIDE_DEVICE void add(const Partial& other) {
    const auto merge = fast_lse_merge(max_sum.row_max, other.max_sum.row_max);
    const auto mix = [&](float a, float b) { return fmaf(a, merge.a, b * merge.b); };
    max_sum = {merge.row_max, mix(max_sum.row_sum, other.max_sum.row_sum)};
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y),
              mix(values.z, other.values.z), mix(values.w, other.values.w)};
  }

  INSTRIDE_DEVICE Partial of_lane(int lane) const {
    const auto get = [&](float value) { return __shfl_sync(kWholeWarp, value, lane); };
    return {{get(max_sum.row_max), get(max_sum.row_sum)},
            {get(values.x), get(values.y), get(values.z), get(values.w)}};
  }
};

/// Of the results from `first` on. The lanes below 2^`width_shift` receive the sum.
INSTRIDE_DEVICE Partial warp_add_splits(const Params& params, std::int64_t first, int splits,
                                        int width_shift, int column) {
  constexpr int kAtOnce = 4;
  const int columns = params.splitter.columns();
  const MaxSum* max_sums = params.scratch.max_sums + first;
  const float* values = params.scratch.partial_out + first * columns + min(column, columns - 4);
  const int sharers = 32 >> width_shift;
  Partial sum;
#pragma unroll 1
  for (int start = lane_index() >> width_shift; start < splits; start += kAtOnce * sharers) {
    Partial loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int split = min(start + i * sharers, splits - 1);
      loaded[i] = {max_sums[split], *reinterpret_cast<const float4*>(values + split * columns)};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum.add(start + i * sharers < splits ? loaded[i] : Partial{});
  }
#pragma unroll 1
  for (int bit = 1 << width_shift; bit < 32; bit *= 2) sum.add(sum.of_lane(lane_index() ^ bit));
  return sum;
}

template <class T>
INSTRIDE_DEVICE void warp_combine(const Params& params, const PlacedSequence& sequence, int place,
                                  int head) {
  const Problem& p = params.problem;
  const int batch = sequence.batch;
  const Placement& placement = sequence.placement;
  const int outer = p.queries.sequence(batch).outer;
  const float gain = p.dropout.gain * p.v_scale.of(head / params.packing.group);
  const float sink = p.sinks.present() ? read_value<T>(p.sinks, batch, head) : -kInfinity;
  const CombineShape shape = CombineShape::of(placement.splits.count, params.splitter.columns());
  const int query = (place - placement.first_warp) / shape.warps;
  const int own_warp = place - placement.first_warp - query * shape.warps;
  const int width = 1 << shape.width_shift;
  const int column = 4 * (own_warp * width + (lane_index() & (width - 1)));

  wait_for_previous_kernel();
  release_next_kernel();
  Partial sum = warp_add_splits(params, params.first_result(placement, query, head),
                                placement.splits.count, shape.width_shift, column);
  // An absent sink adds nothing beside a key, and gives a row without keys a sum of 1.
  sum.add({{sink, 1.0f}});
  if (lane_index() >= width) return;
  if (column == 0 && p.lse.present()) {
    *p.lse.at<float>(outer, query, head) =
        fmaf(fast_log2(sum.max_sum.row_sum), kLn2, sum.max_sum.row_max);
  }
  const float factor = gain * fast_reciprocal(sum.max_sum.row_sum);
  const float4 four{sum.values.x * factor, sum.values.y * factor, sum.values.z * factor,
                    sum.values.w * factor};
  if (params.out.float32) {
    return Chunk<float>::round({four.x, four.y, four.z, four.w})
        .store_global(p.out.at<float>(outer, query, head) + column * p.out.stride[kColumn],
                      p.out.stride[kColumn], params.out.aligned, p.value_size - column);
  }
  const std::uint32_t words[4] = {pack<T>(four.x, four.y), pack<T>(four.z, four.w)};
  T* target = p.out.at<T>(outer, query, head) + column * p.out.stride[kColumn];
  if (params.out.aligned && column + 4 <= p.value_size) {
    *reinterpret_cast<uint2*>(target) = {words[0], words[1]};
  } else {
    store_elements(target, p.out.stride[kColumn], min(p.value_size - column, 4), words);
  }
}

/// Where warps plan, writes NaN over the rows of sequences with a bad length.
INSTRIDE_DEVICE void warp_mark_bad_lengths(const Problem& p, int warp, int warps) {
#pragma unroll 1
  for (int row = warp; row < p.batch * p.queries.rows; row += warps) {
    const int batch = row / p.queries.rows;
    if (p.keys.has_valid_length(batch)) continue;
    warp_fill_row(GappedOutput::of_forward(p), batch, row - batch * p.queries.rows, true);
  }
}

/// It starts only once the plan is complete, so it finds its first result before it waits.
template <class T>
__global__ void __launch_bounds__(32 * kCombineWarps, kResidentCombineBlocks)
    combine_kernel(const __grid_constant__ Params params) {
  __shared__ PlacedSequence found;
  const Problem& p = params.problem;
  const int combines = params.read_counts().combines;
#pragma unroll 1
  for (int number = blockIdx.x; number < combines; number += gridDim.x) {
    const int place = number / params.head_groups;
    if (warp_index() == 0) {
      const PlacedSequence own = warp_find_sequence<&Placement::first_warp>(params, place);
      if (lane_index() == 0) found = own;
    }
    __syncthreads();
    const PlacedSequence sequence = found;
    __syncthreads();
    if (sequence.batch < 0) break;
    const int first = (number - place * params.head_groups) * kCombineWarps + warp_index();
#pragma unroll 1
    for (int head = first; head < p.heads; head += params.head_groups * kCombineWarps) {
      warp_combine<T>(params, sequence, place, head);
      __syncwarp();
    }
  }
  const auto warps = static_cast<int>(gridDim.x * kCombineWarps);
  const auto warp = static_cast<int>(blockIdx.x * kCombineWarps + warp_index());
  wait_for_previous_kernel();
  // From the last warps, which have least to combine.
  if (params.planner == Planner::warps) warp_mark_bad_lengths(p, warps - 1 - warp, warps);
}

}  // namespace instride::attention::decode
