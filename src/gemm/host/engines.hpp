// The engines' entry points and limits. The support table sends each only what it serves.
//
// `Launch::workspace` is the engine's own part, 16-byte aligned. The size of that part depends on a
// program's sizes and on which matrices are present, never on a stride or an address.
#pragma once

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm {

/// Of a routing on a GPU, which counts each expert's entries in shared memory.
inline constexpr int kMaxGpuExperts = 8192;

/// GPU engines number a GEMM's tiles with an int. For each GEMM this is at most 2^30.
inline double max_gpu_tiles(const Gemm& gemm, const Groups& groups) {
  const double tiles = (gemm.rows / 64.0 + 1) * (gemm.columns / 64.0 + 1);
  if (gemm.grouping == Grouping::k) return tiles * groups.count;
  return tiles + (gemm.columns / 64.0 + 1) * groups.count;
}

/// What a kernel's launcher is given.
struct KernelCall {
  const Work& work;
  const Gemm& gemm;  ///< That the work was made from. It gives the quantised operands.
  const KernelConfig& config;
};

using Launcher = Status(const KernelCall&, const Launch&);

struct ProgramKernels;

/// Both GPU engines: launches the chosen GEMM kernels, and the auxiliary kernels around them.
Status run_on_gpu(const ProgramKernels& kernels, const Program& program, const Launch& launch);

/// 16-bit types on compute capability 9.0. Of each GEMM with no size of 0:
///  - a and b have strides in [0, kMaxStride], and aligned rows or aligned columns;
///  - grouped along M, a has aligned rows;
///  - grouped along K, a has aligned columns and b aligned rows.
/// Every other matrix may have any layout.
///
/// Those rules hold for the data of a quantised operand too, in bytes, and its scales may have any
/// layout. Besides, where there is one:
///  - b is quantised, and every quantised operand has `along_k`;
///  - a quantised a is not gathered, nor in GGUF, and if it has 4 bits its rows are aligned;
///  - GGUF's data are contiguous along K, and with 4 bits K is even;
///  - grouped along K, both are `grouped` and neither is gathered. Both may be `padded` instead of
///    following the third rule, if they are fp8_block and aligned along K.
namespace sm90 {
inline constexpr std::int64_t kMaxStride = (std::int64_t{1} << 39) - 1;
inline constexpr int kPreferredRowBytes = 128;
template <DType Type>
Status launch_16bit(const KernelCall& call, const Launch& launch);
template <DType Type>
Status launch_fp8(const KernelCall& call, const Launch& launch);
template <DType Type>
Status launch_dequant(const KernelCall& call, const Launch& launch);
template <DType Type>
Status launch_dequant_read_only(const KernelCall& call, const Launch& launch);
}  // namespace sm90

/// 16-bit types on compute capability 8.0 and later, in any layout.
namespace sm80 {
inline constexpr int kPreferredRowBytes = 128;
template <DType Type>
Status launch_16bit(const KernelCall& call, const Launch& launch);
template <DType Type>
Status launch_dequant(const KernelCall& call, const Launch& launch);
}  // namespace sm80

/// 16-bit types and float32, in any layout.
namespace cpu {
inline constexpr int kPreferredRowBytes = 1;  ///< Any stride is as fast.
std::size_t workspace_bytes(const Program& program, const DeviceFacts& device);
Status run(const Program& program, const Launch& launch);
}  // namespace cpu

}  // namespace instride::gemm
