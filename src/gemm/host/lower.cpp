#include "gemm/host/lower.hpp"

#include <limits>
#include <numbers>

#include "core/layout.hpp"
#include "gemm/host/lower_quantized.hpp"
#include "gemm/host/operands.hpp"
#include "gemm/host/validate.hpp"

namespace instride::gemm {
namespace {

/// Each axis is counted from the last. One that the tensor lacks has size 1.
Matrix matrix_along(const Tensor& tensor, int group, int row, int column) {
  const int rows = size_of(tensor, row);
  const int columns = size_of(tensor, column);
  if (is_empty(tensor)) return row_major(stand_in(), tensor.dtype, rows, columns, 0);
  return {data_of(tensor),
          tensor.dtype,
          rows,
          columns,
          stride_at(tensor, group),
          stride_at(tensor, row),
          stride_at(tensor, column)};
}

constexpr int kNoAxis = -Tensor::kMaxRank;

Matrix matrix_of(const Tensor& tensor) { return matrix_along(tensor, -3, -2, -1); }
Matrix matrix_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_of(*tensor) : Matrix{};
}

Matrix bias_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_along(*tensor, -2, kNoAxis, -1) : Matrix{};
}

Matrix column_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_along(*tensor, kNoAxis, -1, kNoAxis) : Matrix{};
}

Groups groups_of(const Tensor& offsets, int rows) {
  return {integers_in(offsets), size_of(offsets, -1), rows};
}

Glu glu_of(const MlpDescription& description, int width) {
  constexpr float kGeluSlope =
      static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  Glu glu{
      .gated = parts_of(description) == 2,
      .width = width,
      .run = Divisor(width == 0 ? 1 : static_cast<int>(description.interleave.value_or(width)))};
  float limit = std::numeric_limits<float>::infinity();
  if (description.activation == Activation::swiglu_oai) {
    glu.slope = 1.702F;
    glu.shift = 1;
    limit = 7;
  } else if (description.activation == Activation::geglu) {
    glu.slope = kGeluSlope;
    glu.cubic = 0.044715F * kGeluSlope;
  }
  glu.high = description.limit.value_or(limit);
  glu.low = -glu.high;
  return glu;
}

/// A caller's factor, or an intermediate, as one side of a product.
struct Side {
  const char* name;
  Matrix matrix;
  int matrices = 1;
  const Quantized* given = nullptr;
  const quant::Problem* copy = nullptr;  ///< Made by the call, with its lines along the depth.
  bool gathered = false;
  bool is_transposed = false;

  Side transposed() const {
    Side side = *this;
    side.matrix = matrix.transposed();
    side.is_transposed = !is_transposed;
    return side;
  }

  Side read_from(const std::optional<quant::Problem>& made) const {
    Side side = *this;
    if (made) side.copy = &*made;
    return side;
  }
};

/// Fills one `Lowered`. The groups are set before any side is prepared or product added.
class Builder {
 public:
  template <class Description>
  Builder(Lowered& call, const Description& description, void* workspace)
      : call_(call),
        program_(call.program),
        precision_(description.precision),
        on_cpu_(description.device.kind == Device::Kind::cpu),
        carver_(workspace, kIntermediateAlignment) {
    program_.dtype = description.dtype;
  }

  void finish() { call_.intermediate_bytes = carver_.bytes(); }

  Side side(const char* name, const Factor& factor) const {
    const Quantized* q = quantized(factor);
    if (q == nullptr) return side(name, std::get<Tensor>(factor));
    const Tensor values = values_of(factor, program_.dtype);
    return {name,
            {stand_in(), program_.dtype, size_of(values, -2), size_of(values, -1)},
            size_of(values, -3),
            q};
  }

  static Side side(const char* name, const Tensor& tensor) {
    return {name, matrix_of(tensor), size_of(tensor, -3)};
  }

  /// Sets what the products of an MLP share.
  void set_layer(const MlpDescription& description, int width, int rows, const Tensor& offsets,
                 const std::optional<Tensor>& probs) {
    program_.glu = glu_of(description, width);
    program_.groups = groups_of(offsets, rows);
    program_.probs = column_of(probs);
  }

