// `indexer_topk` on any engine, without a (T, S) matrix of scores.
#include "sparse/from_row.hpp"
#include "sparse/host/kernels.hpp"

namespace instride::sparse {
namespace {

/// The scores at the front of the workspace. The engine has the remainder.
struct Chunk {
  int rows;
  std::int64_t stride;

  std::size_t bytes() const { return rows * stride * sizeof(float); }
};

Chunk chunk_of(std::int64_t max_scores, const Indexer& indexer) {
  constexpr std::int64_t kLine = 128 / sizeof(float), kRowTile = 128;
  const std::int64_t stride = ceil_div<std::int64_t>(indexer.ranges.keys, kLine) * kLine;
  std::int64_t rows = max_scores / max(stride, kLine);
  if (rows > kRowTile && rows < indexer.rows) rows -= rows % kRowTile;
  return {static_cast<int>(clamp<std::int64_t>(rows, 1, indexer.rows)), stride};
}

Scores scores_of(Indexer indexer, Chunk chunk, int first, void* workspace) {
  indexer.rows = min(chunk.rows, indexer.rows - first);
  indexer.q = from_row(indexer.q, first);
  indexer.weights = from_row(indexer.weights, first);
  indexer.q_scales = from_row(indexer.q_scales, first);
  indexer.ranges.starts = from_row(indexer.ranges.starts, first);
  indexer.ranges.ends = from_row(indexer.ranges.ends, first);
  void* data = workspace != nullptr ? workspace : stand_in();
  return {indexer, {data, DType::float32, {chunk.stride, 1}}, /*fills=*/false};
}

}  // namespace

auto Kernels<IndexerTopk>::choose(const Support& support, const IndexerTopk& p, const Site& site,
                                  Choice* choice) -> Kernels {
  return {Kernels<Scores>::choose(support, {p.indexer, {}}, site, choice),
          Kernels<Topk>::choose(support, {}, site, choice), support.max_chunk_scores};
}

std::size_t Kernels<IndexerTopk>::workspace_bytes(const IndexerTopk& p,
                                                  const DeviceFacts& device) const {
  if (p.indexer.ranges.keys == 0) return 0;
  const Chunk chunk = chunk_of(max_chunk_scores, p.indexer);
  // No kernel's workspace grows when the last chunk has fewer rows.
  return chunk.bytes() + scores.workspace_bytes(scores_of(p.indexer, chunk, 0, nullptr), device);
}

Status Kernels<IndexerTopk>::launch(const IndexerTopk& p, const Launch& where) const {
  const Chunk chunk = chunk_of(max_chunk_scores, p.indexer);
  Launch rest = where;
  rest.workspace = static_cast<std::byte*>(where.workspace) + chunk.bytes();
  for (int first = 0; first < p.indexer.rows; first += chunk.rows) {
    const Scores part = scores_of(p.indexer, chunk, first, where.workspace);
    if (part.indexer.ranges.keys > 0) INSTRIDE_TRY(scores.launch(part, rest));
    const Topk top{part.indexer.rows,
                   p.count,
                   part.scores,
                   from_row(p.values, first),
                   from_row(p.indices, first),
                   part.indexer.ranges};
    INSTRIDE_TRY(topk.launch(top, rest));
  }
  return {};
}

}  // namespace instride::sparse
