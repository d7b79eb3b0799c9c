// The engines' entry points and limits. The support table sends each only what it serves.
#pragma once

#include "attention/decode/decode.hpp"
#include "core/compiled.hpp"

namespace instride::attention {

/// GPU engines number their tiles with an int: (query rows in all + 256 * batch) * heads is at
/// most this, and in backward so is the same of the keys.
inline constexpr std::int64_t kMaxGpuRowHeads = std::int64_t{1} << 35;

namespace gpu {
using Forward = Status (*)(const Problem& problem, const Launch& launch);

inline std::size_t split_bytes(const Problem& problem, const DeviceFacts& /*device*/) {
  const int most = most_split_queries(problem);
  if (most == 0) return 0;
  Problem split = problem;
  split.most_split_queries = most;
  return split_workspace_bytes(split);
}

/// Decides which sequences are split, and runs one of an engine's two forwards if any may be left.
/// That one then also starts the split kernels.
Status forward(const Problem& problem, const Launch& launch, Forward plain, Forward cached);
}  // namespace gpu

/// 16-bit types on compute capability 9.0. q, k, v and dout have aligned rows, and their strides
/// lie in [0, kMaxStride]. Every other tensor may have any layout.
namespace sm90 {
inline constexpr int kMaxHeadSize = 256;
inline constexpr std::int64_t kMaxStride = (std::int64_t{1} << 39) - 1;

/// A `Remainder`, which starts with the counter of tiles, unless there are about few enough to give
/// each a multiprocessor.
inline std::size_t counter_bytes(const Problem& p, const DeviceFacts& device) {
  const std::int64_t batch = p.batch;
  const std::int64_t rows = p.queries.total_rows(p.batch);
  return rows / 128 * p.heads + batch * p.kv_heads > device.sm_count ? sizeof(Remainder) : 0;
}

inline std::size_t workspace_bytes(const Problem& p, const DeviceFacts& device) {
  return counter_bytes(p, device) + gpu::split_bytes(p, device);
}

/// The chosen algorithm first.
std::vector<Choice::Estimate> backward_estimates(const BackwardProblem& problem,
                                                 const DeviceFacts& device);
Status forward_bfloat16(const Problem& problem, const Launch& launch);
Status forward_float16(const Problem& problem, const Launch& launch);
Status cached_bfloat16(const Problem& problem, const Launch& launch);
Status cached_float16(const Problem& problem, const Launch& launch);
inline Status forward(const Problem& problem, const Launch& launch) {
  return gpu::forward(problem, launch, by_type<true, forward_bfloat16, forward_float16>,
                      by_type<true, cached_bfloat16, cached_float16>);
}
std::size_t backward_workspace_bytes(const BackwardProblem& problem, const DeviceFacts& device);
Status backward(const BackwardProblem& problem, const Launch& launch);
}  // namespace sm90

/// 16-bit types on compute capability 8.0 and later, in any layout.
namespace sm80 {
inline constexpr int kMaxHeadSize = 512;
inline constexpr auto workspace_bytes = gpu::split_bytes;
Status forward_bfloat16(const Problem& problem, const Launch& launch);
Status forward_float16(const Problem& problem, const Launch& launch);
Status cached_bfloat16(const Problem& problem, const Launch& launch);
Status cached_float16(const Problem& problem, const Launch& launch);
inline Status forward(const Problem& problem, const Launch& launch) {
  return gpu::forward(problem, launch, by_type<true, forward_bfloat16, forward_float16>,
                      by_type<true, cached_bfloat16, cached_float16>);
}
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
