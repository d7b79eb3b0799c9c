#include "attention/host/lower.hpp"

#include <cmath>

#include "attention/host/validate.hpp"
#include "core/layout.hpp"

namespace instride::attention {
namespace {

/// (B, H) or (H,).
Operand head_values_of(const std::optional<Tensor>& tensor) {
  if (!tensor || is_empty(*tensor)) return {};
  return {data_of(*tensor), tensor->dtype, {stride_at(*tensor, -2), 0, stride_at(*tensor, -1), 0}};
}

int capped(std::int64_t rows) { return static_cast<int>(std::min<std::int64_t>(rows, kMaxRows)); }

Bias bias_of(const std::optional<Tensor>& tensor) {
  if (!tensor || is_empty(*tensor)) return {};
  const auto stride = [&](int axis) { return stride_at(*tensor, axis); };
  return {{data_of(*tensor), tensor->dtype, {stride(-4), stride(-2), stride(-3), stride(-1)}},
          capped(size_at(*tensor, -2) - 1),
          capped(size_at(*tensor, -1) - 1)};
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

Operand operand_of(const Tensor& tensor, bool varlen) {
  if (is_empty(tensor)) return {nullptr, tensor.dtype, {0, 0, 0, 1}};
  const auto stride = [&](int axis) { return stride_at(tensor, axis); };
  const std::int64_t column = size_at(tensor, -1) == 1 ? 1 : stride(-1);
  return {tensor.data, tensor.dtype, {stride(varlen ? -3 : -4), stride(-3), stride(-2), column}};
}

Operand lse_operand_of(const std::optional<Tensor>& tensor, bool varlen) {
  if (!tensor || is_empty(*tensor)) return {};
  const auto stride = [&](int axis) { return stride_at(*tensor, axis); };
  return {data_of(*tensor), DType::float32, {stride(varlen ? -1 : -3), stride(-1), stride(-2), 1}};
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

KvScale kv_scale_of(const std::optional<Tensor>& scale) {
  if (!scale) return {};
  return {{data_of(*scale), DType::float32, {stride_at(*scale, -1)}}};
}

Problem lower(const AttentionDescription& description, const AttentionTensors& tensors) {
  const bool varlen = tensors.cu_seqlens_q.has_value();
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
          .q = operand_of(tensors.q, varlen),
          .k = operand_of(tensors.k, varlen && !table),
          .v = operand_of(tensors.v, varlen && !table),
          .out = operand_of(tensors.out, varlen),
          .lse = lse_operand_of(tensors.lse, varlen),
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
          .k_scale = kv_scale_of(tensors.k_scale),
          .v_scale = kv_scale_of(tensors.v_scale)};
}

BackwardProblem lower(const AttentionDescription& description, const AttentionTensors& tensors,
                      const AttentionGradients& gradients) {
  const bool varlen = tensors.cu_seqlens_q.has_value();
  return {.forward = lower(description, tensors),
          .dout = operand_of(gradients.dout, varlen),
          .dq = operand_of(gradients.dq, varlen),
          .dk = operand_of(gradients.dk, varlen),
          .dv = operand_of(gradients.dv, varlen),
          .dlse = lse_operand_of(gradients.dlse, varlen),
          .dsinks = head_values_of(gradients.dsinks),
          .dbias = bias_of(gradients.dbias)};
}

}  // namespace instride::attention
