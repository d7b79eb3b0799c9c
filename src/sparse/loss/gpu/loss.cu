// The indexer's loss and its gradients, a chunk of rows at a time.
//
// Both directions fill a chunk's two distributions and normalise each row. Forward then keeps each
// row's KL divergence, and adds them up at the end. Backward puts the scores' gradients in place of
// the scores, and passes them on.

#include "device/launch.cuh"
#include "sparse/indexer/gpu/backward.cuh"
#include "sparse/launchers.hpp"
#include "sparse/loss/gpu/distributions.cuh"

namespace instride::sparse::gpu {
namespace {

using namespace device;

constexpr int kThreads = 512;

struct RowParams {
  Distributions chunk;
  float* divergences = nullptr;  ///< (T,). Null in backward.
};

/// A block to a row.
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ RowParams p) {
  __shared__ BlockReduce reduce;
  const Columns& columns = p.chunk.columns;
  const int row = p.chunk.rows.begin + static_cast<int>(blockIdx.x);
  const float* targets = p.chunk.targets + p.chunk.start_of(row);
  float* scores = p.chunk.scores + p.chunk.start_of(row);

  // The row max and sum of both softmaxes.
  float max_score = -kInfinity, max_target = -kInfinity, score_sum = 0, target_sum = 0;
  const bool bad_column = columns.block_each(row, [&](int column) {
    max_score = fmaxf(max_score, scores[column]);
    max_target = at_least(max_target, targets[column]);
  });
  max_score = reduce.maximum(max_score);
  max_target = reduce.maximum(max_target);
  const bool has_target = max_target != -kInfinity;
  columns.block_each(row, [&](int column) {
    score_sum += expf(scores[column] - max_score);
    target_sum += expf(targets[column] - max_target);
  });
  score_sum = reduce.sum(score_sum);
  target_sum = reduce.sum(target_sum);

  if (p.divergences == nullptr) {
    columns.block_each(row, [&](int column) {
      const float predicted = expf(scores[column] - max_score) / score_sum;
      const float target = expf(targets[column] - max_target) / target_sum;
      scores[column] = has_target ? predicted - target : 0;
    });
    return;
  }
  const float log_scores = logf(score_sum), log_targets = logf(target_sum);
  float divergence = 0;
  columns.block_each(row, [&](int column) {
    const float log_target = targets[column] - max_target - log_targets, target = expf(log_target);
    if (has_target && target != 0) {
      divergence += target * (log_target - (scores[column] - max_score - log_scores));
    }
  });
  divergence = reduce.sum(divergence);
  if (columns.block_is_bad(row, bad_column)) divergence = kNotANumber;
  if (threadIdx.x == 0) p.divergences[row] = divergence;
}

struct MeanParams {
  const float* divergences = nullptr;
  int rows = 0;
  float* loss = nullptr;
};

/// One block, so the order is fixed.
__global__ void __launch_bounds__(kThreads) mean_kernel(const __grid_constant__ MeanParams p) {
  __shared__ BlockReduce reduce;
  double own = 0;
  for (unsigned row = threadIdx.x; row < p.rows; row += kThreads) own += p.divergences[row];
  const float mean = reduce.sum(static_cast<float>(own / max(p.rows, 1)));
  if (threadIdx.x == 0) *p.loss = mean;
}

}  // namespace

Status loss(const Loss& problem, const Launch& launch) {
  const LossWorkspace space(problem, launch.workspace);
  const int rows = problem.indexer.rows;
  const Columns columns{problem.attention.slots, problem.indexer.ranges};
  Distributions chunk{columns, {}, space.targets, space.scores};
  const auto each_chunk = [&](auto use) -> Status {
    for (int first = 0; first < rows; first = chunk.rows.end) {
      // A second pass finds the only chunk still there.
      if (chunk.rows.size() < rows) {
        chunk.rows = {first, first + min(space.chunk_rows, rows - first)};
        INSTRIDE_TRY(fill_distributions(problem, chunk, launch));
        INSTRIDE_TRY(launch_kernel<row_kernel>({dim3(chunk.rows.size()), kThreads},
                                               RowParams{chunk, space.divergences}, launch));
      }
      INSTRIDE_TRY(use());
    }
    return {};
  };

  if (problem.dloss != nullptr) {
    const IndexerBackward backward{problem.indexer, columns, problem.gradients,
                                   1.F / static_cast<float>(max(rows, 1)), problem.dloss};
    const Strided<2> dscores{chunk.scores, DType::float32, {columns.width(), 1}};
    return backward.run(launch, [&](const KeyGrads& dk) {
      return each_chunk([&] { return backward.add(dk, dscores, chunk.rows, launch); });
    });
  }
  INSTRIDE_TRY(each_chunk([] { return Status(); }));
  return launch_kernel<mean_kernel>({dim3(1), kThreads},
                                    MeanParams{space.divergences, rows, problem.loss}, launch);
}

}  // namespace instride::sparse::gpu
