// MoE dispatch and combine: sorts a routing's entries by expert, keeping their order, and sums each
// token's results.
//
// The sort counts. Each block has a run of the entries: one kernel counts them by expert, and the
// next gives each its row. With a single run the second kernel does both.
#include "device/launch.cuh"
#include "device/scan.cuh"
#include "gemm/common/access.cuh"
#include "gemm/common/auxiliary_kernels.hpp"
#include "gemm/host/engines.hpp"

namespace instride::gemm {
namespace {

constexpr int kCombineThreads = 128;

struct Sort {
  Routing routing;
  Divisor choices, experts_divisor;
  int entries, experts, run_entries;
  int* counts;  ///< By run, then by expert.
  EvenTables tables;

  /// -1 for an entry that is skipped or does not exist.
  INSTRIDE_DEVICE int expert(int entry) const {
    if (entry >= entries) return -1;
    const int token = choices.divide(entry);
    const int id = routing.expert(token, entry - token * routing.choices, experts);
    return id < experts ? id : -1;
  }

  INSTRIDE_DEVICE Range own_run() const {
    const int begin = static_cast<int>(blockIdx.x) * run_entries;
    return {begin, min(begin + run_entries, entries)};
  }
};

struct Counters {
  int totals[kMaxGpuExperts];
  int next_rows[kMaxGpuExperts];
  BlockScan<Sum>::Shared scan, tile_scan;

  INSTRIDE_DEVICE void clear(int experts) {
    for (int i = threadIdx.x; i < experts; i += kSortThreads) totals[i] = next_rows[i] = 0;
    __syncthreads();
  }

  INSTRIDE_DEVICE void count_own_run(const Sort& sort) {
    const Range run = sort.own_run();
    for (int entry = run.begin + threadIdx.x; entry < run.end; entry += kSortThreads) {
      if (const int expert = sort.expert(entry); expert >= 0) atomicAdd(&totals[expert], 1);
    }
    __syncthreads();
  }

