#include "gemm/lower.hpp"

#include <limits>
#include <numbers>

#include "gemm/validate.hpp"

namespace instride::gemm {
namespace {

int size_of(const Tensor& tensor, int axis) { return static_cast<int>(size_at(tensor, axis)); }

/// A matrix whose rows are contiguous and `row` elements apart.
Matrix row_major(void* data, DType dtype, int rows, int columns, std::int64_t row) {
  return {data, dtype, rows, columns, 0, rows > 1 ? row : 0, columns > 1 ? 1 : 0};
}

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
  return {{data_of(offsets), stride_at(offsets, -1), offsets.dtype == DType::int64},
          size_of(offsets, -1),
          rows};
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

/// Hands out the front of a workspace.
class Carver {
 public:
  explicit Carver(void* workspace)
      : begin_(aligned(
            reinterpret_cast<std::uintptr_t>(workspace != nullptr ? workspace : stand_in()))) {}

  template <class T>
  T* array(int count) {
    return static_cast<T*>(take(count * sizeof(T)));
  }

  Matrix matrix(DType dtype, int rows, int columns) {
    const std::size_t element = element_bytes(dtype);
    const std::size_t row_bytes = aligned(columns * element);
    return row_major(take(rows * row_bytes), dtype, rows, columns,
                     static_cast<std::int64_t>(row_bytes / element));
  }

  /// With room to align the first piece in any workspace.
  std::size_t bytes() const {
    return taken_ == 0 ? 0 : taken_ + kIntermediateAlignment - kWorkspaceAlignment;
  }

 private:
  static std::uintptr_t aligned(std::uintptr_t bytes) {
    return ceil_div<std::uintptr_t>(bytes, kIntermediateAlignment) * kIntermediateAlignment;
  }

  void* take(std::size_t bytes) {
    if (bytes == 0) return stand_in();
    const std::uintptr_t piece = begin_ + taken_;
    taken_ += aligned(bytes);
    return reinterpret_cast<void*>(piece);
  }

  std::uintptr_t begin_;
  std::size_t taken_ = 0;
};

/// A caller's tensor, or an intermediate, as one side of a product.
struct Factor {
  const char* name;
  Matrix matrix;
  bool gathered = false;
  bool is_transposed = false;

