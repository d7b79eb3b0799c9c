// The GPU kernels' launchers. host/kernels.cpp names them, and sends each only what it serves.
// `Heads` is how many heads of a row one block takes, and `D` the head size.
#pragma once

#include "core/launch.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// What both GPU engines share. 16-bit types, and for `topk` also float32, in any layout.
namespace gpu {
Status topk(const Topk& problem, const Launch& launch);
Status scores_backward(const ScoresBackward& problem, const Launch& launch);
Status loss(const Loss& problem, const Launch& launch);
}  // namespace gpu

/// Compute capability 9.0. q, kv, dout and the indexer's q and k have aligned rows. The strides of
/// the indexer's k are positive and below `kMaxStride`. Other tensors may have any layout.
namespace sm90 {
inline constexpr std::int64_t kMaxStride = std::int64_t{1} << 39;
inline constexpr int kMaxIndexerHeads = 128;
template <int Heads, int D>
Status forward(const Attention& p, const Launch& launch);
template <int Heads, int D>
Status backward(const AttentionBackward& problem, const Launch& launch);
template <int Heads, bool E4m3>
Status scores(const Scores& problem, const Launch& launch);
}  // namespace sm90

/// Compute capability 8.0 and later, in any layout.
namespace sm80 {
template <int Heads>
Status forward(const Attention& problem, const Launch& launch);
template <int Heads>
Status backward(const AttentionBackward& problem, const Launch& launch);
template <bool E4m3>
Status scores(const Scores& problem, const Launch& launch);
}  // namespace sm80

}  // namespace instride::sparse
