// An epilogue as the GPU kernels receive it.
#pragma once

#include "gemm/common/program.hpp"

namespace instride::gemm {

/// A block of columns: those of the results that an epilogue takes at a time.
inline constexpr int kBlockColumns = 128;

/// Whether the activation is a kernel of its own: the tile that holds a gate cannot hold its up
/// too, at a place that `b_column` can arrange and that starts a chunk of b.
inline bool is_unfused(const Gemm& gemm, const Glu& glu) {
  const int run = glu.run.value();
  const int chunk = !gemm.b_quant                                              ? 8
                    : quant::info_of(gemm.b_quant->problem.format).packs_lines ? 32
                                                                               : 16;
  const bool fits = run == 1 || (run % 8 == 0 && 64 % run == 0) || run % 64 == 0 ||
                    (run == glu.width && run % chunk == 0);
  return gemm.epilogue_kind == Epilogue::glu && glu.gated && !fits;
}

struct EpilogueParams : EpilogueOperands {
  Matrix probs;  ///< Absent if they multiply nothing.
  Glu glu;
  /// For `glu_backward`, or null: the sums of r * glu(c), by block of columns and then by row.
  float* dprob_partials = nullptr;
  /// Every matrix that is read or written in bulk has aligned rows, and gate and up lie in runs
  /// that 16-byte accesses can take apart.
  bool aligned = false;
  bool probs_scale_all = false;               ///< In a linear epilogue, and not just the bias.
  const std::uint8_t* prob_scales = nullptr;  ///< Null unless the GEMM uses them.

  /// A block's gates and ups come from two places in b, instead of side by side.
  INSTRIDE_PORTABLE bool spreads() const {
    const int run = glu.run.value();
    const bool divides_64 = run <= 64 && (run & (run - 1)) == 0;
    return has<&EpilogueTraits::pairs_columns>(*this) && glu.gated && !divides_64;
  }

  /// The first column of b in one of the two halves of a block.
  INSTRIDE_PORTABLE int b_column(int block, int half) const {
    return spreads() ? glu.gate_column(64 * block) + half * glu.run.value()
                     : kBlockColumns * block + 64 * half;
  }

  static EpilogueParams of(const Gemm& gemm, const Program& program) {
    EpilogueParams params{gemm, gemm.weighted == Weighted::nothing ? Matrix{} : program.probs,
                          program.glu};
    params.probs_scale_all =
        has<&EpilogueTraits::is_linear>(gemm) && gemm.weighted == Weighted::out;
    if (gemm.uses_prob_scales) params.prob_scales = program.prob_scales;
    params.aligned = is_aligned(gemm, program.glu);
    return params;
  }

  static bool is_aligned(const Gemm& gemm, const Glu& glu) {
    const int run = glu.run.value();
    return gemm.has_aligned_rows() &&
           (!has<&EpilogueTraits::activates>(gemm) || !glu.gated || run == 1 || run % 8 == 0);
  }
};

}  // namespace instride::gemm
