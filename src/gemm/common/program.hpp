// A validated call of the GEMM family, as the engines receive it: a few GEMMs in a row.
#pragma once

#include <instride/core.hpp>
#include <new>
#include <span>

#include "core/integers.hpp"
#include "core/strided.hpp"
#include "gemm/epilogue/activation.hpp"
#include "gemm/epilogue/traits.hpp"
#include "quant/problem.hpp"

namespace instride::gemm {

/// One matrix, or one for each group: its axes are group, row and column. Null exactly when absent:
/// one that has no memory, being empty or only asked about, has an aligned address that nothing
/// reads. The stride of a size-1 axis is 0. A vector over rows is one column, a bias one row.
struct Matrix : Strided<3> {
  int rows = 0, columns = 0;

  INSTRIDE_PORTABLE std::int64_t group_stride() const { return stride[0]; }
  INSTRIDE_PORTABLE std::int64_t row_stride() const { return stride[1]; }
  INSTRIDE_PORTABLE std::int64_t column_stride() const { return stride[2]; }

  INSTRIDE_PORTABLE Matrix transposed() const {
    return {{data, dtype, {stride[0], stride[2], stride[1]}}, columns, rows};
  }

  /// Whether each row is contiguous and starts on a 16-byte boundary.
  INSTRIDE_PORTABLE bool has_aligned_rows() const {
    return (column_stride() == 1 || columns <= 1) &&
           reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
           ((group_stride() | row_stride()) & (dtype == DType::float32 ? 3 : 7)) == 0;
  }
};

/// Group g owns the rows from the offset of group g - 1 up to its own. Rows past the last are "the
/// rest". quant/offsets.hpp says what a bad offset does.
struct Groups {
  Integers offsets;
  int count = 0;  ///< May be 0.
  int rows = 0;   ///< With a routing, its entries.
};

/// Sorts a token's choices of expert into groups. Entry e is choice e % k of token e / k. Its row
/// is its rank by expert and then by e. The engine fills the four arrays, which are workspace.
struct Routing {
  int tokens = 0, choices = 0;
  const void* ids = nullptr;  ///< (tokens, choices), int32 or int64.
  std::int64_t token_stride = 0, choice_stride = 0;
  bool wide = false;
  Matrix weights;  ///< (tokens, choices), or absent.

  int* offsets = nullptr;       ///< What `Groups::offsets` points to.
  int* token_of_row = nullptr;  ///< Unwritten for the rest.
  int* row_of_entry = nullptr;  ///< -1 for a skipped entry.
  float* probs = nullptr;       ///< By row, if there are weights: what `Program::probs` points to.

  /// -1 or `experts` for an entry that is skipped.
  INSTRIDE_PORTABLE int expert(int token, int choice, int experts) const {
    const char* line = static_cast<const char*>(ids) + token * token_stride * (wide ? 8 : 4);
    return Integers{line, choice_stride, wide}.read_clamped(choice, -1, experts);
  }
};

/// The axis of a GEMM that the groups divide.
enum class Grouping : std::uint8_t {
  none,
  m,  ///< Each group has its own b and bias: forward and dgrad.
  k,  ///< Each group has its own out: wgrad. The rest adds to none.
};

/// The operand whose index along the grouped axis goes through `Routing::token_of_row`. Its size on
/// that axis is the number of tokens.
enum class Gather : std::uint8_t { none, a, b };

/// What `Program::probs` multiplies. For `glu_backward` it is `out`.
enum class Weighted : std::uint8_t { nothing, bias, out };

/// A quantised operand. Its `Matrix` then gives only its sizes.
///
/// Engines multiply the exact values, or those rounded to the program's type. In nvfp4 they may
/// leave the tensor's scale out of the values, and divide the accumulators by it.
struct QuantizedOperand {
  /// Its `values` mean nothing. It is `grouped` only along the K of a GEMM that is grouped along K,
  /// and its groups are then the program's.
  quant::Problem problem;
  /// A line is a row of a or a column of b, as it always is with squares. Otherwise lines cross K.
  bool along_k = true;
};

/// Quantised copies of one of a GEMM's results, whose matrix is their problems' `values`.
struct Copies {
  /// Were it defaulted, GCC would clear every empty optional of a program: 2% of a small call,
  /// twice.
  Copies() {}

  std::optional<quant::Problem> rows;     ///< With `lines_in_groups`.
  std::optional<quant::Problem> columns;  ///< `grouped`.
  /// Nothing else reads the matrix, so an engine that can do without it need not write it.
  bool only = false;
  /// They are the caller's, so every byte is written, as `quantize` would. Otherwise those that no
  /// GEMM reads may be left.
  bool complete = false;
};

/// An epilogue and its operands, which reach a GPU kernel as they are.
struct EpilogueOperands {
  Epilogue epilogue_kind = Epilogue::store;
  Matrix out, bias, c, activations;
  float alpha = 1, beta = 0;  ///< For a linear epilogue.

