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
  return {{data_of(tensor),
           tensor.dtype,
           {stride_at(tensor, group), stride_at(tensor, row), stride_at(tensor, column)}},
          rows,
          columns};
}

constexpr int kNoAxis = -Tensor::kMaxRank;

Matrix matrix_of(const Tensor& tensor) { return matrix_along(tensor, -3, -2, -1); }
Matrix matrix_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_of(*tensor) : Matrix{};
}

/// Of a view (..., C) whose leading axes fold.
Matrix rows_of(const Tensor& tensor) {
  return tensor.rank == 2 ? matrix_of(tensor) : matrix_of(fold_rows(tensor));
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
      .gated = columns_per_output(description) == 2,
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

/// A caller's operand, or an intermediate, as an input of a GEMM.
struct Input {
  const char* name;
  Matrix matrix;
  int matrices = 1;
  const Quantized* given = nullptr;
  const quant::Problem* copy = nullptr;  ///< Made by the call, with its lines along K.
  bool gathered = false;
  bool is_transposed = false;

  Input transposed() const {
    Input input = *this;
    input.matrix = matrix.transposed();
    input.is_transposed = !is_transposed;
    return input;
  }

  Input read_from(const std::optional<quant::Problem>& made) const {
    Input input = *this;
    if (made) input.copy = &*made;
    return input;
  }
};

/// Fills one `Lowered`. The groups are set before any input is prepared or GEMM added.
class Builder {
 public:
  template <class Description>
  Builder(Lowered& call, const Description& description, void* workspace)
      : call_(call),
        program_(call.program),
        precision_(description.precision),
        deterministic_(description.deterministic),
        on_cpu_(description.device.kind == Device::Kind::cpu),
        carver_(workspace, kIntermediateAlignment) {
    program_.dtype = description.dtype;
  }

  void finish() { call_.intermediate_bytes = carver_.bytes(); }

  Input input(const char* name, const Factor& operand) const {
    const Quantized* q = quantized(operand);
    if (q == nullptr) return input(name, std::get<Tensor>(operand));
    const Tensor values = values_of(operand, program_.dtype);
    return {name,
            {{stand_in(), program_.dtype}, size_of(values, -2), size_of(values, -1)},
            size_of(values, -3),
            q};
  }

  static Input input(const char* name, const Tensor& tensor) {
    return {name, matrix_of(tensor), size_of(tensor, -3)};
  }

  /// Sets what the GEMMs of an MLP share.
  void set_layer(const MlpDescription& description, int width, int rows, const Tensor& offsets,
                 const std::optional<Tensor>& probs) {
    program_.glu = glu_of(description, width);
    program_.groups = groups_of(offsets, rows);
    program_.probs = column_of(probs);
  }

  /// The same for a whole MLP, whose rows may be the entries of a routing.
  void set_layer(const MlpDescription& description, const MlpTensors& t, const Input& x,
                 const Input& w2) {
    const int width = w2.matrix.rows, experts = w2.matrices;
    if (t.offsets) return set_layer(description, width, x.matrix.rows, *t.offsets, t.probs);

    const Matrix ids = matrix_of(t.expert_ids);
    const int entries = ids.rows * ids.columns;
    const Routing routing{.tokens = ids.rows,
                          .choices = ids.columns,
                          .ids = ids.data,
                          .token_stride = ids.row_stride(),
                          .choice_stride = ids.column_stride(),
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

  // These three prepare a caller's operand for one GEMM, quantising it if the call has a precision.
  // `k_axis` is the way that K runs in the input.

  Input dense(const Input& input) {
    return needs_copy(input) ? quantize(input, copies().dense(input.matrix)) : input;
  }

  Input weight(const Input& input, BlockAxis k_axis) {
    if (!needs_copy(input)) return input;
    return quantize(input, copies().weight(input.matrix, input.matrices, k_axis));
  }

  Input tokens(Input input, BlockAxis k_axis) {
    const bool routed = program_.routing.has_value();
    if (!needs_copy(input)) {
      input.gathered = routed;
      return input;
    }
    const quant::Problem problem = copies().grouped(input.matrix, k_axis, routed);
    input.matrix.rows = program_.groups.rows;
    return quantize(input, problem);
  }

  /// With a precision, has a GEMM also write its result `values` for the later ones.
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
    made = lower_copies(wanted, values, program_, carver_);
    made.only = !tensor;
    return values;
  }

  /// Appends a * b, for the caller to give it an epilogue.
  Gemm& add_gemm(Grouping grouping, const Input& a, const Input& b) {
    call_.transposed[program_.gemm_count] = {a.is_transposed, b.is_transposed};
    Gemm& gemm = program_.add_gemm();
    gemm.rows = grouping == Grouping::m ? program_.groups.rows : a.matrix.rows;
    gemm.columns = b.matrix.columns;
    gemm.k = grouping == Grouping::k ? program_.groups.rows : a.matrix.columns;
    gemm.groups = program_.groups.count;
    gemm.batch_invariant = deterministic_;
    gemm.grouping = grouping;
    gemm.gather = a.gathered ? Gather::a : b.gathered ? Gather::b : Gather::none;
    gemm.a = set_quantized(gemm.a_quant, a, a.is_transposed ? BlockAxis::column : BlockAxis::row);
    gemm.b = set_quantized(gemm.b_quant, b, b.is_transposed ? BlockAxis::row : BlockAxis::column);
    gemm.a_name = a.name;
    gemm.b_name = b.name;
    return gemm;
  }

  /// `t` is an `MlpTensors` or a `GluTensors`. The caller sets `out`.
  template <class Tensors>
  Gemm& add_glu(const Tensors& t, const Input& x, const Input& w1) {
    Gemm& gemm = add_gemm(Grouping::m, x, w1);
    gemm.epilogue_kind = Epilogue::glu;
    if (program_.glu.gated) gemm.gated_run = program_.glu.run.value();
    gemm.weighted = Weighted::out;
    gemm.bias = bias_of(t.b1);
    gemm.c = matrix_of(t.c);
    return gemm;
  }

  /// `t` is an `MlpTensors` or a `GluBackwardTensors`. The caller sets `out` and `activations`.
  template <class Tensors>
  Gemm& add_glu_backward(const Tensors& t, const Input& dout, const Input& w2) {
    Gemm& gemm = add_gemm(Grouping::m, dout, w2.transposed());
    gemm.epilogue_kind = Epilogue::glu_backward;
    gemm.weighted = Weighted::out;
    gemm.c = matrix_of(t.c);
    return gemm;
  }

  /// Sends a GEMM's rows to a tensor of tokens: straight there, or through the combination.
  void store_tokens(Gemm& gemm, const Tensor& tokens) {
    if (program_.routing) {
      // On a GPU float32 rows cost time, which is spent only where their range is needed too.
      const DType dtype = on_cpu_ || has_short_range() ? DType::float32 : program_.dtype;
      gemm.out = gemm::intermediate(carver_, dtype, program_.groups.rows, gemm.columns);
      program_.combination = {gemm.out, matrix_of(tokens)};
    } else {
      gemm.out = matrix_of(tokens);
      gemm.clears_rest = true;
    }
  }

  /// target(group) = beta * target(group) + transpose(input) * gradient, over the group's rows.
  Gemm& add_wgrad(const Input& input, const Input& gradient, const Tensor& target, float beta) {
    Gemm& gemm = add_gemm(Grouping::k, input.transposed(), gradient);
    gemm.out = matrix_of(target);
    gemm.beta = beta;
    // Of backward's GEMMs it reads the results of the first alone.
    gemm.independent = program_.gemm_count > 2;
    return gemm;
  }

  /// Whether probs times the activations can overflow or underflow where neither of them does.
  bool has_short_range() const { return program_.dtype == DType::float16; }

  /// Keeps the activations that `first` makes in range for the wgrad that sums them.
  void scale_probs(Gemm& first, Gemm& gradient) {
    program_.prob_scales = carver_.array<std::uint8_t>(program_.groups.count);
    first.uses_prob_scales = gradient.uses_prob_scales = true;
  }

 private:
  bool needs_copy(const Input& input) const { return precision_ && input.given == nullptr; }

  CopyMaker copies() { return {*precision_, program_, carver_}; }

  Input quantize(const Input& input, const quant::Problem& problem) {
    return input.read_from(program_.quantizations[quantization_count_++] = problem);
  }

  /// Returns its matrix. `k_axis` is in the orientation of the tensor that it is named after.
  Matrix set_quantized(std::optional<QuantizedOperand>& quantized, const Input& input,
                       BlockAxis k_axis) {
    if (input.given != nullptr) quantized = lower_operand(*input.given, k_axis, program_, carver_);
    if (input.copy != nullptr) quantized = QuantizedOperand{*input.copy};
    return quantized ? Matrix{{stand_in(), program_.dtype}, input.matrix.rows, input.matrix.columns}
                     : input.matrix;
  }

  Lowered& call_;
  Program& program_;
  std::optional<Format> precision_;
  bool deterministic_, on_cpu_;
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
  const Tensor* plain_a = std::get_if<Tensor>(&t.a);
  Input a = plain_a != nullptr ? Input{"a", rows_of(*plain_a)} : build.input("a", t.a);
  Input b = build.input("b", t.b);
  const Grouping grouping = !t.offsets          ? Grouping::none
                            : rank_of(t.b) == 2 ? Grouping::k
                                                : Grouping::m;
  const int rows = grouping == Grouping::k ? a.matrix.columns : a.matrix.rows;
  program.groups = t.offsets ? groups_of(*t.offsets, rows) : Groups{{}, 0, rows};
  program.probs = column_of(t.probs);
  if (t.dbias) {
    program.bias_gradients[0] = {.source = b.matrix,
                                 .target = bias_of(t.dbias),
                                 .weighted = t.probs.has_value(),
                                 .beta = t.beta};
  }

  if (grouping == Grouping::k) {
    a = build.tokens(a.transposed(), kColumns).transposed();
    b = build.tokens(b, kColumns);
  } else {
    a = grouping == Grouping::m ? build.tokens(a, kRows) : build.dense(a);
    b = build.weight(b, kColumns);
  }
  Gemm& gemm = build.add_gemm(grouping, a, b);
  gemm.out = grouping == Grouping::k ? matrix_of(t.out) : rows_of(t.out);
  gemm.bias = bias_of(t.bias);
  gemm.alpha = t.alpha;
  gemm.beta = t.beta;
  if (t.bias && t.probs) gemm.weighted = Weighted::bias;
  gemm.clears_rest = grouping == Grouping::m;
  build.finish();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors) {
  const MlpTensors& t = tensors;
  Lowered call;
  Program& program = call.program;
  Builder build(call, description, workspace);
  Input x = build.input("x", t.x), w1 = build.input("w1", t.w1), w2 = build.input("w2", t.w2);
  build.set_layer(description, t, x, w2);
  x = build.tokens(x, kRows);
  w1 = build.weight(w1, kColumns);
  w2 = build.weight(w2, kColumns);

  Gemm& first = build.add_glu(t, x, w1);
  first.out = build.intermediate(program.glu.width);
  first.clears_rest = t.c && !program.routing;
  build.keep(first.out_copies, first.out, /*by_rows=*/true, /*by_columns=*/false, /*only=*/true);

  const Input activations = Input{"activations", first.out}.read_from(first.out_copies.rows);
  Gemm& second = build.add_gemm(Grouping::m, activations, w2);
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
  Input x = build.input("x", t.x), w1 = build.input("w1", t.w1), w2 = build.input("w2", t.w2);
  const Input dout = Builder::input("dout", g.dout);
  build.set_layer(description, t, x, w2);

  const bool routed = program.routing.has_value();
  const float beta = g.accumulate ? 1.0F : 0.0F;
  if (g.dx || g.dprobs || g.dw1 || g.dw2 || g.db1) {
    const Input dout_by_rows = build.tokens(dout, kRows);
    const Input dout_by_columns = g.dw2 ? build.tokens(dout, kColumns) : dout;
    if (g.dw1) x = build.tokens(x, kColumns);
    if (g.dx) w1 = build.weight(w1, kRows);
    w2 = build.weight(w2, kRows);

    Gemm& first = build.add_glu_backward(t, dout_by_rows, w2);
    first.out = build.intermediate(w1.matrix.columns);
    build.keep(first.out_copies, first.out, g.dx.has_value(), g.dw1.has_value(), /*only=*/!g.db1);
    const Input dc{"dc", first.out};
    if (g.dx) {
      const Input by_rows = dc.read_from(first.out_copies.rows);
      build.store_tokens(build.add_gemm(Grouping::m, by_rows, w1.transposed()), *g.dx);
    }
    if (g.dw1) build.add_wgrad(x, dc.read_from(first.out_copies.columns), *g.dw1, beta);
    if (g.dw2) {
      Copies& copies = first.activations_copies;
      first.activations = build.intermediate(program.glu.width);
      build.keep(copies, first.activations, /*by_rows=*/false, /*by_columns=*/true, /*only=*/true);
      const Input activations = Input{"activations", first.activations}.read_from(copies.columns);
      Gemm& last = build.add_wgrad(activations, dout_by_columns, *g.dw2, beta);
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
  Input x = build.input("x", t.x), w1 = build.input("w1", t.w1);
  const int width = w1.matrix.columns / columns_per_output(description);
  build.set_layer(description, width, x.matrix.rows, t.offsets, t.probs);
  x = build.tokens(x, kRows);
  w1 = build.weight(w1, kColumns);

  Gemm& gemm = build.add_glu(t, x, w1);
  gemm.out = build.result(t.a, t.a_copies, width, gemm.out_copies);
  gemm.clears_rest = true;
  build.finish();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace,
              const GluBackwardTensors& tensors) {
  const GluBackwardTensors& t = tensors;
  Lowered call;
  Builder build(call, description, workspace);
  Input dout = build.input("dout", t.dout), w2 = build.input("w2", t.w2);
  const int width = w2.matrix.rows;
  build.set_layer(description, width, dout.matrix.rows, t.offsets, t.probs);
  if (t.dprobs) call.program.dprobs = {column_of(t.dprobs), dout.matrix, bias_of(t.b2)};
  dout = build.tokens(dout, kRows);
  w2 = build.weight(w2, kRows);

  Gemm& gemm = build.add_glu_backward(t, dout, w2);
  gemm.out = build.result(t.dc, t.dc_copies, size_of(t.c, -1), gemm.out_copies);
  gemm.activations = build.result(t.a, t.a_copies, width, gemm.activations_copies);
  gemm.clears_rest = true;
  build.finish();
  return call;
}

}  // namespace instride::gemm
