#include "attention/host/lower.hpp"

#include <cmath>

#include "attention/host/validate.hpp"
#include "core/layout.hpp"

namespace instride::attention {
namespace {

HeadValues head_values_of(const std::optional<Tensor>& tensor) {
  if (!tensor || is_empty(*tensor)) return {};
  return {data_of(*tensor), stride_at(*tensor, -2), stride_at(*tensor, -1),
          tensor->dtype == DType::float32};
}

int capped(std::int64_t rows) { return static_cast<int>(std::min<std::int64_t>(rows, kMaxRows)); }

Bias bias_of(const std::optional<Tensor>& tensor) {
  if (!tensor || is_empty(*tensor)) return {};
  return {.data = data_of(*tensor),
          .batch = stride_at(*tensor, -4),
          .head = stride_at(*tensor, -3),
          .query = stride_at(*tensor, -2),
          .key = stride_at(*tensor, -1),
          .last_query = capped(size_at(*tensor, -2) - 1),
          .last_key = capped(size_at(*tensor, -1) - 1),
          .dtype = tensor->dtype};
}

Window window_of(const AttentionDescription& description) {
  return {.left = capped(description.window_left.value_or(kMaxRows)),
          .right = description.causal ? 0 : capped(description.window_right.value_or(kMaxRows)),
          .top_left = description.align == Align::top_left};
}

Dropout dropout_of(const AttentionDescription& description, const AttentionTensors& tensors) {
  const void* offset = tensors.seed_offset ? data_of(*tensors.seed_offset) : nullptr;
  return Dropout::of(description.dropout, tensors.seed, static_cast<const std::int64_t*>(offset));
}

}  // namespace

Operand operand_of(const Tensor& tensor, bool packed) {
  const bool wide = tensor.dtype == DType::float32;
  if (is_empty(tensor)) return {.column = 1, .wide = wide};
  return {.data = tensor.data,
          .outer = stride_at(tensor, packed ? -3 : -4),
          .row = stride_at(tensor, -3),
          .head = stride_at(tensor, -2),
          .column = size_at(tensor, -1) == 1 ? 1 : stride_at(tensor, -1),
          .wide = wide};
}

Operand statistic_of(const std::optional<Tensor>& tensor, bool packed) {
  if (!tensor || is_empty(*tensor)) return {};
  return {.data = data_of(*tensor),
          .outer = stride_at(*tensor, packed ? -1 : -3),
          .row = stride_at(*tensor, -1),
          .head = stride_at(*tensor, -2),
          .column = 1,
          .wide = true};
}

Integers integers_of(const std::optional<Tensor>& tensor) {
  if (!tensor || is_empty(*tensor)) return {};
  return integers_in(*tensor);
}

Side side_of(const Tensor& rows, const std::optional<Tensor>& offsets,
             const std::optional<Tensor>& lengths) {
  return {integers_of(offsets), integers_of(lengths), size_of(rows, -3)};
}

Side paged_side_of(const Tensor& table, const Tensor& cache, const std::optional<Tensor>& lengths) {
  const std::int64_t rows = cache.shape[0] == 0 ? 0 : room_of(table, cache);
  return {{}, integers_of(lengths), static_cast<int>(rows)};
}

Pages pages_of(const std::optional<Tensor>& table, const Tensor& cache) {
  if (!table) return {};
  return {.table = integers_of(table),
          .batch = stride_at(*table, -2),
          .size = Divisor(max(static_cast<int>(cache.shape[1]), 1)),
          .count = static_cast<int>(cache.shape[0])};
}

CacheScale cache_scale_of(const std::optional<Tensor>& scale) {
  if (!scale) return {};
  return {static_cast<const float*>(data_of(*scale)), stride_at(*scale, -1)};
}

Problem lower(const AttentionDescription& description, const AttentionTensors& tensors) {
  const bool packed = tensors.cu_seqlens_q.has_value();
  const auto& table = tensors.page_table;
  const auto& key_offsets = tensors.cu_seqlens_k ? tensors.cu_seqlens_k : tensors.cu_seqlens_q;
  const double default_scale = 1 / std::sqrt(static_cast<double>(description.head_size));
  return {.dtype = description.dtype,
          .batch = static_cast<int>(batch_of(tensors)),
          .heads = static_cast<int>(description.heads),
          .kv_heads = static_cast<int>(description.kv_heads),
          .head_size = static_cast<int>(description.head_size),
          .value_size = static_cast<int>(value_size_of(description)),
          .queries = side_of(tensors.q, tensors.cu_seqlens_q, tensors.seqlens_q),
          .keys = table ? paged_side_of(*table, tensors.k, tensors.seqlens_k)
                        : side_of(tensors.k, key_offsets, tensors.seqlens_k),
          .q = operand_of(tensors.q, packed),
          .k = operand_of(tensors.k, packed && !table),
          .v = operand_of(tensors.v, packed && !table),
          .out = operand_of(tensors.out, packed),
          .lse = statistic_of(tensors.lse, packed),
          .window = window_of(description),
          .scale = description.scale.value_or(static_cast<float>(default_scale)),
          .softcap = description.softcap.value_or(0.0F),
          .sinks = head_values_of(tensors.sinks),
          .alibi_slopes = head_values_of(tensors.alibi_slopes),
          .bias = bias_of(tensors.bias),
          .dropout = dropout_of(description, tensors),
          .deterministic = description.deterministic,
          .pages = pages_of(table, tensors.k),
          .e4m3 = tensors.k.dtype == DType::uint8,
          .k_scale = cache_scale_of(tensors.k_scale),
          .v_scale = cache_scale_of(tensors.v_scale)};
}

BackwardProblem lower(const AttentionDescription& description, const AttentionTensors& tensors,
                      const AttentionGradients& gradients) {
  const bool packed = tensors.cu_seqlens_q.has_value();
  return {.forward = lower(description, tensors),
          .dout = operand_of(gradients.dout, packed),
          .dq = operand_of(gradients.dq, packed),
          .dk = operand_of(gradients.dk, packed),
          .dv = operand_of(gradients.dv, packed),
          .dlse = statistic_of(gradients.dlse, packed),
          .dsinks = head_values_of(gradients.dsinks),
          .dbias = bias_of(gradients.dbias)};
}

}  // namespace instride::attention
