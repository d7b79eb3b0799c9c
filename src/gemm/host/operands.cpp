#include "gemm/host/operands.hpp"

#include <limits>

#include "quant/host/validate.hpp"

namespace instride::gemm {
namespace {

using quant::Use;

std::array<Argument, 4> tensors_of(const Names& names, const Quantized& q) {
  return {{{names.data, q.data},
           {names.scales, q.scales},
           {names.tensor_scale, q.tensor_scale},
           {names.zeros, q.zeros}}};
}

std::array<Argument, 4> alone(const Names& names, const Tensor* tensor) {
  return {{{names.whole, tensor},
           {names.scales, nullptr},
           {names.tensor_scale, nullptr},
           {names.zeros, nullptr}}};
}

Status check_members(const char* name, const Quantized& q, Device device, Use use) {
  const Status status = quant::check_quantized(q, device, use);
  if (status.ok()) return {};
  return {status.code(), text(name, ".", status.message())};
}

/// The host never sees the values of offsets, so only one view is known to have the same groups.
Status check_same_offsets(const char* name, const Tensor& own, const Tensor& offsets) {
  const bool apart = own.data != offsets.data && own.data != nullptr && offsets.data != nullptr;
  const bool alike = own.dtype == offsets.dtype && stride_at(own, -1) == stride_at(offsets, -1);
  if (own.shape[0] == size_at(offsets, -1) && (is_empty(own) || (alike && !apart))) return {};
  return invalid_value(name, ".offsets is not the call's offsets; both must be the same tensor");
}

Status check_copy(const char* name, const Quantized& q, BlockAxis axis, const Tensor& offsets,
                  std::initializer_list<std::int64_t> shape, const char* axes) {
  INSTRIDE_TRY(check_members(name, q, offsets.device, Use::write));
  if (!quant::info_of(q.format).allows_groups) {
    return unsupported(name, " is in ", instride::name(q.format), "; a copy needs ",
                       quant::names_with(&quant::FormatInfo::allows_groups));
  }
  const bool by_column = axis == BlockAxis::column;
  if (q.axis != axis) {
    return invalid_value(name, ".axis is wrong; its blocks must run ",
                         by_column ? "down each column" : "along each row");
  }
  const Tensor values = quant::values_like(q, DType::float32);
  INSTRIDE_TRY(check_shape({name, values}, shape, axes));
  if (q.offsets.has_value() != by_column) {
    return invalid_value(name, by_column ? ".offsets is missing; it must be the call's offsets"
                                         : ".offsets is given, but no group divides a row");
  }
  return q.offsets ? check_same_offsets(name, *q.offsets, offsets) : Status();
}

}  // namespace

std::array<Argument, 4> tensors_of(const Names& names, const Factor& operand) {
  const Quantized* q = quantized(operand);
  return q != nullptr ? tensors_of(names, *q) : alone(names, std::get_if<Tensor>(&operand));
}

std::array<Argument, 4> tensors_of(const CopyNames& names, const QuantizedCopies& copies) {
  const auto rows = copies.rows ? tensors_of(names.rows, *copies.rows) : alone(names.rows, nullptr);
  const auto columns =
      copies.columns ? tensors_of(names.columns, *copies.columns) : alone(names.columns, nullptr);
  return {rows[0], rows[1], columns[0], columns[1]};
}

Tensor values_of(const Factor& operand, DType dtype) {
  const Quantized* q = quantized(operand);
  return q != nullptr ? quant::values_like(*q, dtype) : std::get<Tensor>(operand);
}

std::int64_t count_rows(const Tensor& tensor) {
  std::int64_t rows = 1;
  for (int axis = 0; axis < tensor.rank - 1; ++axis) {
    if (__builtin_mul_overflow(rows, tensor.shape[axis], &rows)) {
      rows = std::numeric_limits<std::int64_t>::max();
    }
  }
  return rows;
}

std::optional<Tensor> fold_rows(const Tensor& tensor) {
  Tensor matrix{.data = tensor.data,
                .dtype = tensor.dtype,
                .device = tensor.device,
                .rank = 2,
                .shape = {count_rows(tensor), size_at(tensor, -1)},
                .strides = {0, stride_at(tensor, -1)}};
  if (is_empty(tensor)) return matrix;
  std::optional<std::int64_t> next;  // The stride that continues the axes seen so far.
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = tensor.strides[axis];
    if (!next) matrix.strides[0] = stride;
    if (next.value_or(stride) != stride) return std::nullopt;
    next = stride * tensor.shape[axis];
  }
  return matrix;
}

Status check_operand(const Names& names, const Factor& operand, Device device, GroupedK grouped_k) {
  const Quantized* q = quantized(operand);
  if (q == nullptr) return {};
  INSTRIDE_TRY(check_members(names.whole, *q, device, Use::read));
  if (!q->offsets) return {};
  if (grouped_k.offsets == nullptr || q->axis != grouped_k.axis) {
    return invalid_value(names.whole, ".offsets is given; an operand has them only if its blocks ",
                         "run along an axis that the call sums over and its offsets divide");
  }
  return check_same_offsets(names.whole, *q->offsets, *grouped_k.offsets);
}

Status check_copies(const CopyNames& names, const QuantizedCopies& copies, const Tensor& offsets,
                    std::int64_t rows, std::int64_t columns, const char* axes) {
  if (copies.rows) {
    INSTRIDE_TRY(
        check_copy(names.rows.whole, *copies.rows, BlockAxis::row, offsets, {rows, columns}, axes));
  }
  if (!copies.columns) return {};
  return check_copy(names.columns.whole, *copies.columns, BlockAxis::column, offsets,
                    {rows, columns}, axes);
}

}  // namespace instride::gemm