  /// The same for a whole MLP, whose rows may be the entries of a routing.
  void set_layer(const MlpDescription& description, const MlpTensors& t, const Side& x,
                 const Side& w2) {
    const int width = w2.matrix.rows, experts = w2.matrices;
    if (t.offsets) return set_layer(description, width, x.matrix.rows, *t.offsets, t.probs);

    const Matrix ids = matrix_of(t.expert_ids);
    const int entries = ids.rows * ids.columns;
    const Routing routing{.tokens = ids.rows,
                          .choices = ids.columns,
                          .ids = ids.data,
                          .token_stride = ids.row,
                          .choice_stride = ids.column,
                          .wide = ids.dtype == DType::int64,
                          .weights = matrix_of(t.probs),
                          .offsets = carver_.array<int>(experts),
                          .token_of_row = carver_.array<int>(entries),
                          .row_of_entry = carver_.array<int>(entries),
                          .probs = t.probs ? carver_.array<float>(entries) : nullptr};
    program_.glu = glu_of(description, width);
    program_.groups = {{routing.offsets, 1, false}, experts, entries};
    if (t.probs) program_.probs = row_major(routing.probs, DType::float32, entries, 1, 1);
    program_.routing = routing;
  }

  /// With a row for each of the groups'.
  Matrix intermediate(int columns) {
    return gemm::intermediate(carver_, program_.dtype, program_.groups.rows, columns);
  }

  // These three prepare a caller's factor for one product, quantising it if the call has a
  // precision. `depth` is the way that the summed axis runs in the side.

  Side dense(const Side& side) {
    return needs_copy(side) ? quantize(side, copies().dense(side.matrix)) : side;
  }

  Side weight(const Side& side, BlockAxis depth) {
    if (!needs_copy(side)) return side;
    return quantize(side, copies().weight(side.matrix, side.matrices, depth));
  }

  Side tokens(Side side, BlockAxis depth) {
    const bool routed = program_.routing.has_value();
    if (!needs_copy(side)) {
      side.gathered = routed;
      return side;
    }
    const quant::Problem problem = copies().grouped(side.matrix, depth, routed);
    side.matrix.rows = program_.groups.rows;
    return quantize(side, problem);
  }

  /// With a precision, has a product also write its result `values` for the later ones.
  void keep(Copies& made, const Matrix& values, bool by_rows, bool by_columns, bool only) {
    if (!precision_ || !(by_rows || by_columns)) return;
    if (by_rows) made.rows = copies().grouped(values, BlockAxis::row);
    if (by_columns) made.columns = copies().grouped(values, BlockAxis::column);
    made.only = only;
  }

  /// A result of `columns` that the caller wants as `tensor`, as `wanted`, as both or not at all.
  Matrix result(const std::optional<Tensor>& tensor, const QuantizedCopies& wanted, int columns,
                Copies& made) {
    if (!any(wanted)) return matrix_of(tensor);
    const Matrix values = tensor ? matrix_of(*tensor) : intermediate(columns);
    made = copies_of(wanted, values, program_, carver_);
    made.only = !tensor;
    return values;
  }

  /// Appends a * b, for the caller to give it an epilogue.
  Product& add_product(Split split, const Side& a, const Side& b) {
    call_.transposed[program_.product_count] = {a.is_transposed, b.is_transposed};
    Product& product = program_.product_slots[program_.product_count++];
    product.rows = split == Split::rows ? program_.groups.rows : a.matrix.rows;
    product.columns = b.matrix.columns;
    product.depth = split == Split::depth ? program_.groups.rows : a.matrix.columns;
    product.split = split;
    product.gather = a.gathered ? Gather::a : b.gathered ? Gather::b : Gather::none;
    product.a = set_codes(product.a_codes, a, a.is_transposed ? BlockAxis::column : BlockAxis::row);
    product.b = set_codes(product.b_codes, b, b.is_transposed ? BlockAxis::row : BlockAxis::column);
    product.a_name = a.name;
    product.b_name = b.name;
    return product;
  }

  /// `t` is an `MlpTensors` or a `GluTensors`. The caller sets `out`.
  template <class Tensors>
  Product& add_glu(const Tensors& t, const Side& x, const Side& w1) {
    Product& product = add_product(Split::rows, x, w1);
    product.epilogue = Epilogue::glu;
    product.weighted = Weighted::out;
    product.bias = bias_of(t.b1);
    product.c = matrix_of(t.c);
    return product;
  }

  /// `t` is an `MlpTensors` or a `GluBackwardTensors`. The caller sets `out` and `activations`.
  template <class Tensors>
  Product& add_glu_backward(const Tensors& t, const Side& dout, const Side& w2) {
    Product& product = add_product(Split::rows, dout, w2.transposed());
    product.epilogue = Epilogue::glu_backward;
    product.weighted = Weighted::out;
    product.c = matrix_of(t.c);
    return product;
  }

