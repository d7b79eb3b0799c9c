#include "cache/host/validate.hpp"

#include "attention/host/validate.hpp"
#include "cache/common/problem.hpp"
#include "core/checks.hpp"

namespace instride::cache {
namespace {

using attention::kMaxRows;

/// That each size is within the limit, and their product too.
Status check_product(const char* name, Sizes sizes, const char* things) {
  std::int64_t product = 1;
  for (const std::int64_t size : sizes) {
    INSTRIDE_TRY(check_count(name, size, "entries on one axis", kMaxCount));
    product = std::min<std::int64_t>(product, kMaxCount + 1) * size;
  }
  if (product <= kMaxCount) return {};
  return unsupported(name, " has ", sizes, " ", things, "; the limit is ", kMaxCount, " in all");
}

Status check_dtypes(DType dtype, const AppendTensors& t) {
  INSTRIDE_TRY(check_dtype({"k", t.k}, {dtype}));
  INSTRIDE_TRY(check_dtype({"v", t.v}, {dtype}));
  for (const Argument integers : {lengths_of(t),
                                  {"slot_mapping", t.slot_mapping},
                                  {"cu_seqlens_q", t.cu_seqlens_q},
                                  {"seqlens_q", t.seqlens_q}}) {
    INSTRIDE_TRY(check_dtype(integers, {DType::int32, DType::int64}));
  }
  return attention::check_cache_dtypes({"k_cache", t.k_cache}, {"v_cache", t.v_cache}, dtype);
}

Status check_slots(const AppendTensors& t) {
  if (t.page_table || t.cu_seqlens_q || t.seqlens_q) {
    return invalid_value(
        "slot_mapping places every row, so it takes no page_table, cu_seqlens_q or seqlens_q");
  }
  INSTRIDE_TRY(check_rank({"k", t.k}, 3, "(tokens, heads, head size) with slot_mapping"));
  INSTRIDE_TRY(check_rank({"v", t.v}, 3, "(tokens, heads, head size) with slot_mapping"));
  INSTRIDE_TRY(check_rank({"k_cache", t.k_cache}, 4, "(pages, page size, heads, head size)"));
  INSTRIDE_TRY(check_shape({"slot_mapping", t.slot_mapping}, {t.k.shape[0]}, "(tokens,)"));
  INSTRIDE_TRY(check_count("k_cache", t.k_cache.shape[0], "pages", kMaxRows));
  return check_count("k_cache", t.k_cache.shape[1], "rows in a page", kMaxRows);
}

Status check_sequences(const AppendTensors& t) {
  INSTRIDE_TRY(attention::check_batch_form({{"k", t.k}, {"v", t.v}}, t.cu_seqlens_q));
  const std::int64_t batch = batch_of(t);
  INSTRIDE_TRY(check_count(t.cu_seqlens_q ? "cu_seqlens_q" : "k", batch, "sequences", kMaxRows));
  if (t.page_table) {
    INSTRIDE_TRY(attention::check_pages(*t.page_table, {"k_cache", t.k_cache}, batch));
  } else {
    INSTRIDE_TRY(check_rank({"k_cache", t.k_cache}, 4, "(batch, rows, heads, head size)"));
    INSTRIDE_TRY(check_count("k_cache", t.k_cache.shape[1], "rows", kMaxRows));
  }
  INSTRIDE_TRY(check_shape({"seqlens_k", t.seqlens_k}, {batch}, "(batch,)"));
  return check_shape({"seqlens_q", t.seqlens_q}, {batch}, "(batch,)");
}

Status check_shapes(const AppendTensors& t) {
  const bool paged = t.page_table || t.slot_mapping;
  const std::int64_t heads = size_at(t.k, -2);
  Tensor v_like = t.k;
  v_like.shape[t.k.rank - 1] = size_at(t.v, -1);
  INSTRIDE_TRY(check_shape({"v", t.v}, shape_of(v_like), "k's shape with any head size"));

  const std::int64_t outer = paged ? t.k_cache.shape[0] : batch_of(t), rows = t.k_cache.shape[1];
  const char* axes =
      paged ? "(pages, page size, heads, head size)" : "(batch, rows, heads, head size)";
  INSTRIDE_TRY(check_shape({"k_cache", t.k_cache}, {outer, rows, heads, size_at(t.k, -1)}, axes));
  INSTRIDE_TRY(check_shape({"v_cache", t.v_cache}, {outer, rows, heads, size_at(t.v, -1)}, axes));
  INSTRIDE_TRY(attention::check_cache_scale({"k_scale", t.k_scale}, {"k_cache", t.k_cache}, heads));
  return attention::check_cache_scale({"v_scale", t.v_scale}, {"v_cache", t.v_cache}, heads);
}

/// The shapes of a part whose `out` is shaped as `like`, and the type of its `lse`.
Status check_part(Argument out, Argument lse, const Tensor& like) {
  INSTRIDE_TRY(check_shape(out, shape_of(like), "the first part's"));
  INSTRIDE_TRY(check_dtype(lse, {DType::float32}));
  const std::int64_t rows = size_at(like, -3), heads = size_at(like, -2);
  return like.rank == 3 ? check_shape(lse, {heads, rows}, "(heads, tokens)")
                        : check_shape(lse, {like.shape[0], heads, rows}, "(batch, heads, rows)");
}

Status check_gradients(Argument dout, Argument dlse, const Tensor& out) {
  INSTRIDE_TRY(check_dtype(dout, {out.dtype}));
  return check_part(dout, dlse, out);
}

}  // namespace

DType narrow_type_of(const MergeTensors& tensors) {
  for (const DType dtype : {tensors.merged.out.dtype, tensors.a.out.dtype, tensors.b.out.dtype}) {
    if (dtype == DType::bfloat16 || dtype == DType::float16) return dtype;
  }
  return DType::float32;
}

Status check_views(const CacheDescription& description, const AppendTensors& tensors) {
  const AppendTensors& t = tensors;
  INSTRIDE_TRY(Arguments(arguments_of(t)).check_views(description.device));
  INSTRIDE_TRY(check_dtypes(description.dtype, t));
  INSTRIDE_TRY(t.slot_mapping ? check_slots(t) : check_sequences(t));
  INSTRIDE_TRY(check_count("k", size_at(t.k, -3), "rows", kMaxRows));
  INSTRIDE_TRY(check_shapes(t));
  INSTRIDE_TRY(check_product("k", shape_of(t.k).first(t.k.rank - 2), "rows"));
  INSTRIDE_TRY(check_product("k", shape_of(t.k).last(2), "elements in a row"));
  return check_product("v", shape_of(t.v).last(2), "elements in a row");
}

Status check_views(const CacheDescription& description, const MergeTensors& tensors) {
  const auto& [a, b, merged] = tensors;
  INSTRIDE_TRY(Arguments(arguments_of(tensors)).check_views(description.device));
  const DType narrow =
      description.dtype != DType::float32 ? description.dtype : narrow_type_of(tensors);
  INSTRIDE_TRY(check_floating("a.out", a.out.dtype));
  INSTRIDE_TRY(check_floating("b.out", b.out.dtype));
  INSTRIDE_TRY(check_dtype({"merged.out", merged.out}, {description.dtype, DType::float32}));
  INSTRIDE_TRY(check_dtype({"a.out", a.out}, {narrow, DType::float32}));
  INSTRIDE_TRY(check_dtype({"b.out", b.out}, {narrow, DType::float32}));
  if (a.out.rank != 3 && a.out.rank != 4) {
    return invalid_value("a.out has shape ", shape_of(a.out),
                         "; it must have rank 4, (batch, rows, heads, head size), or rank 3, "
                         "(tokens, heads, head size)");
  }
  INSTRIDE_TRY(check_part({"a.out", a.out}, {"a.lse", a.lse}, a.out));
  INSTRIDE_TRY(check_part({"b.out", b.out}, {"b.lse", b.lse}, a.out));
  INSTRIDE_TRY(check_part({"merged.out", merged.out}, {"merged.lse", merged.lse}, a.out));
  INSTRIDE_TRY(check_count("a.out", size_at(a.out, -1), "elements in a head", kMaxCount));
  return check_product("a.out", shape_of(a.out).first(a.out.rank - 1), "heads");
}

Status check_views(const CacheDescription& description, const MergeTensors& tensors,
                   const MergeGradients& gradients) {
  const MergeGradients& g = gradients;
  INSTRIDE_TRY(check_views(description, tensors));
  INSTRIDE_TRY(Arguments(arguments_of(tensors, g)).check_views(description.device));
  INSTRIDE_TRY(check_gradients({"dout", g.dout}, {"dlse", g.dlse}, tensors.merged.out));
  INSTRIDE_TRY(check_gradients({"da.out", g.da.out}, {"da.lse", g.da.lse}, tensors.a.out));
  return check_gradients({"db.out", g.db.out}, {"db.lse", g.db.lse}, tensors.b.out);
}

}  // namespace instride::cache
