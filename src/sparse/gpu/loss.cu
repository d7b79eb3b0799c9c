// The indexer's loss and its gradients, a chunk of rows at a time.
//
// Both directions fill a chunk's two distributions and normalise each row. Forward then keeps each
// row's divergence, and adds them up at the end. Backward puts the scores' gradients in place of
// the scores, and passes them on.
#include "core/carver.hpp"
#include "device/launch.cuh"
#include "sparse/engines.hpp"
#include "sparse/gpu/indexer_gradients.cuh"
#include "sparse/gpu/slot_sums.cuh"

namespace instride::sparse::gpu {
namespace {

using namespace device;

constexpr int kThreads = 512;
constexpr int kMostChunkEntries = 1 << 25;  // Two float32 matrices of these take 256 MiB.

struct RowParams {
  Distributions chunk;
  float* divergences = nullptr;  ///< (T,). Null in backward.
};

/// A block to a row.
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ RowParams p) {
  __shared__ BlockTotals totals;
  const Columns& columns = p.chunk.columns;
  const int row = p.chunk.rows.begin + static_cast<int>(blockIdx.x);
  const float* targets = p.chunk.targets + p.chunk.start_of(row);
  float* scores = p.chunk.scores + p.chunk.start_of(row);

  float largest = -kInfinity, target_sum = 0, score_sum = 0;
  columns.block_each(row, [&](int column) {
    largest = fmaxf(largest, scores[column]);
    target_sum += targets[column];
  });
  largest = totals.maximum(largest);
  target_sum = totals.sum(target_sum);
  columns.block_each(row, [&](int column) { score_sum += expf(scores[column] - largest); });
  score_sum = totals.sum(score_sum);

  if (p.divergences == nullptr) {
    columns.block_each(row, [&](int column) {
      const float predicted = expf(scores[column] - largest) / score_sum;
      scores[column] = target_sum == 0 ? 0 : predicted - targets[column] / target_sum;
    });
    return;
  }
  const float log_sum = logf(score_sum);
  float divergence = 0;
  columns.block_each(row, [&](int column) {
    const float target = target_sum == 0 ? 0 : targets[column] / target_sum;
    if (target != 0) divergence += target * (logf(target) - (scores[column] - largest - log_sum));
  });
  divergence = totals.sum(divergence);
  if (threadIdx.x == 0) p.divergences[row] = divergence;
}

struct MeanParams {
  const float* divergences = nullptr;
  int rows = 0;
  float* loss = nullptr;
};

/// One block, so the order is fixed.
__global__ void __launch_bounds__(kThreads) mean_kernel(const __grid_constant__ MeanParams p) {
  __shared__ BlockTotals totals;
  double own = 0;
  for (unsigned row = threadIdx.x; row < p.rows; row += kThreads) own += p.divergences[row];
  const float mean = totals.sum(static_cast<float>(own / greater(p.rows, 1)));
  if (threadIdx.x == 0) *p.loss = mean;
}

/// With no workspace only `bytes` means anything.
struct Scratch {
  IndexerBackward backward;
  int chunk_rows;
  float* divergences = nullptr;  ///< Backward has the sums of dk in their place.
  float *targets, *scores;       ///< Of a chunk.
  std::size_t bytes;

  Scratch(const Loss& p, void* workspace)
      : backward{p.indexer,
                 {p.attention.slots, p.indexer.ranges},
                 p.gradients,
                 1.F / static_cast<float>(greater(p.indexer.rows, 1)),
                 p.dloss} {
    const int rows = p.indexer.rows, width = backward.columns.width();
    chunk_rows = lesser(rows, greater(kMostChunkEntries / greater(width, 1), 1));
    Carver carver(workspace);
    if (p.dloss != nullptr) {
      carver.array<std::byte>(backward.space().bytes());
    } else {
      divergences = carver.array<float>(rows);
    }
    const std::size_t entries = static_cast<std::size_t>(chunk_rows) * width;
    targets = carver.array<float>(entries);
    scores = carver.array<float>(entries);
    bytes = carver.bytes();
  }
};

}  // namespace

std::size_t loss_workspace_bytes(const Loss& problem, const DeviceFacts& /*device*/) {
  return Scratch(problem, nullptr).bytes;
}

Status loss(const Loss& problem, const Launch& launch) {
  const Scratch scratch(problem, launch.workspace);
  const IndexerBackward& backward = scratch.backward;
  const bool is_forward = problem.dloss == nullptr;
  const int rows = problem.indexer.rows;
  Distributions chunk{backward.columns, {}, scratch.targets, scratch.scores};
  const Array dscores{chunk.scores, DType::float32, backward.columns.width()};

  if (!is_forward) {
    INSTRIDE_TRY(backward.begin({}, problem.attention.lse, problem.attention.heads, launch));
  }
  while (chunk.rows.end < rows) {
    const int first = chunk.rows.end;
    chunk.rows = {first, first + lesser(scratch.chunk_rows, rows - first)};
    INSTRIDE_TRY(fill_distributions(problem, chunk, launch));
    INSTRIDE_TRY(launch_kernel<row_kernel>({dim3(chunk.rows.size()), kThreads},
                                           RowParams{chunk, scratch.divergences}, launch));
    if (!is_forward) INSTRIDE_TRY(backward.add(dscores, chunk.rows, launch));
  }
  if (!is_forward) return backward.finish(launch);
  return launch_kernel<mean_kernel>({dim3(1), kThreads},
                                    MeanParams{scratch.divergences, rows, problem.loss}, launch);
}

}  // namespace instride::sparse::gpu
