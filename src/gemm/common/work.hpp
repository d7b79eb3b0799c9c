// One product as the GPU kernels receive it.
#pragma once

#include <cstdlib>
#include <utility>

#include "gemm/common/schedule.hpp"

namespace instride::gemm {

/// The columns of the results that one block finishes at a time.
inline constexpr int kBlockColumns = 128;

/// a or b, turned so that its rows are what the kernels copy.
struct Operand {
  Matrix matrix;
  bool depth_outer = false;     ///< The rows run down the depth. Otherwise each runs along it.
  const int* tokens = nullptr;  ///< If not null, row i is row `tokens[i]` of the matrix.
};

/// Whether the activation is a kernel of its own: the tile that holds a gate cannot hold its up
/// too, at a place that `b_column` can arrange and that starts a chunk of b.
inline bool is_unfused(const Product& product, const Glu& glu) {
  const int run = glu.run.value(), chunk = product.b_codes ? 16 : 8;
  const bool fits = run == 1 || (run % 8 == 0 && 64 % run == 0) || run % 64 == 0 ||
                    (run == glu.width && run % chunk == 0);
  return product.epilogue == Epilogue::glu && glu.gated && !fits;
}

/// What the epilogue needs. The members are as in `Product` and `Program`.
struct Finish {
  Epilogue kind = Epilogue::store;
  Matrix out, bias, c, activations, probs;
  float alpha = 1, beta = 0;
  Glu glu;
  /// For `glu_backward`, or null: the sums of r * glu(c), by block of columns and then by row.
  float* dprob_parts = nullptr;
  /// Every matrix that is read or written in bulk has aligned rows, and gate and up lie in runs
  /// that 16-byte accesses can take apart.
  bool aligned = false;
  bool weighs_sums =
      false;  ///< A `store` whose probs multiply all of `out`, and not just the bias.
  const std::uint8_t* prob_scales = nullptr;  ///< Null unless the product uses them.

  /// A block's gates and ups come from two places in b, instead of side by side.
  INSTRIDE_PORTABLE bool spreads() const {
    const int run = glu.run.value();
    const bool divides_64 = run <= 64 && (run & (run - 1)) == 0;
    return kind == Epilogue::glu && glu.gated && !divides_64;
  }

  /// The first column of b in one of the two halves of a block.
  INSTRIDE_PORTABLE int b_column(int block, int half) const {
    return spreads() ? glu.gate_column(64 * block) + half * glu.run.value()
                     : kBlockColumns * block + 64 * half;
  }

  static Finish of(const Product& product, const Program& program) {
    Finish finish{product.epilogue, product.out,   product.bias, product.c,  product.activations,
                  program.probs,    product.alpha, product.beta, program.glu};
    if (product.weighted == Weighted::nothing) finish.probs = {};
    finish.weighs_sums = product.epilogue == Epilogue::store && product.weighted == Weighted::out;
    if (product.uses_prob_scales) finish.prob_scales = program.prob_scales;
    finish.aligned = is_aligned(product, program.glu);
    return finish;
  }