  /// Sends a product's rows to a tensor of tokens: straight there, or through the combination.
  void store_tokens(Product& product, const Tensor& tokens) {
    if (program_.routing) {
      // On a GPU float32 rows cost time, which is spent only where their range is needed too.
      const DType dtype = on_cpu_ || has_short_range() ? DType::float32 : program_.dtype;
      product.out = gemm::intermediate(carver_, dtype, program_.groups.rows, product.columns);
      program_.combination = {product.out, matrix_of(tokens)};
    } else {
      product.out = matrix_of(tokens);
      product.clears_rest = true;
    }
  }

  /// target(group) = beta * target(group) + transpose(input) * gradient, over the group's rows.
  Product& add_weight_gradient(const Side& input, const Side& gradient, const Tensor& target,
                               float beta) {
    Product& product = add_product(Split::depth, input.transposed(), gradient);
    product.out = matrix_of(target);
    product.beta = beta;
    // Of backward's products it reads the results of the first alone.
    product.independent = program_.product_count > 2;
    return product;
  }

  /// Whether probs times the activations can overflow or underflow where neither of them does.
  bool has_short_range() const { return program_.dtype == DType::float16; }

  /// Keeps the activations that `first` makes in range for the weight's gradient that sums them.
  void scale_probs(Product& first, Product& gradient) {
    program_.prob_scales = carver_.array<std::uint8_t>(program_.groups.count);
    first.uses_prob_scales = gradient.uses_prob_scales = true;
  }

 private:
  bool needs_copy(const Side& side) const { return precision_ && side.given == nullptr; }

  CopyMaker copies() { return {*precision_, program_, carver_}; }

  Side quantize(const Side& side, const quant::Problem& problem) {
    return side.read_from(program_.quantizations[quantization_count_++] = problem);
  }

  /// Returns the side's matrix. `depth` is in the orientation of the tensor that it is named after.
  Matrix set_codes(std::optional<Codes>& codes, const Side& side, BlockAxis depth) {
    if (side.given != nullptr) codes = codes_of(*side.given, depth, program_, carver_);
    if (side.copy != nullptr) codes = Codes{*side.copy};
    return codes ? Matrix{stand_in(), program_.dtype, side.matrix.rows, side.matrix.columns}
                 : side.matrix;
  }

  Lowered& call_;
  Program& program_;
  std::optional<Format> precision_;
  bool on_cpu_;
  Carver carver_;
  int quantization_count_ = 0;
};

constexpr BlockAxis kRows = BlockAxis::row, kColumns = BlockAxis::column;

}  // namespace