  /// Also puts the entries of earlier runs in `next_rows`.
  INSTRIDE_DEVICE void add_up_runs(const Sort& sort) {
#pragma unroll 4
    for (int i = threadIdx.x; i < gridDim.x * sort.experts; i += kSortThreads) {
      const int run = sort.experts_divisor.divide(i), count = sort.counts[i];
      atomicAdd(&totals[i - run * sort.experts], count);
      if (run < blockIdx.x) atomicAdd(&next_rows[i - run * sort.experts], count);
    }
    __syncthreads();
  }
};

__global__ void __launch_bounds__(kSortThreads) count_kernel(const __grid_constant__ Sort sort) {
  auto& counters = shared_storage<Counters>();
  counters.clear(sort.experts);
  begin_after_previous_kernel();
  counters.count_own_run(sort);
  for (int i = threadIdx.x; i < sort.experts; i += kSortThreads) {
    sort.counts[blockIdx.x * sort.experts + i] = counters.totals[i];
  }
}

template <class T>
__global__ void __launch_bounds__(kSortThreads) place_kernel(const __grid_constant__ Sort sort) {
  auto& counters = shared_storage<Counters>();
  const Routing& routing = sort.routing;
  counters.clear(sort.experts);
  begin_after_previous_kernel();
  gridDim.x == 1 ? counters.count_own_run(sort) : counters.add_up_runs(sort);

  const EvenTables& tables = sort.tables;
  const bool fills_tables = tables.ends != nullptr && blockIdx.x == 0;
  BlockScan<Sum> scan(counters.scan), tile_scan(counters.tile_scan);
  for (int first = 0; first <= sort.experts; first += kSortThreads) {
    const int expert = first + threadIdx.x;
    const int count = expert < sort.experts ? counters.totals[expert] : 0;
    const auto rows = scan(count);
    if (fills_tables) {
      const int tiles = tile_scan((count + tables.height - 1) >> floor_log2(tables.height)).through;
      if (expert <= sort.experts) {
        tables.tile_ends[0][expert] = tables.tile_ends[1][expert] = tiles;
        tables.faulty[expert] = false;
      }
      if (expert < sort.experts) tables.ends[expert] = rows.through;
    }
    if (expert >= sort.experts) continue;
    counters.next_rows[expert] += rows.before;
    if (blockIdx.x == 0) routing.offsets[expert] = rows.through;
  }

  const Range run = sort.own_run();
  for (int first = run.begin; first < run.end; first += kSortThreads) {
    const int entry = first + threadIdx.x, expert = sort.expert(entry);
    const unsigned alike = __match_any_sync(kWholeWarp, expert);
    const int rank = __popc(alike & ((1u << lane_index()) - 1));
    // The warps take turns, which keeps the order.
    int row = 0;
    for (int warp = 0; warp < min(ceil_div(run.end - first, 32), kSortThreads / 32); ++warp) {
      __syncthreads();
      if (warp == threadIdx.x / 32 && rank == 0 && expert >= 0) {
        row = counters.next_rows[expert];
        counters.next_rows[expert] = row + __popc(alike);
      }
    }
    row = __shfl_sync(kWholeWarp, row, __ffs(alike) - 1) + rank;
    if (entry < run.end) routing.row_of_entry[entry] = expert >= 0 ? row : -1;
    if (expert < 0) continue;
    const int token = sort.choices.divide(entry);
    routing.token_of_row[row] = token;
    if (routing.weights.present()) {
      routing.probs[row] =
          read_entry<T>(routing.weights, 0, token, entry - token * routing.choices);
    }
  }
}

struct Combine {
  Combination matrices;
  const int* row_of_entry;
  int choices;
  Divisor token_blocks;
};

/// A thread for each chunk of the target. The source is workspace, with rows padded to whole
/// chunks. It is float32 if `Wide`, and otherwise of type T.
template <class T, bool Wide>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ Combine work) {
  constexpr int kAtOnce = 4;
  begin_after_previous_kernel();
  const int token = work.token_blocks.divide(blockIdx.x);
  const int block = blockIdx.x - token * work.token_blocks.value();
  const int column = 8 * (block * kCombineThreads + static_cast<int>(threadIdx.x));
  if (column >= work.matrices.target.columns) return;
  using Loaded = std::conditional_t<Wide, Unrounded<T>, Chunk<T>>;
  const Strip<std::conditional_t<Wide, float, T>, true> source(work.matrices.source, 0, column);
  const int* rows = work.row_of_entry + token * work.choices;
  float sums[8] = {};
  for (int first = 0; first < work.choices; first += kAtOnce) {
    Loaded chunks[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i < work.choices ? rows[first + i] : -1;
      if (row >= 0) chunks[i] = Loaded::load(source.at(row));
    }
#pragma unroll
    for (int i = 0; i < 8 * kAtOnce; ++i) sums[i % 8] += chunks[i / 8][i % 8];
  }
  store_chunk(work.matrices.target, token, column, Chunk<T>::round(sums));
}

}  // namespace

Status route(const Program& program, int* counts, const EvenTables& tables, const Queue& queue) {
  const Routing& routing = *program.routing;
  const Groups& groups = program.groups;
  const int runs = sort_runs(groups);
  const Sort sort{routing,
                  Divisor(max(routing.choices, 1)),
                  Divisor(max(groups.count, 1)),
                  groups.rows,
                  groups.count,
                  ceil_div(groups.rows, runs * kSortThreads) * kSortThreads,
                  counts,
                  tables};
  const Grid grid{dim3(runs), kSortThreads, kPortableBytes<Counters>, queue.overlaps};
  if (runs > 1) INSTRIDE_TRY(launch_kernel<count_kernel>(grid, sort, queue.launch));
  return with_element_type(program.dtype, [&]<class T>() {
    return launch_kernel<place_kernel<T>>(grid, sort, queue.launch);
  });
}

Status combine(const Program& program, const Queue& queue) {
  const Matrix& target = program.combination.target;
  if (!target.present() || target.rows == 0 || target.columns == 0) return {};
  const int token_blocks = ceil_div(target.columns, 8 * kCombineThreads);
  const Combine work{program.combination, program.routing->row_of_entry, program.routing->choices,
                     Divisor(token_blocks)};
  const Grid grid{dim3(target.rows * token_blocks), kCombineThreads, 0, queue.overlaps};
  return with_element_type(program.dtype, [&]<class T>() {
    return work.matrices.source.dtype == DType::float32
               ? launch_kernel<combine_kernel<T, true>>(grid, work, queue.launch)
               : launch_kernel<combine_kernel<T, false>>(grid, work, queue.launch);
  });
}

}  // namespace instride::gemm
