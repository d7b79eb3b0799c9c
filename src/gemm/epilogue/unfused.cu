// Epilogues that run as kernels of their own, with a thread for each chunk of the output.
#include "device/launch.cuh"
#include "gemm/common/auxiliary_kernels.hpp"
#include "gemm/epilogue/glu.cuh"
#include "gemm/epilogue/store.cuh"

namespace instride::gemm {
namespace {

constexpr int kThreads = 128;

struct Params {
  Matrix source;
  EpilogueParams epilogue;
  int row_chunks = 0;
  int splits = 0;
  int lane_shift = 0;  ///< 2^this lanes share a chunk, and each adds up some splits.
  const int* ends = nullptr;
  const bool* faulty = nullptr;
  int groups = 0;
  bool clears_rest = false;
};

struct Place {
  int row, column;
};

/// The row is past the end for a thread with no chunk.
template <class Out>
INSTRIDE_DEVICE Place own_place(const Params& params) {
  const unsigned chunks = 32 >> params.lane_shift;  // Of a warp.
  const std::uint64_t warp = std::uint64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  const std::uint64_t index = warp * chunks + (threadIdx.x & (chunks - 1));
  return {static_cast<int>(index / params.row_chunks),
          static_cast<int>(index % params.row_chunks) * Chunk<Out>::kCount};
}

template <auto Kernel, class Out>
Status launch_by_chunks(Params params, const Queue& queue) {
  const Matrix& out = params.epilogue.out;
  params.row_chunks = ceil_div(out.columns, Chunk<Out>::kCount);
  const auto blocks = ceil_div<std::int64_t>(std::int64_t{out.rows} * params.row_chunks,
                                             kThreads >> params.lane_shift);
  return launch_kernel<Kernel>({dim3(blocks), kThreads, 0, queue.overlaps}, params, queue.launch);
}

template <class Out, bool Whole>
INSTRIDE_DEVICE void store(const EpilogueParams& epilogue, Place place,
                           const typename Chunk<Out>::Values& results) {
  const StoreEpilogue<Out, Whole> op(epilogue, 0, place.column);
  op.finish(place.row, true, results, op.fetch(place.row), 1);
}

template <class T, class Out>
__global__ void __launch_bounds__(kThreads)
    reduce_splits_kernel(const __grid_constant__ Params params) {
  begin_after_previous_kernel();
  const EpilogueParams& epilogue = params.epilogue;
  const Place place = own_place<Out>(params);
  const bool inside = place.row < epilogue.out.rows;
  const int lanes = 1 << params.lane_shift, own = lane_index() >> (5 - params.lane_shift);
  typename Chunk<Out>::Values sums = {};
#pragma unroll 4
  for (int split = own; inside && split < params.splits; split += lanes) {
#pragma unroll
    for (int first = 0; first < Chunk<Out>::kCount; first += 4) {
      const auto four =
          Strip<float, true>(params.source, split, place.column + first).load(place.row);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[first + i] += four[i];
    }
  }
  for (int bit = 32 >> params.lane_shift; bit < 32; bit *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
  }
  if (!inside || own != 0) return;
#pragma unroll
  for (int i = 0; i < Chunk<Out>::kCount; ++i) sums[i] *= epilogue.alpha;
  if (epilogue.bias.present()) {
    const float prob = read_prob<T>(epilogue.probs, place.row);
#pragma unroll
    for (int i = 0; i < Chunk<Out>::kCount; ++i) {
      const int column = min(place.column + i, epilogue.out.columns - 1);
      sums[i] = fmaf(prob, read_entry<T>(epilogue.bias, 0, 0, column), sums[i]);
    }
  }
  if (is_whole<Out>(epilogue.out, place.column)) {
    store<Out, true>(epilogue, place, sums);
  } else {
    store<Out, false>(epilogue, place, sums);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ Params params) {
  begin_after_previous_kernel();
  const EpilogueParams& epilogue = params.epilogue;
  const Place place = own_place<T>(params);
  if (place.row >= epilogue.out.rows) return;
  using Pairs = GatedStrip<T, GluForm::any>;
  const int group = first_above(params.ends, params.groups, place.row);
  if (group < params.groups) {
    GluEpilogue<T, GluForm::any>(epilogue, place.column)
        .finish(place.row, true, Pairs(params.source, epilogue.glu, place.column).load(place.row),
                {}, read_prob<T>(epilogue.probs, place.row));
  } else if (params.clears_rest) {
    const Chunk<T> chunk = filling<T>(params.faulty[params.groups]);
    store_chunk(epilogue.out, place.row, place.column, chunk);
    Pairs(epilogue.c, epilogue.glu, place.column)
        .store_if(epilogue.c.present(), place.row, {chunk, chunk});
  }
}

}  // namespace

Status reduce_splits(const Matrix& sums, int splits, const EpilogueParams& epilogue, DType dtype,
                     const Queue& queue) {
  const Params params{.source = sums,
                      .epilogue = epilogue,
                      .splits = splits,
                      .lane_shift = clamp(floor_log2(splits) - 1, 0, splits >= 64 ? 5 : 3)};
  return with_element_type(dtype, [&]<class T>() {
    return epilogue.out.dtype == DType::float32
               ? launch_by_chunks<reduce_splits_kernel<T, float>, float>(params, queue)
               : launch_by_chunks<reduce_splits_kernel<T, T>, T>(params, queue);
  });
}

Status activate(const Matrix& source, const EpilogueParams& epilogue, const Schedule& schedule,
                bool clears_rest, const Queue& queue) {
  const Params params{.source = source,
                      .epilogue = epilogue,
                      .ends = schedule.ends,
                      .faulty = schedule.faulty,
                      .groups = schedule.groups,
                      .clears_rest = clears_rest};
  return with_element_type(source.dtype, [&]<class T>() {
    return launch_by_chunks<activate_kernel<T>, T>(params, queue);
  });
}

}  // namespace instride::gemm