  /// Of every matrix that a GPU reads or writes in 16-byte chunks.
  bool has_aligned_rows() const {
    return out.has_aligned_rows() && c.has_aligned_rows() && activations.has_aligned_rows();
  }
};

/// M, N and K.
struct Shape {
  int rows, columns, k;
};

/// a is (rows, k) and b is (k, columns). Any of the three sizes may be 0.
struct Gemm : EpilogueOperands {
  int rows = 0, columns = 0, k = 0;
  int groups = 0;                ///< The program's.
  bool batch_invariant = false;  ///< No choice that decides a row's bits may depend on `rows`.
  Grouping grouping = Grouping::none;
  Gather gather = Gather::none;
  int gated_run = 0;  ///< `Glu::run`, if the epilogue pairs gates with ups.
  Matrix a, b;
  std::optional<QuantizedOperand> a_quant, b_quant;
  const char *a_name = "", *b_name = "";  ///< The caller's words for them.

  Copies out_copies, activations_copies;  ///< For `glu` and `glu_backward`.
  Weighted weighted = Weighted::nothing;
  /// `Program::prob_scales` divides the `activations` of a `glu_backward`, or multiplies the r of a
  /// `store`.
  bool uses_prob_scales = false;
  /// Grouped along M: writes 0, or NaN if it is faulty, to the rest of every output. Otherwise the
  /// rest is left untouched.
  bool clears_rest = false;
  /// May overlap every GEMM back to the last that is not independent, that one included.
  bool independent = false;
  bool swapped = false;  ///< By `RowsContiguous`.

  /// What split-K is chosen by, so that the layout of `out` does not change its bits.
  Shape callers_shape() const { return {swapped ? columns : rows, swapped ? rows : columns, k}; }

  /// For a quantised operand: whether a group reads the segment of its own number, or the first.
  bool has_a_by_group() const { return a_quant->problem.grouped; }
  bool has_b_by_group() const { return b_quant->problem.grouped || grouping == Grouping::m; }
};

/// target(token) = the sum, in the order of its choices, of source(row of the entry).
struct Combination {
  Matrix source, target;  ///< Absent when there is nothing to combine. `source` may be float32.
};

/// target(group) = beta * target(group) + the sum over the group's rows of source(row), each times
/// probs if `weighted`. With `beta` 0 the target is not read.
struct BiasGradient {
  Matrix source, target;  ///< The target is absent when not wanted.
  bool gathered = false;  ///< The source's rows are tokens.
  bool weighted = false;
  float beta = 0;
};

/// The second term of dprobs, dout(row) . b2(group), and where the sum of both goes.
struct ProbGradient {
  /// (rows, 1), 0 for the rest; with a routing (tokens, choices), 0 for a skipped entry. Absent
  /// when not wanted. If it is present, the first GEMM is a `glu_backward`.
  Matrix target;
  Matrix dout, b2;  ///< `b2` may be absent. With a routing the rows of `dout` are tokens.
};

/// An MLP's backward has two dgrads and two wgrads.
inline constexpr int kMaxGemms = 4;

/// The steps run in the order of the members.
struct Program {
  DType dtype = DType::bfloat16;  ///< Of every a, b, c and dout.
  Groups groups;
  Glu glu;
  Matrix probs;  ///< (groups.rows, 1), or absent.

  std::optional<Routing> routing;
  /// Null, or workspace for an E8M0 code for each group, which the engine fills: the least that
  /// reaches the magnitude of all the group's probs.
  std::uint8_t* prob_scales = nullptr;
  /// Null, or workspace for `groups.count + 1` entries, which the engine fills. It is the
  /// `groups.ends` of every problem here that has groups.
  quant::GroupEnd* group_ends = nullptr;
  /// Of the caller's tensors into workspace, all in one format. Bytes that no GEMM reads may be
  /// left. Two in a row that have the same `values` are its copies by rows and by columns.
  std::array<std::optional<quant::Problem>, 5> quantizations;
  /// Only `add_gemm` constructs one. To construct them all would take 3% of a small call.
  union {
    Gemm gemm_slots[kMaxGemms];
  };
  int gemm_count = 0;
  Combination combination;
  ProbGradient dprobs;
  std::array<BiasGradient, 2> bias_gradients;

  Program() {}

  Gemm& add_gemm() { return *::new (&gemm_slots[gemm_count++]) Gemm; }
  std::span<const Gemm> gemms() const { return std::span(gemm_slots).first(gemm_count); }
};

}  // namespace instride::gemm
