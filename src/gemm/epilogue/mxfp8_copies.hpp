// The quantised copies of a GEMM's results that its epilogue writes itself.
#pragma once

#include "gemm/common/work.hpp"

namespace instride::gemm {

/// The one format that the epilogue can make.
using CopyFormat = quant::Mxfp8;
inline constexpr int kCopyBlock = CopyFormat::kBlockElements;

/// `Copies`, for a kernel.
struct CopyTargets {
  quant::Problem rows, columns;  ///< One that is not wanted has no data.
  bool only = false;

  static CopyTargets of(const Copies& copies) {
    return {copies.rows.value_or(quant::Problem{}), copies.columns.value_or(quant::Problem{}),
            copies.only};
  }
};

/// Whether each block lies in one warp's part of a tile, and its data in whole words.
inline bool can_copy_in_epilogue(const Gemm& gemm, const Program& program) {
  const auto takes = [](const std::optional<quant::Problem>& copy) {
    if (!copy) return true;
    const quant::Lines& data = copy->data;
    const std::int64_t row = copy->grouped ? data.along : data.line;
    return copy->format == CopyFormat::kFormat && (copy->grouped ? data.line : data.along) == 1 &&
           (reinterpret_cast<std::intptr_t>(data.data) | row) % 8 == 0;
  };
  const Copies &out = gemm.out_copies, &activations = gemm.activations_copies;
  const Glu& glu = program.glu;
  const int run = glu.run.value();
  // `Mxfp8Epilogue` knows these two, and takes no results in float32.
  if (gemm.epilogue_kind != Epilogue::glu &&
      (gemm.epilogue_kind != Epilogue::glu_backward || program.dtype == DType::float16)) {
    return false;
  }
  return (out.rows || out.columns || activations.rows || activations.columns) && takes(out.rows) &&
         takes(out.columns) && takes(activations.rows) && takes(activations.columns) &&
         glu.width % kCopyBlock == 0 && (!glu.gated || run == 1 || run % kCopyBlock == 0) &&
         !is_unfused(gemm, glu) && EpilogueParams::is_aligned(gemm, glu);
}

}  // namespace instride::gemm
