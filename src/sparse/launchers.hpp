// The engines' entry points and limits. The support table sends each only what it serves.
#pragma once

#include "core/launch.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// What both GPU engines share. 16-bit types, and for `topk` also float32, in any layout. A
/// forward, `scores` and `topk` need no workspace.
namespace gpu {
Status topk(const Topk& problem, const Launch& launch);
std::size_t backward_workspace_bytes(const AttentionBackward& problem, const DeviceFacts& device);
std::size_t scores_backward_workspace_bytes(const ScoresBackward& problem,
                                            const DeviceFacts& device);
Status scores_backward(const ScoresBackward& problem, const Launch& launch);
std::size_t loss_workspace_bytes(const Loss& problem, const DeviceFacts& device);
Status loss(const Loss& problem, const Launch& launch);
}  // namespace gpu

/// Compute capability 9.0. q, kv, dout and the indexer's q and k have aligned rows. The strides of
/// the indexer's k are positive and below `kMaxStride`. Other tensors may have any layout.
namespace sm90 {
inline constexpr std::int64_t kMaxStride = std::int64_t{1} << 39;
inline constexpr int kMostIndexerHeads = 128;
Status forward(const Attention& problem, const Launch& launch);
Status backward(const AttentionBackward& problem, const Launch& launch);
Status scores(const Scores& problem, const Launch& launch);
}  // namespace sm90

/// Compute capability 8.0 and later, in any layout.
namespace sm80 {
Status forward(const Attention& problem, const Launch& launch);
Status backward(const AttentionBackward& problem, const Launch& launch);
Status scores(const Scores& problem, const Launch& launch);
}  // namespace sm80

}  // namespace instride::sparse
