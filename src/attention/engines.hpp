// The engines' entry points and limits. The support table sends each only what it serves.
#pragma once

#include "attention/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// GPU engines number their tiles with an int: (query rows in all + 256 * batch) * heads is at
/// most this.
inline constexpr std::int64_t kMaxGpuRowHeads = std::int64_t{1} << 35;

/// 16-bit types on compute capability 9.0. q, k and v have aligned rows, and their strides lie in
/// [0, kMaxStride]. Every other tensor may have any layout.
namespace sm90 {
inline constexpr int kMaxHeadSize = 256;
inline constexpr std::int64_t kMaxStride = (std::int64_t{1} << 39) - 1;
inline constexpr std::size_t kWorkspaceBytes = 16;
Status forward(const Problem& problem, const Launch& launch);
}  // namespace sm90

/// 16-bit types on compute capability 8.0 and later, in any layout, with no workspace.
namespace sm80 {
inline constexpr int kMaxHeadSize = 512;
Status forward(const Problem& problem, const Launch& launch);
}  // namespace sm80

/// 16-bit types and float32, in any layout.
namespace cpu {
inline constexpr int kMaxHeadSize = 512;
std::size_t workspace_bytes(int head_size, int value_size);
Status forward(const Problem& problem, const Launch& launch);
}  // namespace cpu

}  // namespace instride::attention
