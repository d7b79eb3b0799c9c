// The `cpu` engine: any type and layout. Results have the same bits for any number of threads.
#pragma once

#include "core/launch.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse::cpu {

std::size_t forward_workspace_bytes(const Attention& problem, const DeviceFacts& device);
Status forward(const Attention& problem, const Launch& launch);

std::size_t backward_workspace_bytes(const AttentionBackward& problem, const DeviceFacts& device);
Status backward(const AttentionBackward& problem, const Launch& launch);

/// Never grows when the problem loses rows.
std::size_t scores_workspace_bytes(const Scores& problem, const DeviceFacts& device);
Status scores(const Scores& problem, const Launch& launch);

std::size_t scores_backward_workspace_bytes(const ScoresBackward& problem,
                                            const DeviceFacts& device);
Status scores_backward(const ScoresBackward& problem, const Launch& launch);

/// Needs no workspace.
Status topk(const Topk& problem, const Launch& launch);

std::size_t loss_workspace_bytes(const Loss& problem, const DeviceFacts& device);
Status loss(const Loss& problem, const Launch& launch);

}  // namespace instride::sparse::cpu