  static bool is_aligned(const Product& product, const Glu& glu) {
    const int run = glu.run.value();
    return product.out.has_aligned_rows() && product.c.has_aligned_rows() &&
           product.activations.has_aligned_rows() &&
           (product.epilogue == Epilogue::store || !glu.gated || run == 1 || run % 8 == 0);
  }
};

struct Work {
  Operand a, b;
  Schedule schedule;
  Finish finish;
  int* counter = nullptr;  ///< Of claimed tiles, zeroed beforehand. Null with no groups.
  bool independent = false;
  /// The schedule reads nothing that the kernel before writes.
  bool scheduled = false;
  bool copies = false;  ///< The epilogue writes the product's `Copies`.
};

/// Exchanges the sides of a product whose out is stored by columns, as stores go along rows.
inline Product with_rows_contiguous(Product product) {
  // A quantised weight is fastest as b.
  const bool keeps_b = product.split == Split::none && (product.a_codes || product.b_codes);
  if (product.split == Split::rows || keeps_b || product.bias.present() || product.out.row != 1 ||
      product.out.column == 1) {
    return product;
  }
  std::swap(product.rows, product.columns);
  product.a = std::exchange(product.b, product.a.transposed()).transposed();
  std::swap(product.a_codes, product.b_codes);
  product.out = product.out.transposed();
  if (product.gather != Gather::none) {
    product.gather = product.gather == Gather::a ? Gather::b : Gather::a;
  }
  return product;
}

/// The elements that hold a product's results for a later kernel. Either side may become the rows.
inline std::int64_t result_count(const Product& product) {
  return 64 * std::int64_t{ceil_div(product.rows, 8)} * ceil_div(product.columns, 8);
}

/// Those elements, `parts` times over, as matrices with aligned rows.
inline Matrix results_of(const Product& product, void* data, DType dtype, int parts) {
  const std::int64_t row = 8 * ceil_div<std::int64_t>(product.columns, 8);
  return {data, dtype, product.rows, product.columns, parts > 1 ? product.rows * row : 0, row, 1};
}

/// `matrix` is (rows or columns, depth). The axis that the groups divide is always the outer one.
inline Operand operand_of(const Matrix& matrix, Split split, const int* tokens) {
  const Matrix turned = matrix.transposed();
  const bool depth_outer =
      split == Split::depth ||
      (split == Split::none && !matrix.has_aligned_rows() &&
       (turned.has_aligned_rows() || std::abs(matrix.row) < std::abs(matrix.column)));
  return {depth_outer ? turned : matrix, depth_outer, tokens};
}

/// Whether the data of a quantised factor are closer together across the depth than along it.
inline bool is_depth_outer(const Codes& codes, Split split) {
  const quant::Problem& p = codes.problem;
  if (split == Split::depth) return !p.padded;
  const auto are_aligned = [&](std::int64_t along, std::int64_t across) {
    return along >= 0 && along <= 1 && across % 16 == 0;
  };
  const bool lengthwise =
      are_aligned(p.data.along, p.data.line) ||
      (!are_aligned(p.data.line, p.data.along) && std::abs(p.data.along) <= std::abs(p.data.line));
  return lengthwise != codes.along_depth;
}

/// The operand of a quantised factor has the sizes of its values, and no memory.
inline Operand operand_of(const Matrix& matrix, const Codes& codes, Split split,
                          const int* tokens) {
  const bool depth_outer = split != Split::rows && is_depth_outer(codes, split);
  return {depth_outer ? matrix.transposed() : matrix, depth_outer, tokens};
}

/// Unless a is stored depth by rows.
inline int unit_of(const Product& product, const Tiling& tiling) {
  return product.gather == Gather::a ? tiling.gathered_unit : tiling.unit;
}

/// Leaves the pointers into the workspace unset. No size of `product` but the depth is 0.
inline Work work_of(const Product& product, const Program& program, const Tiling& tiling,
                    int parts) {
  const auto tokens = [&](Gather side) {
    return product.gather == side ? program.routing->token_of_row : nullptr;
  };
  Work work;
  const auto operand = [&](const Matrix& matrix, const std::optional<Codes>& codes, Split split,
                           Gather side) {
    return codes ? operand_of(matrix, *codes, split, tokens(side))
                 : operand_of(matrix, split, tokens(side));
  };
  work.a = operand(product.a, product.a_codes, product.split, Gather::a);
  work.b = operand(product.b.transposed(), product.b_codes,
                   product.split == Split::depth ? Split::depth : Split::none, Gather::b);
  work.finish = Finish::of(product, program);

  Schedule& s = work.schedule;
  s = {.split = product.split,
       .rows = product.rows,
       .depth = product.depth,
       .groups = program.groups.count,
       .column_tiles = ceil_div(product.columns, tiling.columns),
       .unit = work.a.depth_outer ? tiling.transposed_unit : unit_of(product, tiling),
       .step_depth = tiling.step_depth,
       .parts = parts};
  if (product.split == Split::rows) {
    s.row_tiles = min(s.rows / Heights::at(tiling, Heights::kCount - 1) + s.groups + 1, s.rows);
  } else {
    const int times = s.column_tiles * (product.split == Split::depth ? s.groups : parts);
    s.row_tiles = choose_row_tiles(tiling, s.unit, s.rows, times).row_tiles;
  }
  return work;
}

}  // namespace instride::gemm
