// The indexer's loss and its gradients, a chunk of rows at a time.
//
// Both directions fill a chunk's two distributions and normalise each row. Forward then keeps each
// row's divergence, and adds them up at the end. Backward puts the scores' gradients in place of
// the scores, and passes them on.
#include "core/carver.hpp"
#include "device/launch.cuh"
#include "sparse/indexer/gpu/backward.cuh"
#include "sparse/launchers.hpp"
#include "sparse/loss/gpu/distributions.cuh"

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

  float top_score = -kInfinity, top_target = -kInfinity, score_sum = 0, target_sum = 0;
  const bool bad_column = columns.block_each(row, [&](int column) {
    top_score = fmaxf(top_score, scores[column]);
    top_target = at_least(top_target, targets[column]);
  });
  top_score = totals.maximum(top_score);
  top_target = totals.maximum(top_target);
  const bool has_target = top_target != -kInfinity;
  columns.block_each(row, [&](int column) {
    score_sum += expf(scores[column] - top_score);
    target_sum += expf(targets[column] - top_target);
  });
  score_sum = totals.sum(score_sum);
  target_sum = totals.sum(target_sum);

  if (p.divergences == nullptr) {
    columns.block_each(row, [&](int column) {
      const float predicted = expf(scores[column] - top_score) / score_sum;
      const float target = expf(targets[column] - top_target) / target_sum;
      scores[column] = has_target ? predicted - target : 0;
    });
    return;
  }
  const float log_scores = logf(score_sum), log_targets = logf(target_sum);
  float divergence = 0;
  columns.block_each(row, [&](int column) {
    const float log_target = targets[column] - top_target - log_targets, target = expf(log_target);
    if (has_target && target != 0) {
      divergence += target * (log_target - (scores[column] - top_score - log_scores));
    }
  });
  divergence = totals.sum(divergence);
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
  __shared__ BlockTotals totals;
  double own = 0;
  for (unsigned row = threadIdx.x; row < p.rows; row += kThreads) own += p.divergences[row];
  const float mean = totals.sum(static_cast<float>(own / max(p.rows, 1)));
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
                 1.F / static_cast<float>(max(p.indexer.rows, 1)),
                 p.dloss} {
    const int rows = p.indexer.rows, width = backward.columns.width();
    chunk_rows = min(rows, max(kMostChunkEntries / max(width, 1), 1));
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
  const int rows = problem.indexer.rows;
  Distributions chunk{backward.columns, {}, scratch.targets, scratch.scores};
  const auto each_chunk = [&](auto use) -> Status {
    for (int first = 0; first < rows; first = chunk.rows.end) {
      // A second pass finds the only chunk still there.
      if (chunk.rows.size() < rows) {
        chunk.rows = {first, first + min(scratch.chunk_rows, rows - first)};
        INSTRIDE_TRY(fill_distributions(problem, chunk, launch));
        INSTRIDE_TRY(launch_kernel<row_kernel>({dim3(chunk.rows.size()), kThreads},
                                               RowParams{chunk, scratch.divergences}, launch));
      }
      INSTRIDE_TRY(use());
    }
    return {};
  };

  if (problem.dloss != nullptr) {
    const Array dscores{chunk.scores, DType::float32, backward.columns.width()};
    return backward.run(launch, [&](const KeySums& sums) {
      return each_chunk([&] { return backward.add(sums, dscores, chunk.rows, launch); });
    });
  }
  INSTRIDE_TRY(each_chunk([] { return Status(); }));
  return launch_kernel<mean_kernel>({dim3(1), kThreads},
                                    MeanParams{scratch.divergences, rows, problem.loss}, launch);
}

}  // namespace instride::sparse::gpu
