#include "sparse/host/kernels.hpp"

#include "sparse/from_row.hpp"

namespace instride::sparse {
namespace {

/// The scores at the front of the workspace. The engine has the remainder.
struct Chunk {
  int rows;
  std::int64_t stride;

  std::size_t bytes() const { return rows * stride * sizeof(float); }
};

Chunk chunk_of(const Support& support, const Indexer& indexer) {
  constexpr std::int64_t kLine = 128 / sizeof(float), kRowTile = 128;
  const std::int64_t stride = ceil_div<std::int64_t>(indexer.ranges.keys, kLine) * kLine;
  std::int64_t rows = support.most_chunk_scores / max(stride, kLine);
  if (rows > kRowTile && rows < indexer.rows) rows -= rows % kRowTile;
  return {static_cast<int>(clamp<std::int64_t>(rows, 1, indexer.rows)), stride};
}

Scores scores_of(Indexer indexer, Chunk chunk, int first, void* workspace) {
  indexer.rows = min(chunk.rows, indexer.rows - first);
  for (Array* array : {&indexer.q, &indexer.weights, &indexer.q_scales}) {
    *array = from_row(*array, first);
  }
  indexer.ranges.starts = from_row(indexer.ranges.starts, first);
  indexer.ranges.ends = from_row(indexer.ranges.ends, first);
  const Array scores{workspace != nullptr ? workspace : stand_in(), DType::float32, chunk.stride};
  return {indexer, scores, /*fills=*/false};
}

}  // namespace

std::size_t workspace_bytes(const Support& support, const IndexerTopk& problem,
                            const DeviceFacts& device) {
  if (problem.indexer.ranges.keys == 0) return 0;
  const Chunk chunk = chunk_of(support, problem.indexer);
  return chunk.bytes() +
         workspace_bytes(support, scores_of(problem.indexer, chunk, 0, nullptr), device);
}

Status run(const Support& support, const IndexerTopk& problem, const Launch& launch) {
  const Chunk chunk = chunk_of(support, problem.indexer);
  Launch rest = launch;
  rest.workspace = static_cast<std::byte*>(launch.workspace) + chunk.bytes();
  for (int first = 0; first < problem.indexer.rows; first += chunk.rows) {
    const Scores part = scores_of(problem.indexer, chunk, first, launch.workspace);
    if (part.indexer.ranges.keys > 0) INSTRIDE_TRY(run(support, part, rest));
    const Topk top{.rows = part.indexer.rows,
                   .count = problem.count,
                   .scores = part.scores,
                   .values = from_row(problem.values, first),
                   .indices = from_row(problem.indices, first),
                   .ranges = part.indexer.ranges};
    INSTRIDE_TRY(run(support, top, rest));
  }
  return {};
}

}  // namespace instride::sparse
