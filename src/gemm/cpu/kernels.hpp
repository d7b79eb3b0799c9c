// One instruction set's kernels, for every type.
#pragma once

#include "gemm/cpu/epilogues.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// The plain formula sums a thin GEMM in many short parts, and among few outputs chance decides the
/// largest error. There float32 arithmetic on float32 inputs can be twice as far off.
inline bool needs_double(const Program& program, const Gemm& gemm, const Tile& tile) {
  constexpr int kThin = 4;
  constexpr std::int64_t kFewOutputs = 1 << 13;
  return program.dtype == DType::float32 &&
         (gemm.batch_invariant || min(tile.group_rows, gemm.columns) <= kThin ||
          std::int64_t{tile.group_rows} * gemm.columns < kFewOutputs);
}

template <class Real>
void write_tile_in(const Program& program, const Gemm& gemm, const Tile& tile,
                   ProbPartials partials, Scratch& scratch) {
  const Epilogues<Real> epilogues(program, gemm, tile, partials);
  if (tile.group == Tile::kRest || tile.faulty) return epilogues.clear();
  const Accumulators<Real> sums = MainLoop<Real>(program, gemm, tile, scratch).run();
  with_epilogue(gemm.epilogue_kind, [&](auto tag) { epilogues.run(tag, sums); });
}

inline void write_tile(const Program& program, const Gemm& gemm, const Tile& tile,
                       ProbPartials partials, Scratch& scratch) {
  const auto write =
      needs_double(program, gemm, tile) ? write_tile_in<double> : write_tile_in<float>;
  write(program, gemm, tile, partials, scratch);
}

/// A weighted sum of rows, over the columns of one tile.
class RowSum {
 public:
  explicit RowSum(Range columns, double first = 0) : columns_(columns) {
    std::fill_n(sums_, kTileColumns, first);
  }

  INSTRIDE_ISA_TARGET void add(const Matrix& matrix, int group, int row, double weight) {
    line_.read(matrix, group, row, columns_);
    for (int i = 0; i < columns_.size(); ++i) sums_[i] += weight * line_.values()[i];
  }

  /// Leaves the sum at 0.
  INSTRIDE_ISA_TARGET void move_to(const Matrix& matrix, int group, int row) {
    for (int i = 0; i < columns_.size(); ++i) {
      line_.values()[i] = static_cast<float>(std::exchange(sums_[i], 0));
    }
    line_.write(matrix, group, row, columns_);
  }

 private:
  Range columns_;
  Line<float> line_;
  double sums_[kTileColumns];
};

inline void combine(const Combination& combination, const Routing& routing, const Tile& tile) {
  RowSum sum(tile.columns);
  for (int token = tile.rows.begin; token < tile.rows.end; ++token) {
    for (int choice = 0; choice < routing.choices; ++choice) {
      const int row = routing.row_of_entry[token * routing.choices + choice];
      if (row >= 0) sum.add(combination.source, 0, row, 1);
    }
    sum.move_to(combination.target, 0, token);
  }
}

inline void write_bias_gradient(const Program& program, const BiasGradient& gradient,
                                const Tile& tile) {
  const int* tokens =
      gradient.gathered && program.routing ? program.routing->token_of_row : nullptr;
  RowSum sum(tile.columns, tile.filling());
  if (gradient.beta != 0) sum.add(gradient.target, tile.group, 0, gradient.beta);
  for (int row = tile.k.begin; row < tile.k.end; ++row) {
    sum.add(gradient.source, 0, tokens != nullptr ? tokens[row] : row,
            gradient.weighted ? prob_of(program, row) : 1);
  }
  sum.move_to(gradient.target, tile.group, 0);
}

inline double dout_times_bias(const ProbGradient& gradient, int group, int dout_row) {
  Line<float> dout, bias;
  double sum = 0;
  for (Range left{0, gradient.dout.columns}; left.size() > 0;) {
    const Range columns = first_of(left, kTileColumns);
    dout.read(gradient.dout, 0, dout_row, columns);
    bias.read(gradient.b2, group, 0, columns);
    sum += dout.dot(bias, columns.size());
    left.begin = columns.end;
  }
  return sum;
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each namespace is compiled by one source file.
const Kernels kKernels{write_tile, combine, write_bias_gradient, dout_times_bias};

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
