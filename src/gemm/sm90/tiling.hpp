// The tiles of the Hopper GEMM kernels.
#pragma once

#include "core/engine_choice.hpp"
#include "gemm/common/work.hpp"
#include "gemm/epilogue/mxfp8_copies.hpp"

namespace instride::gemm::sm90 {

inline constexpr int kMaxRows = 256, kUnit = 8, kMMajorUnit = 64;

/// The step of the kernels for quantised operands, unless a block is longer.
inline constexpr int kQuantizedStepK = 128;

inline int clusters_of(const DeviceFacts& device) { return max(device.sm_count / 2, 1); }

// The time to compile grows faster than a kernel does, so b's formats are dealt out to several
// dequantising kernels. GGUF's six commonest have one, and its others those after the integers'.
inline constexpr int kScaledKernel = 0, kCommonGgufKernel = 1, kIntegerKernel = 2;

constexpr int kernel_of(Format format) {
  constexpr int kInKernel = 6;
  if (quant::info_of(format).can_quantize) return kScaledKernel;
  if (!quant::is_gguf(format)) return kIntegerKernel;
  int earlier = 0;
  for (int i = 0; i < static_cast<int>(format); ++i) earlier += quant::kFormats[i].is_gguf ? 1 : 0;
  return earlier < kInKernel ? kCommonGgufKernel : kIntegerKernel + earlier / kInKernel;
}

/// Such a kernel has two widths of wgmma, and needs an a that is 16-bit and K-major.
constexpr bool is_lean(int kernel) { return kernel >= kIntegerKernel; }

/// Both operands, with float32 scales.
inline bool is_fp8_block(const Gemm& gemm) {
  const auto is = [](const auto& operand) {
    return operand && quant::info_of(operand->problem.format).suits_fp8_wgmma &&
           !operand->problem.converts_scales();
  };
  return is(gemm.a_quant) && is(gemm.b_quant);
}

inline bool suits_fp8_wgmma(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  if (!is_fp8_block(gemm)) {
    return decline(gemm.a_name, " and ", gemm.b_name,
                   " are not both in fp8_block with float32 scales");
  }
  if (operand_a(gemm).mn_major || operand_b(gemm).mn_major) {
    return decline(operand_a(gemm).mn_major ? gemm.a_name : gemm.b_name,
                   " is not contiguous along K, as FP8 wgmma needs");
  }
  return !gemm.a_quant->problem.squares ||
         decline(gemm.a_name, " has a scale for each 128 rows; the kernel needs one for each row");
}

inline Tiling tiling(const Gemm& gemm, const DeviceFacts& device) {
  Tiling tiling{2 * kBlockColumns, kMaxRows, kUnit, 2 * kUnit, kMMajorUnit, clusters_of(device)};
  if (!gemm.b_quant) return tiling;
  tiling.step_k = max(kQuantizedStepK, gemm.b_quant->problem.block.value());
  tiling.copies = !is_fp8_block(gemm) && quant::info_of(gemm.b_quant->problem.format).can_quantize;
  tiling.unit = tiling.gathered_unit = is_fp8_block(gemm) ? kMaxRows / 2 : kCopyBlock;
  return tiling;
}

}  // namespace instride::gemm::sm90
