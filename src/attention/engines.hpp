// The engines' entry points and limits. The support table sends each only what it serves.
#pragma once

#include "attention/problem.hpp"
#include "core/by_type.hpp"

namespace instride::attention {

/// GPU engines number their tiles with an int: (query rows in all + 256 * batch) * heads is at
/// most this, and in backward so is the same of the keys.
inline constexpr std::int64_t kMaxGpuRowHeads = std::int64_t{1} << 35;

/// 16-bit types on compute capability 9.0. q, k, v and dout have aligned rows, and their strides
/// lie in [0, kMaxStride]. Every other tensor may have any layout.
namespace sm90 {
inline constexpr int kMaxHeadSize = 256;
inline constexpr std::int64_t kMaxStride = (std::int64_t{1} << 39) - 1;

/// A counter of tiles, unless there are about few enough to give each a multiprocessor.
inline std::size_t workspace_bytes(const Problem& p, const DeviceFacts& device) {
  const std::int64_t batch = p.batch;
  const std::int64_t rows = p.queries.total_rows(p.batch);
  return rows / 128 * p.heads + batch * p.kv_heads > device.multiprocessors ? 16 : 0;
}

/// The chosen algorithm first.
std::vector<Choice::Estimate> backward_estimates(const BackwardProblem& problem,
                                                 const DeviceFacts& device);
Status forward_bfloat16(const Problem& problem, const Launch& launch);
Status forward_float16(const Problem& problem, const Launch& launch);
inline constexpr auto forward = by_type<Problem, forward_bfloat16, forward_float16>;
std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceFacts& device);
Status backward(const BackwardProblem& problem, const Launch& launch);
}  // namespace sm90

/// 16-bit types on compute capability 8.0 and later, in any layout. Forward needs no workspace.
namespace sm80 {
inline constexpr int kMaxHeadSize = 512;
Status forward_bfloat16(const Problem& problem, const Launch& launch);
Status forward_float16(const Problem& problem, const Launch& launch);
inline constexpr auto forward = by_type<Problem, forward_bfloat16, forward_float16>;
std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceFacts& device);
Status backward(const BackwardProblem& problem, const Launch& launch);
}  // namespace sm80

/// 16-bit types and float32, in any layout.
namespace cpu {
inline constexpr int kMaxHeadSize = 512;
std::size_t workspace_bytes(const Problem& problem, const DeviceFacts& device);
Status forward(const Problem& problem, const Launch& launch);
std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceFacts& device);
Status backward(const BackwardProblem& problem, const Launch& launch);
}  // namespace cpu

}  // namespace instride::attention
