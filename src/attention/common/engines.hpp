// The engines' entry points and limits. The host sends each only what it serves.
#pragma once

#include "attention/common/kernel_table.hpp"
#include "attention/common/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// GPU engines number their tiles with an int: (query rows in all + 256 * batch) * heads is at
/// most this, and in backward so is the same of the keys.
inline constexpr std::int64_t kMaxGpuRowHeads = std::int64_t{1} << 35;

/// DeepSeek's MLA: 512 latent columns, which are also the value, and 64 for RoPE.
inline constexpr int kMlaHeadSize = 576;

struct BackwardScratch;

/// Every decision about a forward call.
struct ForwardKernels {
  Engine engine = Engine::cpu;
  int max_decode_queries = 0;           ///< For the `Problem`.
  const NamedKernel* decode = nullptr;  ///< Null if that is 0.
  const NamedKernel* main = nullptr;    ///< Null if decode takes every sequence. It starts decode.
};

struct BackwardKernels {
  Engine engine = Engine::cpu;
  const NamedKernel* main = nullptr;
  int splits = 1;                  ///< Of each tile of keys, along the queries.
  bool inline_preprocess = false;  ///< The first pass does the preprocess kernel's work.
};

/// 16-bit types on compute capability 9.0. q, k, v and dout have aligned rows, and their strides
/// lie in [0, kMaxStride]. Every other tensor may have any layout.
namespace sm90 {
inline constexpr int kMaxHeadSize = 256;
inline constexpr std::int64_t kMaxStride = (std::int64_t{1} << 39) - 1;

template <DType>
Status forward(const ForwardKernels& kernels, const Problem& problem, const Launch& launch);
template <DType>
Status backward(const NamedKernel& kernel, const BackwardProblem& problem,
                const BackwardScratch& scratch, const Launch& launch);
/// Past `kMaxHeadSize`, for a v that is a view of k and no dropout.
template <DType>
Status mla_forward(const NamedKernel& kernel, const Problem& problem, const Launch& launch);
}  // namespace sm90

/// 16-bit types on compute capability 8.0 and later, in any layout.
namespace sm80 {
inline constexpr int kMaxHeadSize = 512;

template <DType>
Status forward(const ForwardKernels& kernels, const Problem& problem, const Launch& launch);
template <DType>
Status backward(const NamedKernel& kernel, const BackwardProblem& problem,
                const BackwardScratch& scratch, const Launch& launch);
}  // namespace sm80

namespace decode {
/// What decode leaves for sm90's persistent main kernel.
struct alignas(16) Remainder {
  int claimed = 0;  ///< Its tile counter.
  Range sequences;  ///< Holds all that have more queries.
};

/// Writes `out` and `lse` of every sequence that has from 1 to `max_decode_queries` queries, and of
/// the rows of no sequence or of a spoiled one, and `remainder` unless it is null. The first of its
/// kernels is an ordinary launch.
template <DType>
Status forward(const NamedKernel& kernel, const Problem& problem, Remainder* remainder,
               const Launch& launch);
}  // namespace decode

/// sm90's forward workspace starts with a `Remainder`, for its counter, unless the tiles are about
/// few enough to give each an SM.
inline std::size_t tile_counter_bytes(const Problem& p, const DeviceFacts& device) {
  const std::int64_t rows = p.queries.total_rows(p.batch);
  const std::int64_t tiles = rows / 128 * p.heads + std::int64_t{p.batch} * p.kv_heads;
  return tiles > device.sm_count ? sizeof(decode::Remainder) : 0;
}

/// 16-bit types and float32, in any layout.
namespace cpu {
inline constexpr int kMaxHeadSize = 512;
std::size_t workspace_bytes(const Problem& problem);
std::size_t workspace_bytes(const BackwardProblem& problem);
Status forward(const Problem& problem, const Launch& launch);
Status backward(const BackwardProblem& problem, const Launch& launch);
}  // namespace cpu

}  // namespace instride::attention
