// One GEMM as the GPU kernels receive it.
#pragma once

#include <cstdlib>
#include <utility>

#include "gemm/common/schedule.hpp"
#include "gemm/epilogue/params.hpp"

namespace instride::gemm {

/// a or b, transposed if need be so that its rows are what the kernels copy.
struct Operand {
  Matrix matrix;
  bool mn_major = false;        ///< Each row is one index of K. Otherwise each runs along K.
  const int* tokens = nullptr;  ///< If not null, row i is row `tokens[i]` of the matrix.
};

struct Work {
  Operand a, b;
  Schedule schedule;
  EpilogueParams epilogue;
  int* counter = nullptr;  ///< Of tiles handed out, zeroed beforehand. Null with no groups.
  bool independent = false;
  /// The schedule reads nothing that the kernel before writes.
  bool scheduled = false;
  bool copies = false;        ///< The epilogue writes the GEMM's `Copies`.
  void* workspace = nullptr;  ///< The kernel's own, if it asked for any.
};

/// What the host chooses for one GEMM, besides its kernel. At most one count of splits is above 1.
struct KernelConfig {
  Tiling tiling;
  int splits = 1;  ///< Split-K through the workspace: the kernel's `out` is float32, one a split.
  int cluster_splits = 1;  ///< Split-K across a cluster, which the kernel adds up itself.
};

/// A GEMM with a and b swapped if out is stored by columns, as stores go along rows. Otherwise it
/// is the one given, which is too large to copy for each call.
class RowsContiguous {
 public:
  explicit RowsContiguous(const Gemm& given) : gemm_(&given) {
    // A quantised weight is fastest as b. So is one that few rows meet, whose kernel, and with it
    // the bits, must not depend on a layout.
    constexpr int kFew = 64;
    const bool keeps_b =
        given.grouping == Grouping::none &&
        (given.a_quant || given.b_quant || (given.rows <= kFew && given.columns > kFew));
    if (given.grouping == Grouping::m || keeps_b || given.bias.present() ||
        given.out.row_stride() != 1 || given.out.column_stride() == 1) {
      return;
    }
    Gemm& gemm = swapped_.emplace(given);
    std::swap(gemm.rows, gemm.columns);
    gemm.a = std::exchange(gemm.b, gemm.a.transposed()).transposed();
    std::swap(gemm.a_quant, gemm.b_quant);
    std::swap(gemm.a_name, gemm.b_name);
    gemm.swapped = true;
    gemm.out = gemm.out.transposed();
    if (gemm.gather != Gather::none) gemm.gather = gemm.gather == Gather::a ? Gather::b : Gather::a;
    gemm_ = &gemm;
  }
  RowsContiguous(const RowsContiguous&) = delete;
  RowsContiguous& operator=(const RowsContiguous&) = delete;

  const Gemm& operator*() const { return *gemm_; }

 private:
  const Gemm* gemm_;
  std::optional<Gemm> swapped_;
};

/// The elements that hold a GEMM's results for a later kernel. Its operands may be swapped.
inline std::int64_t result_count(const Gemm& gemm) {
  return 64 * std::int64_t{ceil_div(gemm.rows, 8)} * ceil_div(gemm.columns, 8);
}

/// Those elements, `splits` times over, as matrices with aligned rows.
inline Matrix results_of(const Gemm& gemm, void* data, DType dtype, int splits) {
  const std::int64_t row = 8 * ceil_div<std::int64_t>(gemm.columns, 8);
  return {{data, dtype, {splits > 1 ? gemm.rows * row : 0, row, 1}}, gemm.rows, gemm.columns};
}

/// Whether the data of a quantised operand are closer together across K than along it.
inline bool is_mn_major(const QuantizedOperand& quantized, Grouping grouping) {
  const quant::Problem& p = quantized.problem;
  if (grouping == Grouping::k) return !p.padded;
  if (quant::info_of(p.format).packs_lines) return quantized.along_k;
  if (quant::is_int4(p.format)) return p.has_words_along() != quantized.along_k;
  const auto are_aligned = [&](std::int64_t along, std::int64_t across) {
    return along >= 0 && along <= 1 && across % 16 == 0;
  };
  const bool lengthwise =
      are_aligned(p.data.along, p.data.line) ||
      (!are_aligned(p.data.line, p.data.along) && std::abs(p.data.along) <= std::abs(p.data.line));
  return lengthwise != quantized.along_k;
}

/// `matrix` is (M or N, K). The axis that the groups divide is always the outer one.
inline Operand operand_of(const Matrix& matrix, const std::optional<QuantizedOperand>& quantized,
                          Grouping grouping) {
  const Matrix transposed = matrix.transposed();
  if (grouping == Grouping::m) return {matrix};
  const bool mn_major =
      quantized ? is_mn_major(*quantized, grouping)
                : grouping == Grouping::k ||
                      (!matrix.has_aligned_rows() &&
                       (transposed.has_aligned_rows() ||
                        std::abs(matrix.row_stride()) < std::abs(matrix.column_stride())));
  return {mn_major ? transposed : matrix, mn_major};
}

/// These two leave `tokens` unset.
inline Operand operand_a(const Gemm& gemm) {
  return operand_of(gemm.a, gemm.a_quant, gemm.grouping);
}

inline Operand operand_b(const Gemm& gemm) {
  return operand_of(gemm.b.transposed(), gemm.b_quant,
                    gemm.grouping == Grouping::k ? Grouping::k : Grouping::none);
}

/// Unless a is M-major.
inline int unit_of(const Gemm& gemm, const Tiling& tiling) {
  return gemm.gather == Gather::a ? tiling.gathered_unit : tiling.unit;
}

/// Leaves the pointers into the workspace unset. No size of `gemm` but K is 0.
inline Work work_of(const Gemm& gemm, const Program& program, const Tiling& tiling, int splits) {
  Work work;
  work.a = operand_a(gemm);
  work.b = operand_b(gemm);
  if (gemm.gather != Gather::none && program.routing) {
    (gemm.gather == Gather::a ? work.a : work.b).tokens = program.routing->token_of_row;
  }
  work.epilogue = EpilogueParams::of(gemm, program);

  Schedule& s = work.schedule;
  s = {.grouping = gemm.grouping,
       .rows = gemm.rows,
       .k = gemm.k,
       .groups = program.groups.count,
       .column_tiles = ceil_div(gemm.columns, tiling.columns),
       .unit = work.a.mn_major ? tiling.m_major_unit : unit_of(gemm, tiling),
       .step_k = tiling.step_k,
       .splits = splits};
  if (gemm.grouping == Grouping::m) {
    s.row_tiles = min(s.rows / Heights::at(tiling, Heights::kCount - 1) + s.groups + 1, s.rows);
  } else {
    const int times = s.column_tiles * (gemm.grouping == Grouping::k ? s.groups : splits);
    s.row_tiles = choose_row_tiles(tiling, s.unit, s.rows, times).row_tiles;
  }
  return work;
}

}  // namespace instride::gemm