  Factor transposed() const { return {name, matrix.transposed(), gathered, !is_transposed}; }
};

/// Appends a * b, for the caller to give it an epilogue. The groups must be set.
Product& add_product(Lowered& call, Split split, const Factor& a, const Factor& b) {
  Program& program = call.program;
  call.transposed[program.product_count] = {a.is_transposed, b.is_transposed};
  Product& product = program.product_slots[program.product_count++];
  product.rows = split == Split::rows ? program.groups.rows : a.matrix.rows;
  product.columns = b.matrix.columns;
  product.depth = split == Split::depth ? program.groups.rows : a.matrix.columns;
  product.split = split;
  product.gather = a.gathered ? Gather::a : b.gathered ? Gather::b : Gather::none;
  product.a = a.matrix;
  product.b = b.matrix;
  product.a_name = a.name;
  product.b_name = b.name;
  return product;
}

/// Sets what the products of an MLP share, with a row for each of `tokens`.
void set_layer(Program& program, const MlpDescription& description, int width, const Tensor& tokens,
               const Tensor& offsets, const std::optional<Tensor>& probs) {
  program.dtype = description.dtype;
  program.glu = glu_of(description, width);
  program.groups = groups_of(offsets, size_of(tokens, -2));
  program.probs = column_of(probs);
}

/// The same for a whole MLP, whose rows may be the entries of a routing.
void set_layer(Program& program, const MlpDescription& description, const MlpTensors& t,
               Carver& carver) {
  const int width = size_of(t.w2, -2);
  if (t.offsets) return set_layer(program, description, width, t.x, *t.offsets, t.probs);

  const Matrix ids = matrix_of(*t.expert_ids);
  const int experts = size_of(t.w1, -3);
  const int entries = ids.rows * ids.columns;
  const Routing routing{.tokens = ids.rows,
                        .choices = ids.columns,
                        .ids = ids.data,
                        .token_stride = ids.row,
                        .choice_stride = ids.column,
                        .wide = ids.dtype == DType::int64,
                        .weights = matrix_of(t.probs),
                        .offsets = carver.array<int>(experts),
                        .token_of_row = carver.array<int>(entries),
                        .row_of_entry = carver.array<int>(entries),
                        .probs = t.probs ? carver.array<float>(entries) : nullptr};
  program.dtype = description.dtype;
  program.glu = glu_of(description, width);
  program.groups = {{routing.offsets, 1, false}, experts, entries};
  if (t.probs) program.probs = row_major(routing.probs, DType::float32, entries, 1, 1);
  program.routing = routing;
}

/// `t` is an `MlpTensors` or a `GluTensors`.
template <class Tensors>
Product& add_glu(Lowered& call, const Tensors& t, const Matrix& activations) {
  const bool routed = call.program.routing.has_value();
  Product& product =
      add_product(call, Split::rows, {"x", matrix_of(t.x), routed}, {"w1", matrix_of(t.w1)});
  product.epilogue = Epilogue::glu;
  product.out = activations;
  product.bias = bias_of(t.b1);
  product.c = matrix_of(t.c);
  return product;
}

/// `t` is an `MlpTensors` or a `GluBackwardTensors`.
template <class Tensors>
Product& add_glu_backward(Lowered& call, const Tensors& t, const Factor& dout, const Matrix& dc,
                          const Matrix& activations, const Matrix& dprobs) {
  Product& product =
      add_product(call, Split::rows, dout, Factor{"w2", matrix_of(t.w2)}.transposed());
  product.epilogue = Epilogue::glu_backward;
  product.out = dc;
  product.c = matrix_of(t.c);
  product.activations = activations;
  if (dprobs.present()) call.program.dprobs = {dprobs, dout.matrix, bias_of(t.b2)};
  return product;
}

/// Sends a product's rows to a tensor of tokens: straight there, or through the combination.
void store_tokens(Program& program, Product& product, const Tensor& tokens, Carver& carver) {
  if (program.routing) {
    product.out = carver.matrix(program.dtype, product.rows, product.columns);
    program.combination = {product.out, matrix_of(tokens)};
  } else {
    product.out = matrix_of(tokens);
    product.clears_rest = true;
  }
}

/// target(group) = beta * target(group) + transpose(input) * gradient, over the group's rows.
void add_weight_gradient(Lowered& call, const Factor& input, const Factor& gradient,
                         const Tensor& target, float beta) {
  Product& product = add_product(call, Split::depth, input.transposed(), gradient);
  product.out = matrix_of(target);
  product.beta = beta;
  // Of backward's products it reads the results of the first alone.
  product.independent = call.program.product_count > 2;
}

}  // namespace

Lowered lower(const MatmulDescription& description, void* /*workspace*/,
              const MatmulTensors& tensors) {
  const MatmulTensors& t = tensors;
  const Split split = !t.offsets ? Split::none : t.b.rank == 2 ? Split::depth : Split::rows;
  const int rows = size_of(t.a, split == Split::depth ? -1 : -2);
  Lowered call;
  Program& program = call.program;
  program.dtype = description.dtype;
  program.groups = t.offsets ? groups_of(*t.offsets, rows) : Groups{{}, 0, rows};
  program.probs = column_of(t.probs);

  Product& product = add_product(call, split, {"a", matrix_of(t.a)}, {"b", matrix_of(t.b)});
  product.out = matrix_of(t.out);
  product.bias = bias_of(t.bias);
  product.alpha = t.alpha;
  product.beta = t.beta;
  product.scales_bias = t.bias && t.probs;
  product.clears_rest = split == Split::rows;
  if (t.dbias) {
    program.bias_gradients[0] = {.source = product.b,
                                 .target = bias_of(t.dbias),
                                 .weighted = t.probs.has_value(),
                                 .beta = t.beta};
  }
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors) {
  const MlpTensors& t = tensors;
  Lowered call;
  Program& program = call.program;
  Carver carver(workspace);
  set_layer(program, description, t, carver);

  const Matrix activations = carver.matrix(program.dtype, program.groups.rows, program.glu.width);
  add_glu(call, t, activations).clears_rest = t.c && !program.routing;

  Product& second =
      add_product(call, Split::rows, {"activations", activations}, {"w2", matrix_of(t.w2)});
  second.bias = bias_of(t.b2);
  second.scales_bias = t.b2 && t.probs;
  store_tokens(program, second, t.out, carver);
  call.intermediate_bytes = carver.bytes();
  return call;
}

Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors,
              const MlpGradients& gradients) {
  const MlpTensors& t = tensors;
  const MlpGradients& g = gradients;
  Lowered call;
  Program& program = call.program;
  Carver carver(workspace);
  set_layer(program, description, t, carver);

  const bool routed = program.routing.has_value();
  const int rows = program.groups.rows;
  const float beta = g.accumulate ? 1.0F : 0.0F;
  const Factor dout{"dout", matrix_of(g.dout), routed};
  Factor dc{"dc", {}};
  Factor activations{"activations", {}};
  if (g.dx || g.dprobs || g.dw1 || g.dw2 || g.db1) {
    dc.matrix = carver.matrix(program.dtype, rows, size_of(t.w1, -1));
    if (g.dw2) activations.matrix = carver.matrix(program.dtype, rows, program.glu.width);
    add_glu_backward(call, t, dout, dc.matrix, activations.matrix,
                     routed ? matrix_of(g.dprobs) : column_of(g.dprobs));
  }
  if (g.dx) {
    const Factor w1{"w1", matrix_of(t.w1)};
    store_tokens(program, add_product(call, Split::rows, dc, w1.transposed()), *g.dx, carver);
  }
  if (g.dw1) add_weight_gradient(call, {"x", matrix_of(t.x), routed}, dc, *g.dw1, beta);
  if (g.dw2) add_weight_gradient(call, activations, dout, *g.dw2, beta);
  if (g.db1)
    program.bias_gradients[0] = {.source = dc.matrix, .target = bias_of(g.db1), .beta = beta};
  if (g.db2) {
    program.bias_gradients[1] = {.source = dout.matrix,
                                 .target = bias_of(g.db2),
                                 .gathered = routed,
                                 .weighted = t.probs.has_value(),
                                 .beta = beta};
  }
  call.intermediate_bytes = carver.bytes();
  return call;
}

Lowered lower(const MlpDescription& description, void* /*workspace*/, const GluTensors& tensors) {
  const GluTensors& t = tensors;
  Lowered call;
  set_layer(call.program, description, size_of(t.a, -1), t.x, t.offsets, t.probs);
  add_glu(call, t, matrix_of(t.a)).clears_rest = true;
  return call;
}

Lowered lower(const MlpDescription& description, void* /*workspace*/,
              const GluBackwardTensors& tensors) {
  const GluBackwardTensors& t = tensors;
  Lowered call;
  set_layer(call.program, description, size_of(t.w2, -2), t.dout, t.offsets, t.probs);
  Product& product = add_glu_backward(call, t, {"dout", matrix_of(t.dout)}, matrix_of(t.dc),
                                      matrix_of(t.a), column_of(t.dprobs));
  product.clears_rest = true;
  return call;
}

}  // namespace instride::gemm
