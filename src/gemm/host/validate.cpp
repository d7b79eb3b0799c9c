#include "gemm/host/validate.hpp"

#include "core/checks.hpp"
#include "gemm/host/operands.hpp"
#include "quant/host/validate.hpp"

namespace instride::gemm {
namespace {

/// One tensor's place in a call.
struct Expected {
  Argument argument;
  std::initializer_list<DType> dtypes;
  std::initializer_list<std::int64_t> shape;
  const char* axes;
};

Status check_all(std::initializer_list<Expected> tensors) {
  for (const Expected& expected : tensors) {
    INSTRIDE_TRY(check_tensor(expected.argument, expected.dtypes, expected.shape, expected.axes));
  }
  return {};
}

/// For a matrix, or one for each group, from which the call's sizes are read.
Status check_sizes(Argument argument, int rank, const char* axes) {
  INSTRIDE_TRY(check_rank(argument, rank, axes));
  const Tensor& tensor = *argument.tensor;
  INSTRIDE_TRY(check_count(argument.name, size_at(tensor, -3), "groups", kMaxGroups));
  INSTRIDE_TRY(check_count(argument.name, size_at(tensor, -2), "rows", kMaxSize));
  return check_count(argument.name, size_at(tensor, -1), "columns", kMaxSize);
}

Status check_offsets(Argument offsets, std::int64_t groups) {
  return check_tensor(offsets, {DType::int32, DType::int64}, {groups}, "(G,)");
}

Status check_precision(std::optional<Format> precision, bool deterministic) {
  if (!precision) return {};
  if (!quant::is_valid(*precision)) {
    return invalid_value("precision is ", static_cast<int>(*precision), ", which is no Format");
  }
  if (!quant::info_of(*precision).can_quantize) {
    return invalid_value("precision is ", name(*precision), "; ", quant::why_read_only(*precision));
  }
  if (!deterministic || !quant::has_tensor_scale(*precision)) return {};
  return unsupported("precision is ", name(*precision), ", whose tensor scale follows every row; ",
                     "deterministic needs another");
}

/// `what` sums over each group's rows, so its blocks restart at each group.
Status check_grouped_precision(std::optional<Format> precision, const char* what) {
  if (!precision || quant::info_of(*precision).allows_groups) return {};
  return unsupported("precision is ", name(*precision), "; ", what, " needs ",
                     quant::names_with(&quant::FormatInfo::allows_groups));
}

/// For the `a` of a dense GEMM, whose leading axes count rows.
Status check_dense_sizes(const Tensor& a, bool is_quantized) {
  if (is_quantized && a.rank != 2) {
    return invalid_value("a has shape ", shape_of(a), "; a quantised one must have rank 2, (M, K)");
  }
  if (a.rank == 0) return invalid_value("a has shape (); it must have rank 1 or more, (..., K)");
  INSTRIDE_TRY(check_count("a", count_rows(a), "rows", kMaxSize));
  return check_count("a", size_at(a, -1), "columns", kMaxSize);
}

Status check_folds(const char* name, const Tensor& tensor, const char* remedy) {
  if (tensor.rank <= 2 || fold_rows(tensor)) return {};
  return unsupported(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
                     "; its leading axes must fold into one of evenly spaced rows. ", remedy,
                     ", or make one call for each index of its first axis");
}

// In these three, `a` and `b` have the shapes and types of the operands' values.

Status check_dense(DType dtype, const Tensor& a, const Tensor& b, const MatmulTensors& t) {
  INSTRIDE_TRY(check_sizes({"b", b}, 2, "(K, N)"));
  const std::int64_t m = count_rows(a), k = size_at(a, -1), n = b.shape[1];
  const auto floats = {dtype, DType::float32};
  auto of_out = a.shape;
  of_out[a.rank - 1] = n;
  INSTRIDE_TRY(check_tensor({"b", b}, {dtype}, {k, n}, "(K, N)"));
  INSTRIDE_TRY(check_dtype({"out", t.out}, floats));
  INSTRIDE_TRY(check_shape({"out", t.out}, Sizes(of_out).first(a.rank),
                           a.rank == 2 ? "(M, N)" : "(..., N)"));
  INSTRIDE_TRY(check_all(
      {{{"bias", t.bias}, floats, {n}, "(N,)"}, {{"probs", t.probs}, floats, {m}, "(M,)"}}));
  INSTRIDE_TRY(check_folds("a", a, "Pass a contiguous copy"));
  return check_folds("out", t.out, "Pass a contiguous one");
}

Status check_m_grouped(DType dtype, const Tensor& a, const Tensor& b, const MatmulTensors& t) {
  INSTRIDE_TRY(check_sizes({"b", b}, 3, "(G, K, N)"));
  const std::int64_t groups = b.shape[0], m = a.shape[0], k = a.shape[1], n = b.shape[2];
  const auto floats = {dtype, DType::float32};
  INSTRIDE_TRY(check_offsets({"offsets", t.offsets}, groups));
  return check_all({{{"b", b}, {dtype}, {groups, k, n}, "(G, K, N)"},
                    {{"out", t.out}, floats, {m, n}, "(M, N)"},
                    {{"bias", t.bias}, floats, {groups, n}, "(G, N)"},
                    {{"probs", t.probs}, floats, {m}, "(M,)"}});
}

Status check_k_grouped(DType dtype, const Tensor& a, const Tensor& b, const MatmulTensors& t) {
  INSTRIDE_TRY(check_sizes({"b", b}, 2, "(K, N)"));
  INSTRIDE_TRY(check_rank({"offsets", t.offsets}, 1, "(G,)"));
  const std::int64_t groups = t.offsets->shape[0];
  const std::int64_t m = a.shape[0], k = a.shape[1], n = b.shape[1];
  const auto floats = {dtype, DType::float32};
  INSTRIDE_TRY(check_count("offsets", groups, "groups", kMaxGroups));
  INSTRIDE_TRY(check_offsets({"offsets", t.offsets}, groups));
  return check_all({{{"b", b}, {dtype}, {k, n}, "(K, N)"},
                    {{"out", t.out}, floats, {groups, m, n}, "(G, M, N)"},
                    {{"dbias", t.dbias}, floats, {groups, n}, "(G, N)"},
                    {{"probs", t.probs}, floats, {k}, "(K,)"}});
}

/// The sizes of an MLP.
struct Layer {
  std::int64_t groups, tokens, hidden;
  std::int64_t width;    ///< I
  std::int64_t columns;  ///< Of c: 2I, or I when the activation is not gated.
};

/// The words for a shape that ends in c's columns.
const char* gated_or(const MlpDescription& d, const char* gated, const char* plain) {
  return columns_per_output(d) == 2 ? gated : plain;
}

const char* w1_axes(const MlpDescription& d) { return gated_or(d, "(G, H, 2I)", "(G, H, I)"); }
const char* b1_axes(const MlpDescription& d) { return gated_or(d, "(G, 2I)", "(G, I)"); }
const char* c_axes(const MlpDescription& d) { return gated_or(d, "(M, 2I)", "(M, I)"); }

/// The two tensor scales of gate and up belong to halves, which an interleaved weight has not.
Status check_halves(const MlpDescription& d, const Factor& w1, std::int64_t width) {
  const Quantized* q = quantized(w1);
  if (q == nullptr || !q->tensor_scale || d.interleave.value_or(width) == width) return {};
  if (q->tensor_scale->rank != 2 || q->tensor_scale->shape[1] != 2) return {};
  return invalid_value("w1.tensor_scale has one for each half of w1, but interleave is ",
                       *d.interleave, "; gate and up must then be those halves");
}

/// `weight` is the tensor that I is read from.
Status check_interleave(const MlpDescription& d, const char* weight, std::int64_t width) {
  if (!d.interleave || width % *d.interleave == 0) return {};
  return invalid_value("interleave is ", *d.interleave, "; it must divide I, which is ", width,
                       " in ", weight);
}

/// What `MlpTensors` and `GluTensors` share, but for probs and c.
template <class Tensors>
Result<Layer> check_first_gemm(const MlpDescription& d, const Tensors& t, GroupedK k_of_x = {}) {
  INSTRIDE_TRY(check_operand(kX, t.x, d.device, k_of_x));
  INSTRIDE_TRY(check_operand(kW1, t.w1, d.device));
  const Tensor x = values_of(t.x, d.dtype), w1 = values_of(t.w1, d.dtype);
  INSTRIDE_TRY(check_dtype({"x", x}, {d.dtype}));
  INSTRIDE_TRY(check_sizes({"x", x}, 2, "(M, H)"));
  INSTRIDE_TRY(check_sizes({"w1", w1}, 3, w1_axes(d)));
  const Layer l{w1.shape[0], x.shape[0], x.shape[1], w1.shape[2] / columns_per_output(d),
                w1.shape[2]};
  INSTRIDE_TRY(check_all({{{"w1", w1}, {d.dtype}, {l.groups, l.hidden, l.columns}, w1_axes(d)}}));
  if (l.columns != l.width * columns_per_output(d)) {
    return invalid_value("w1 has shape ", shape_of(w1),
                         "; gate and up need an even number of columns, 2I");
  }
  INSTRIDE_TRY(check_interleave(d, "w1", l.width));
  INSTRIDE_TRY(check_halves(d, t.w1, l.width));
  INSTRIDE_TRY(check_offsets({"offsets", t.offsets}, l.groups));
  INSTRIDE_TRY(
      check_all({{{"b1", t.b1}, {d.dtype, DType::float32}, {l.groups, l.columns}, b1_axes(d)}}));
  return l;
}

/// That the quantisers can count the tiles of whatever `precision` copies in either direction.
Status check_copy_tiles(const MlpDescription& d, const Layer& l, std::int64_t rows) {
  if (!d.precision) return {};
  INSTRIDE_TRY(quant::check_tiles("the layer's input", 1, l.hidden, rows, l.groups));
  INSTRIDE_TRY(quant::check_tiles("c", 1, l.columns, rows, l.groups));
  return quant::check_tiles("the layer's first weight", l.groups, l.columns, l.hidden, 0);
}

/// `probs` and `c` when the groups are given by offsets.
Status check_rows(const MlpDescription& d, const Layer& l, Argument probs, Argument c) {
  INSTRIDE_TRY(check_copy_tiles(d, l, l.tokens));
  return check_all({{probs, {d.dtype, DType::float32}, {l.tokens}, "(M,)"},
                    {c, {d.dtype}, {l.tokens, l.columns}, c_axes(d)}});
}

Status check_routing(const MlpDescription& d, const Layer& l, const MlpTensors& t) {
  const Argument ids{"expert_ids", t.expert_ids};
  INSTRIDE_TRY(check_sizes(ids, 2, "(M, k)"));
  const std::int64_t choices = t.expert_ids->shape[1];
  const std::int64_t entries = l.tokens * choices;
  INSTRIDE_TRY(check_all({{ids, {DType::int32, DType::int64}, {l.tokens, choices}, "(M, k)"}}));
  INSTRIDE_TRY(check_count(ids.name, entries, "entries", kMaxSize));
  INSTRIDE_TRY(check_copy_tiles(d, l, entries));
  return check_all(
      {{{"probs", t.probs}, {d.dtype, DType::float32}, {l.tokens, choices}, "(M, k)"},
       {{"c", t.c}, {d.dtype}, {entries, l.columns}, gated_or(d, "(M * k, 2I)", "(M * k, I)")}});
}

/// All of `MlpTensors` but `out`.
Status check_layer(const MlpDescription& d, const MlpTensors& t, Direction direction) {
  if (t.offsets.has_value() == t.expert_ids.has_value()) {
    return invalid_value("offsets and expert_ids are both ", t.offsets ? "given" : "absent",
                         "; exactly one is needed");
  }
  const bool sums_over_groups = direction == Direction::backward && t.offsets;
  const Result<Layer> layer = check_first_gemm(d, t, {sums_over_groups ? &*t.offsets : nullptr});
  if (!layer.ok()) return layer.status();
  const Layer& l = *layer;
  INSTRIDE_TRY(check_operand(kW2, t.w2, d.device));
  const Tensor w2 = values_of(t.w2, d.dtype);
  INSTRIDE_TRY(
      check_all({{{"w2", w2}, {d.dtype}, {l.groups, l.width, l.hidden}, "(G, I, H)"},
                 {{"b2", t.b2}, {d.dtype, DType::float32}, {l.groups, l.hidden}, "(G, H)"}}));
  return t.offsets ? check_rows(d, l, {"probs", t.probs}, {"c", t.c}) : check_routing(d, l, t);
}

template <std::size_t N>
std::array<Argument, N> plain(const Argument (&arguments)[N]) {
  return std::to_array(arguments);
}

/// What both directions of the MLP read.
auto inputs_of(const MlpTensors& t) {
  return joined(tensors_of(kX, t.x), tensors_of(kW1, t.w1), tensors_of(kW2, t.w2),
                plain({{"offsets", t.offsets},
                       {"expert_ids", t.expert_ids},
                       {"probs", t.probs},
                       {"b1", t.b1},
                       {"b2", t.b2}}));
}

}  // namespace

ArgumentList<13> arguments_of(const MatmulTensors& t) {
  return {joined(tensors_of(kA, t.a), tensors_of(kB, t.b),
                 plain({{"offsets", t.offsets}, {"bias", t.bias}, {"probs", t.probs}}),
                 plain({{"out", t.out}, {"dbias", t.dbias}})),
          /*outputs=*/2};
}

ArgumentList<19> arguments_of(const MlpTensors& t) {
  return {joined(inputs_of(t), plain({{"out", t.out}, {"c", t.c}})), /*outputs=*/2};
}

ArgumentList<25> arguments_of(const MlpTensors& t, const MlpGradients& g) {
  return {joined(inputs_of(t), plain({{"c", t.c}, {"dout", g.dout}}),
                 plain({{"dx", g.dx},
                        {"dprobs", g.dprobs},
                        {"dw1", g.dw1},
                        {"dw2", g.dw2},
                        {"db1", g.db1},
                        {"db2", g.db2}})),
          /*outputs=*/6};
}

ArgumentList<17> arguments_of(const GluTensors& t) {
  return {joined(tensors_of(kX, t.x), tensors_of(kW1, t.w1),
                 plain({{"offsets", t.offsets}, {"probs", t.probs}, {"b1", t.b1}}),
                 plain({{"a", t.a}, {"c", t.c}}), tensors_of(kACopies, t.a_copies)),
          /*outputs=*/6};
}

ArgumentList<23> arguments_of(const GluBackwardTensors& t) {
  return {joined(tensors_of(kDout, t.dout), tensors_of(kW2, t.w2),
                 plain({{"offsets", t.offsets}, {"c", t.c}, {"probs", t.probs}, {"b2", t.b2}}),
                 plain({{"dc", t.dc}, {"a", t.a}, {"dprobs", t.dprobs}}),
                 tensors_of(kDcCopies, t.dc_copies), tensors_of(kACopies, t.a_copies)),
          /*outputs=*/11};
}

Status check_options(const MatmulDescription& description, Direction /*direction*/) {
  return check_precision(description.precision, description.deterministic);
}

Status check_options(const MlpDescription& description, Direction direction) {
  const MlpDescription& d = description;
  INSTRIDE_TRY(check_precision(d.precision, d.deterministic));
  if (direction == Direction::backward) {
    INSTRIDE_TRY(check_grouped_precision(d.precision, "a backward"));
  }
  if (d.activation > Activation::srelu) {
    return invalid_value("activation is ", static_cast<int>(d.activation),
                         "; it must be swiglu, swiglu_oai, geglu or srelu");
  }
  if (d.interleave && d.activation == Activation::srelu) {
    return invalid_value("interleave is ", *d.interleave, ", but activation srelu is not gated");
  }
  if (d.interleave && *d.interleave < 1) {
    return invalid_value("interleave is ", *d.interleave,
                         "; the least is 1. For two halves use None (std::nullopt in C++)");
  }
  if (!d.limit) return {};
  if (d.activation == Activation::geglu || d.activation == Activation::srelu) {
    return invalid_value("limit is ", *d.limit, ", but activation ",
                         d.activation == Activation::geglu ? "geglu" : "srelu", " takes none");
  }
  if (!(*d.limit > 0)) return invalid_value("limit is ", *d.limit, "; it must be above 0");
  return {};
}

Status check_views(const MatmulDescription& description, const MatmulTensors& tensors) {
  const MatmulDescription& d = description;
  const MatmulTensors& t = tensors;
  INSTRIDE_TRY(Arguments(arguments_of(t)).check_views(d.device));
  INSTRIDE_TRY(check_finite("alpha", t.alpha));
  INSTRIDE_TRY(check_finite("beta", t.beta));
  const bool is_k_grouped = t.offsets && rank_of(t.b) == 2;
  const Tensor* k_offsets = is_k_grouped ? &*t.offsets : nullptr;
  INSTRIDE_TRY(check_operand(kA, t.a, d.device, {k_offsets, BlockAxis::row}));
  INSTRIDE_TRY(check_operand(kB, t.b, d.device, {k_offsets, BlockAxis::column}));
  const Tensor a = values_of(t.a, d.dtype), b = values_of(t.b, d.dtype);
  INSTRIDE_TRY(check_dtype({"a", a}, {d.dtype}));
  INSTRIDE_TRY(t.offsets ? check_sizes({"a", a}, 2, "(M, K)")
                         : check_dense_sizes(a, quantized(t.a) != nullptr));

  if (t.offsets && b.rank != 2 && b.rank != 3) {
    return invalid_value("b has shape ", shape_of(b),
                         "; with offsets it must have rank 3, (G, K, N), or rank 2, (K, N)");
  }
  if (t.bias && is_k_grouped) {
    return invalid_value(
        "bias is given, but b has rank 2, so offsets divides K; that form has dbias instead");
  }
  if (t.dbias && !is_k_grouped) {
    return invalid_value("dbias is given, but it needs offsets that divide K, with b of rank 2");
  }
  if (t.dbias && quantized(t.b) != nullptr) {
    return invalid_value("dbias is given, but b is quantised; it needs the plain tensor");
  }
  if (t.probs && !t.bias && !t.dbias) {
    return invalid_value("probs is given without bias or dbias; it scales only those");
  }
  const auto check_form = is_k_grouped ? check_k_grouped
                          : t.offsets  ? check_m_grouped
                                       : check_dense;
  INSTRIDE_TRY(check_form(d.dtype, a, b, t));

  if (!d.precision) return {};
  if (is_k_grouped)
    INSTRIDE_TRY(check_grouped_precision(d.precision, "a GEMM whose offsets divide K"));
  const std::int64_t k = size_at(a, -1), restarts = is_k_grouped ? t.offsets->shape[0] : 0;
  INSTRIDE_TRY(quant::check_tiles("a", 1, count_rows(a), k, restarts));
  return quant::check_tiles("b", size_at(b, -3), size_at(b, -1), k, restarts);
}

Status check_views(const MlpDescription& description, const MlpTensors& tensors) {
  INSTRIDE_TRY(Arguments(arguments_of(tensors)).check_views(description.device));
  INSTRIDE_TRY(check_layer(description, tensors, Direction::forward));
  INSTRIDE_TRY(check_dtype({"out", tensors.out}, {description.dtype}));
  const Tensor x = values_of(tensors.x, description.dtype);
  return check_shape({"out", tensors.out}, shape_of(x), "(M, H)");
}

Status check_views(const MlpDescription& description, const MlpTensors& tensors,
                   const MlpGradients& gradients) {
  const MlpDescription& d = description;
  const MlpTensors& t = tensors;
  const MlpGradients& g = gradients;
  INSTRIDE_TRY(Arguments(arguments_of(t, g)).check_views(d.device));
  INSTRIDE_TRY(check_layer(d, t, Direction::backward));
  if (!t.c) return invalid_value("c is absent; backward needs the forward call's");
  const Tensor x = values_of(t.x, d.dtype), w1 = values_of(t.w1, d.dtype),
               w2 = values_of(t.w2, d.dtype);
  INSTRIDE_TRY(check_gradient({"dout", g.dout}, {"x", x}, "(M, H)"));
  INSTRIDE_TRY(check_gradient({"dx", g.dx}, {"x", x}, "(M, H)"));
  INSTRIDE_TRY(
      check_gradient({"dprobs", g.dprobs}, {"probs", t.probs}, t.offsets ? "(M,)" : "(M, k)"));
  constexpr DType kWide = DType::float32;
  INSTRIDE_TRY(check_gradient({"dw1", g.dw1}, {"w1", w1}, w1_axes(d), kWide));
  INSTRIDE_TRY(check_gradient({"dw2", g.dw2}, {"w2", w2}, "(G, I, H)", kWide));
  INSTRIDE_TRY(check_gradient({"db1", g.db1}, {"b1", t.b1}, b1_axes(d), kWide));
  return check_gradient({"db2", g.db2}, {"b2", t.b2}, "(G, H)", kWide);
}

Status check_views(const MlpDescription& description, const GluTensors& tensors) {
  const GluTensors& t = tensors;
  INSTRIDE_TRY(Arguments(arguments_of(t)).check_views(description.device));
  const Result<Layer> layer = check_first_gemm(description, t);
  if (!layer.ok()) return layer.status();
  const Layer& l = *layer;
  INSTRIDE_TRY(check_rows(description, l, {"probs", t.probs}, {"c", t.c}));
  if (!t.a && !any(t.a_copies)) return invalid_value("a is absent, and a_copies has no copy");
  INSTRIDE_TRY(check_copies(kACopies, t.a_copies, t.offsets, l.tokens, l.width, "(M, I)"));
  return check_all({{{"a", t.a}, {description.dtype}, {l.tokens, l.width}, "(M, I)"}});
}

Status check_views(const MlpDescription& description, const GluBackwardTensors& tensors) {
  const MlpDescription& d = description;
  const GluBackwardTensors& t = tensors;
  INSTRIDE_TRY(Arguments(arguments_of(t)).check_views(d.device));
  INSTRIDE_TRY(check_operand(kDout, t.dout, d.device));
  INSTRIDE_TRY(check_operand(kW2, t.w2, d.device));
  const Tensor dout = values_of(t.dout, d.dtype), w2 = values_of(t.w2, d.dtype);
  INSTRIDE_TRY(check_dtype({"dout", dout}, {d.dtype}));
  INSTRIDE_TRY(check_sizes({"dout", dout}, 2, "(M, H)"));
  INSTRIDE_TRY(check_sizes({"w2", w2}, 3, "(G, I, H)"));
  const std::int64_t width = w2.shape[1];
  const Layer l{w2.shape[0], dout.shape[0], dout.shape[1], width, width * columns_per_output(d)};
  INSTRIDE_TRY(
      check_all({{{"w2", w2}, {d.dtype}, {l.groups, width, l.hidden}, "(G, I, H)"},
                 {{"b2", t.b2}, {d.dtype, DType::float32}, {l.groups, l.hidden}, "(G, H)"}}));
  INSTRIDE_TRY(check_interleave(d, "w2", width));
  INSTRIDE_TRY(check_offsets({"offsets", t.offsets}, l.groups));
  INSTRIDE_TRY(check_rows(d, l, {"probs", t.probs}, {"c", t.c}));
  INSTRIDE_TRY(check_count("c", l.columns, "columns", kMaxSize));
  if (!t.dc && !any(t.dc_copies)) return invalid_value("dc is absent, and dc_copies has no copy");
  INSTRIDE_TRY(check_gradient({"dc", t.dc}, {"c", t.c}, c_axes(d)));
  INSTRIDE_TRY(check_gradient({"dprobs", t.dprobs}, {"probs", t.probs}, "(M,)"));
  if (t.dprobs && t.b2 && quantized(t.dout) != nullptr) {
    return invalid_value(
        "b2 is given, but dout is quantised; its term of dprobs needs the plain tensor");
  }
  INSTRIDE_TRY(check_copies(kDcCopies, t.dc_copies, t.offsets, l.tokens, l.columns, c_axes(d)));
  INSTRIDE_TRY(check_copies(kACopies, t.a_copies, t.offsets, l.tokens, width, "(M, I)"));
  return check_all({{{"a", t.a}, {d.dtype}, {l.tokens, width}, "(M, I)"}});
}

}  // namespace instride::gemm
