#include "attention/host/validate.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "core/engine_choice.hpp"

namespace instride::attention {
namespace {

Status check_heads(const AttentionDescription& d) {
  if (d.heads < 1) return invalid_value("q has ", d.heads, " heads; it needs at least 1");
  if (d.kv_heads < 1) return invalid_value("k has ", d.kv_heads, " heads; it needs at least 1");
  if (d.heads % d.kv_heads != 0) {
    return invalid_value("q has ", d.heads, " heads and k has ", d.kv_heads,
                         "; k's heads must divide q's");
  }
  INSTRIDE_TRY(check_count("q", d.heads, "heads", kMaxHeads));
  if (d.head_size < 1) return invalid_value("q has head size ", d.head_size, "; the least is 1");
  if (value_size_of(d) < 1) {
    return invalid_value("v has head size ", value_size_of(d), "; the least is 1");
  }
  return {};
}

Status check_window_side(const char* side, std::optional<std::int64_t> keys) {
  if (!keys || *keys >= 0) return {};
  return invalid_value("window has ", side, " side ", *keys,
                       "; a side is 0 or more. For no bound use None (std::nullopt in C++)");
}

Status check_options(const AttentionDescription& d) {
  INSTRIDE_TRY(check_finite("scale", d.scale));
  if (d.softcap && !(std::isfinite(*d.softcap) && *d.softcap > 0)) {
    return invalid_value("softcap is ", *d.softcap, "; it must be above 0 and finite in float32. ",
                         "For no cap use None (std::nullopt in C++)");
  }
  if (!(d.dropout >= 0 && d.dropout < 1)) {
    return invalid_value("dropout is ", d.dropout, "; it must be at least 0 and less than 1");
  }
  INSTRIDE_TRY(check_window_side("left", d.window_left));
  INSTRIDE_TRY(check_window_side("right", d.window_right));
  if (d.align != Align::bottom_right && d.align != Align::top_left) {
    return invalid_value("align is ", static_cast<int>(d.align),
                         "; it must be bottom_right or top_left");
  }
  return check_engine(d.engine);
}

Status check_dtypes(DType dtype, const AttentionTensors& t) {
  INSTRIDE_TRY(check_dtype({"q", t.q}, {dtype}));
  INSTRIDE_TRY(check_cache_dtypes({"k", t.k}, {"v", t.v}, dtype));
  INSTRIDE_TRY(check_dtype({"out", t.out}, {dtype, DType::float32}));
  INSTRIDE_TRY(check_dtype({"lse", t.lse}, {DType::float32}));
  for (const Argument integers :
       {Argument{"cu_seqlens_q", t.cu_seqlens_q}, Argument{"cu_seqlens_k", t.cu_seqlens_k},
        Argument{"seqlens_q", t.seqlens_q}, Argument{"seqlens_k", t.seqlens_k}}) {
    INSTRIDE_TRY(check_dtype(integers, {DType::int32, DType::int64}));
  }
  INSTRIDE_TRY(check_dtype({"seed_offset", t.seed_offset}, {DType::int64}));
  INSTRIDE_TRY(check_dtype({"sinks", t.sinks}, {DType::float32, dtype}));
  INSTRIDE_TRY(check_dtype({"alibi_slopes", t.alibi_slopes}, {DType::float32, dtype}));
  return check_dtype({"bias", t.bias}, {DType::float32, dtype, DType::boolean});
}

/// That the tensors agree on whether the batch is dense or varlen.
Status check_form(const AttentionTensors& t) {
  if (t.cu_seqlens_k && t.page_table) {
    return invalid_value(
        "cu_seqlens_k is given with page_table; paged keys take their lengths from seqlens_k");
  }
  if (t.cu_seqlens_k && !t.cu_seqlens_q) {
    return invalid_value(
        "cu_seqlens_k is given without cu_seqlens_q; a varlen batch needs that too");
  }
  // With pages, k and v have one form whatever q's.
  if (t.page_table) return check_batch_form({{"q", t.q}}, t.cu_seqlens_q);
  return check_batch_form({{"q", t.q}, {"k", t.k}, {"v", t.v}}, t.cu_seqlens_q);
}

/// In a varlen batch the last two axes need not match the lengths, as long as there is an entry.
Status check_varlen_bias(const Tensor& bias, Sizes scores) {
  const std::array target{scores[0], scores[1], size_at(bias, -2), size_at(bias, -1)};
  INSTRIDE_TRY(check_broadcast({"bias", bias}, target, "(batch, heads, any, any)"));
  INSTRIDE_TRY(check_count("bias", size_at(bias, -2), "rows", kMaxRows));
  INSTRIDE_TRY(check_count("bias", size_at(bias, -1), "columns", kMaxRows));
  if (is_empty(bias) && std::find(scores.begin(), scores.end(), 0) == scores.end()) {
    return invalid_value("bias has shape ", shape_of(bias), "; it needs at least one entry");
  }
  return {};
}

bool has_one_element(const Tensor& tensor) {
  const Sizes shape = shape_of(tensor);
  return std::count(shape.begin(), shape.end(), 1) == std::ssize(shape);
}

Status check_one_element(Argument argument) {
  if (argument.tensor == nullptr || has_one_element(*argument.tensor)) return {};
  return invalid_value(argument.name, " has shape ", shape_of(*argument.tensor),
                       "; it must have one element");
}

Status check_shapes(const AttentionDescription& d, const AttentionTensors& t) {
  const bool varlen = t.cu_seqlens_q.has_value();
  const std::int64_t batch = batch_of(t);
  const std::int64_t queries = size_at(t.q, -3);
  const std::int64_t keys = t.page_table ? room_of(*t.page_table, t.k) : size_at(t.k, -3);

  const auto check_operand = [&](Argument argument, std::int64_t rows, std::int64_t heads,
                                 std::int64_t columns) {
    return varlen ? check_shape(argument, {rows, heads, columns}, "(tokens, heads, head size)")
                  : check_shape(argument, {batch, rows, heads, columns},
                                "(batch, rows, heads, head size)");
  };
  const auto check_keys = [&](Argument argument, std::int64_t columns) {
    return t.page_table ? check_shape(argument, {t.k.shape[0], t.k.shape[1], d.kv_heads, columns},
                                      "(pages, page size, heads, head size)")
                        : check_operand(argument, keys, d.kv_heads, columns);
  };
  INSTRIDE_TRY(check_operand({"q", t.q}, queries, d.heads, d.head_size));
  INSTRIDE_TRY(check_keys({"k", t.k}, d.head_size));
  INSTRIDE_TRY(check_keys({"v", t.v}, value_size_of(d)));
  INSTRIDE_TRY(check_operand({"out", t.out}, queries, d.heads, value_size_of(d)));
  INSTRIDE_TRY(
      varlen ? check_shape({"lse", t.lse}, {d.heads, queries}, "(heads, tokens)")
             : check_shape({"lse", t.lse}, {batch, d.heads, queries}, "(batch, heads, rows)"));

  INSTRIDE_TRY(check_shape({"cu_seqlens_k", t.cu_seqlens_k}, {batch + 1}, "(batch + 1,)"));
  INSTRIDE_TRY(check_shape({"seqlens_q", t.seqlens_q}, {batch}, "(batch,)"));
  INSTRIDE_TRY(check_shape({"seqlens_k", t.seqlens_k}, {batch}, "(batch,)"));
  INSTRIDE_TRY(check_shape({"sinks", t.sinks}, {d.heads}, "(heads,)"));
  INSTRIDE_TRY(check_one_element({"seed_offset", t.seed_offset}));
  INSTRIDE_TRY(check_cache_scale({"k_scale", t.k_scale}, {"k", t.k}, d.kv_heads));
  INSTRIDE_TRY(check_cache_scale({"v_scale", t.v_scale}, {"v", t.v}, d.kv_heads));
  const Argument slopes{"alibi_slopes", t.alibi_slopes};
  INSTRIDE_TRY(t.alibi_slopes && t.alibi_slopes->rank == 1
                   ? check_shape(slopes, {d.heads}, "(batch, heads) or (heads,)")
                   : check_shape(slopes, {batch, d.heads}, "(heads,) or (batch, heads)"));
  if (!t.bias) return {};
  const std::array scores{batch, d.heads, queries, keys};
  return varlen ? check_varlen_bias(*t.bias, scores)
                : check_broadcast({"bias", t.bias}, scores, "(batch, heads, queries, keys)");
}

/// As `check_gradient`, of a view that is yet to be checked.
Status check_gradient_view(Argument gradient, Argument primal, const char* axes,
                           std::optional<DType> wider = {}) {
  if (gradient.tensor != nullptr && primal.tensor != nullptr) {
    if (primal.tensor->dtype == DType::boolean) {
      return invalid_type(gradient.name, " is given, but ", primal.name,
                          " has dtype bool; a mask has no gradient");
    }
    INSTRIDE_TRY(check_view(gradient, primal.tensor->device));
  }
  return check_gradient(gradient, primal, axes, wider);
}

}  // namespace

Status check_batch_form(std::initializer_list<Argument> rows,
                        const std::optional<Tensor>& cu_seqlens_q) {
  const bool varlen = cu_seqlens_q.has_value();
  for (const Argument argument : rows) {
    if (argument.tensor->rank == (varlen ? 3 : 4)) continue;
    return invalid_value(
        argument.name, " has shape ", shape_of(*argument.tensor),
        varlen ? "; with cu_seqlens_q it must have rank 3, (tokens, heads, head size)"
               : "; without cu_seqlens_q it must have rank 4, (batch, rows, heads, head size)");
  }
  if (varlen && (cu_seqlens_q->rank != 1 || is_empty(*cu_seqlens_q))) {
    return invalid_value("cu_seqlens_q has shape ", shape_of(*cu_seqlens_q),
                         "; it must be (batch + 1,)");
  }
  return {};
}

Status check_cache_dtypes(Argument k, Argument v, DType dtype) {
  INSTRIDE_TRY(check_dtype(k, {dtype, DType::uint8}));
  if (v.tensor->dtype == k.tensor->dtype) return {};
  return invalid_type(v.name, " has dtype ", v.tensor->dtype, "; it must be ", k.tensor->dtype,
                      ", as ", k.name, " is");
}

Status check_cache_scale(Argument scale, Argument cache, std::int64_t kv_heads) {
  if (scale.tensor == nullptr) return {};
  if (cache.tensor->dtype != DType::uint8) {
    return invalid_value(scale.name, " is given, but ", cache.name, " has dtype ",
                         cache.tensor->dtype, "; only an E4M3 KV cache has a scale");
  }
  INSTRIDE_TRY(check_dtype(scale, {DType::float32}));
  if (has_one_element(*scale.tensor)) return {};
  return check_shape(scale, {kv_heads}, "one element, or (KV heads,)");
}

Status check_pages(const Tensor& table, Argument cache, std::int64_t batch) {
  INSTRIDE_TRY(check_dtype({"page_table", table}, {DType::int32, DType::int64}));
  if (table.rank != 2 || table.shape[0] != batch) {
    return invalid_value("page_table has shape ", shape_of(table),
                         "; it must be (batch, pages of a sequence) = (", batch, ", any)");
  }
  if (cache.tensor->rank != 4) {
    return invalid_value(cache.name, " has shape ", shape_of(*cache.tensor),
                         "; with page_table it must have rank 4, (pages, page size, heads, head "
                         "size)");
  }
  INSTRIDE_TRY(check_count(cache.name, cache.tensor->shape[0], "pages", kMaxRows));
  return check_count(cache.name, cache.tensor->shape[1], "rows in a page", kMaxRows);
}

Status check_description(const AttentionDescription& description) {
  INSTRIDE_TRY(check_floating("q", description.dtype));
  INSTRIDE_TRY(check_heads(description));
  return check_options(description);
}

Status check_views(const AttentionDescription& description, const AttentionTensors& tensors) {
  INSTRIDE_TRY(Arguments(arguments_of(tensors)).check_views(description.device));
  INSTRIDE_TRY(check_dtypes(description.dtype, tensors));
  INSTRIDE_TRY(check_form(tensors));
  INSTRIDE_TRY(check_count(tensors.cu_seqlens_q ? "cu_seqlens_q" : "q", batch_of(tensors),
                           "sequences", kMaxRows));
  INSTRIDE_TRY(check_count("q", size_at(tensors.q, -3), "rows", kMaxRows));
  INSTRIDE_TRY(tensors.page_table
                   ? check_pages(*tensors.page_table, {"k", tensors.k}, batch_of(tensors))
                   : check_count("k", size_at(tensors.k, -3), "rows", kMaxRows));
  return check_shapes(description, tensors);
}

Status check_views(const AttentionDescription& description, const AttentionTensors& tensors,
                   const AttentionGradients& gradients) {
  INSTRIDE_TRY(check_views(description, tensors));
  if (tensors.page_table) return unsupported("page_table is given; paged keys have no backward");
  if (tensors.k.dtype == DType::uint8) {
    return unsupported("k and v are E4M3; backward needs them in q's type, ", description.dtype);
  }
  if (!tensors.lse) return invalid_value("lse is absent; backward needs the forward call's");
  const AttentionTensors& t = tensors;
  const AttentionGradients& g = gradients;
  INSTRIDE_TRY(check_dtype({"out", t.out}, {description.dtype}));
  INSTRIDE_TRY(check_gradient_view({"dout", g.dout}, {"out", t.out}, "out's"));
  INSTRIDE_TRY(check_gradient_view({"dlse", g.dlse}, {"lse", t.lse}, "lse's"));
  INSTRIDE_TRY(check_gradient_view({"dq", g.dq}, {"q", t.q}, "q's", DType::float32));
  INSTRIDE_TRY(check_gradient_view({"dk", g.dk}, {"k", t.k}, "k's", g.dq.dtype));
  INSTRIDE_TRY(check_gradient_view({"dv", g.dv}, {"v", t.v}, "v's", g.dq.dtype));
  INSTRIDE_TRY(check_gradient_view({"dsinks", g.dsinks}, {"sinks", t.sinks}, "sinks'"));
  return check_gradient_view({"dbias", g.dbias}, {"bias", t.bias}, "bias's");
}

}  // namespace instride::attention