Lowered lower(const MatmulDescription& description, void* workspace, const MatmulTensors& tensors) {
  const MatmulTensors& t = tensors;
  Lowered call;
  Program& program = call.program;
  Builder build(call, description, workspace);
  Side a = build.side("a", t.a), b = build.side("b", t.b);
  const Split split = !t.offsets ? Split::none : rank_of(t.b) == 2 ? Split::depth : Split::rows;
  const int rows = split == Split::depth ? a.matrix.columns : a.matrix.rows;
  program.groups = t.offsets ? groups_of(*t.offsets, rows) : Groups{{}, 0, rows};
  program.probs = column_of(t.probs);
  if (t.dbias) {
    program.bias_gradients[0] = {.source = b.matrix,
                                 .target = bias_of(t.dbias),
                                 .weighted = t.probs.has_value(),
                                 .beta = t.beta};
  }

  if (split == Split::depth) {
    a = build.tokens(a.transposed(), kColumns).transposed();
    b = build.tokens(b, kColumns);
  } else {
    a = split == Split::rows ? build.tokens(a, kRows) : build.dense(a);
    b = build.weight(b, kColumns);
  }
  Product& product = build.add_product(split, a, b);
  product.out = matrix_of(t.out);
  product.bias = bias_of(t.bias);
  product.alpha = t.alpha;
  product.beta = t.beta;
  if (t.bias && t.probs) product.weighted = Weighted::bias;
  product.clears_rest = split == Split::rows;
  build.finish();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors) {
  const MlpTensors& t = tensors;
  Lowered call;
  Program& program = call.program;
  Builder build(call, description, workspace);
  Side x = build.side("x", t.x), w1 = build.side("w1", t.w1), w2 = build.side("w2", t.w2);
  build.set_layer(description, t, x, w2);
  x = build.tokens(x, kRows);
  w1 = build.weight(w1, kColumns);
  w2 = build.weight(w2, kColumns);

  Product& first = build.add_glu(t, x, w1);
  first.out = build.intermediate(program.glu.width);
  first.clears_rest = t.c && !program.routing;
  build.keep(first.out_copies, first.out, /*by_rows=*/true, /*by_columns=*/false, /*only=*/true);

  const Side activations = Side{"activations", first.out}.read_from(first.out_copies.rows);
  Product& second = build.add_product(Split::rows, activations, w2);
  second.bias = bias_of(t.b2);
  if (t.probs && build.has_short_range()) {
    first.weighted = Weighted::nothing;
    second.weighted = Weighted::out;
  } else if (t.probs && t.b2) {
    second.weighted = Weighted::bias;
  }
  build.store_tokens(second, t.out);
  build.finish();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors,
              const MlpGradients& gradients) {
  const MlpTensors& t = tensors;
  const MlpGradients& g = gradients;
  Lowered call;
  Program& program = call.program;
  Builder build(call, description, workspace);
  Side x = build.side("x", t.x), w1 = build.side("w1", t.w1), w2 = build.side("w2", t.w2);
  const Side dout = Builder::side("dout", g.dout);
  build.set_layer(description, t, x, w2);

  const bool routed = program.routing.has_value();
  const float beta = g.accumulate ? 1.0F : 0.0F;
  if (g.dx || g.dprobs || g.dw1 || g.dw2 || g.db1) {
    const Side dout_by_rows = build.tokens(dout, kRows);
    const Side dout_by_columns = g.dw2 ? build.tokens(dout, kColumns) : dout;
    if (g.dw1) x = build.tokens(x, kColumns);
    if (g.dx) w1 = build.weight(w1, kRows);
    w2 = build.weight(w2, kRows);

    Product& first = build.add_glu_backward(t, dout_by_rows, w2);
    first.out = build.intermediate(w1.matrix.columns);
    build.keep(first.out_copies, first.out, g.dx.has_value(), g.dw1.has_value(), /*only=*/!g.db1);
    const Side dc{"dc", first.out};
    if (g.dx) {
      const Side by_rows = dc.read_from(first.out_copies.rows);
      build.store_tokens(build.add_product(Split::rows, by_rows, w1.transposed()), *g.dx);
    }
    if (g.dw1) build.add_weight_gradient(x, dc.read_from(first.out_copies.columns), *g.dw1, beta);
    if (g.dw2) {
      Copies& copies = first.activations_copies;
      first.activations = build.intermediate(program.glu.width);
      build.keep(copies, first.activations, /*by_rows=*/false, /*by_columns=*/true, /*only=*/true);
      const Side activations = Side{"activations", first.activations}.read_from(copies.columns);
      Product& last = build.add_weight_gradient(activations, dout_by_columns, *g.dw2, beta);
      if (t.probs && build.has_short_range()) build.scale_probs(first, last);
    }
    if (g.db1)
      program.bias_gradients[0] = {.source = dc.matrix, .target = bias_of(g.db1), .beta = beta};
  }
  if (g.dprobs) {
    program.dprobs = {routed ? matrix_of(g.dprobs) : column_of(g.dprobs), dout.matrix,
                      bias_of(t.b2)};
  }
  if (g.db2) {
    program.bias_gradients[1] = {.source = dout.matrix,
                                 .target = bias_of(g.db2),
                                 .gathered = routed,
                                 .weighted = t.probs.has_value(),
                                 .beta = beta};
  }
  build.finish();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace, const GluTensors& tensors) {
  const GluTensors& t = tensors;
  Lowered call;
  Builder build(call, description, workspace);
  Side x = build.side("x", t.x), w1 = build.side("w1", t.w1);
  const int width = w1.matrix.columns / parts_of(description);
  build.set_layer(description, width, x.matrix.rows, t.offsets, t.probs);
  x = build.tokens(x, kRows);
  w1 = build.weight(w1, kColumns);

  Product& product = build.add_glu(t, x, w1);
  product.out = build.result(t.a, t.a_copies, width, product.out_copies);
  product.clears_rest = true;
  build.finish();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace,
              const GluBackwardTensors& tensors) {
  const GluBackwardTensors& t = tensors;
  Lowered call;
  Builder build(call, description, workspace);
  Side dout = build.side("dout", t.dout), w2 = build.side("w2", t.w2);
  const int width = w2.matrix.rows;
  build.set_layer(description, width, dout.matrix.rows, t.offsets, t.probs);
  if (t.dprobs) call.program.dprobs = {column_of(t.dprobs), dout.matrix, bias_of(t.b2)};
  dout = build.tokens(dout, kRows);
  w2 = build.weight(w2, kRows);

  Product& product = build.add_glu_backward(t, dout, w2);
  product.out = build.result(t.dc, t.dc_copies, size_of(t.c, -1), product.out_copies);
  product.activations = build.result(t.a, t.a_copies, width, product.activations_copies);
  product.clears_rest = true;
  build.finish();
  return call;
}

}  // namespace instride::gemm
