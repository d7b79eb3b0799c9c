#include "bindings/calls/views.hpp"

#include <algorithm>

#include "bindings/calls/failure.hpp"
#include "core/text.hpp"

namespace instride::calls {
namespace {

using dlpack::TypeCode;

constexpr std::array<std::pair<dlpack::DataType, DType>, 6> kTypes{{
    {{TypeCode::bfloat, 16, 1}, DType::bfloat16},
    {{TypeCode::floating, 16, 1}, DType::float16},
    {{TypeCode::floating, 32, 1}, DType::float32},
    {{TypeCode::signed_integer, 32, 1}, DType::int32},
    {{TypeCode::signed_integer, 64, 1}, DType::int64},
    {{TypeCode::boolean, 8, 1}, DType::boolean},
}};

/// NumPy exports every float8 type as uint8, so there only the name tells.
bool holds_e4m3(dlpack::DataType type, Describer describe) {
  if (type.code == TypeCode::float8_e4m3fn) return true;
  const std::string dtype = describe("dtype");
  return dtype.ends_with("float8_e4m3fn") || dtype.ends_with("uint8");
}

const char* known_types(Elements elements) {
  if (elements == Elements::quantized) {
    return "quantised data is uint8, int8, a float8 type or pairs of float4, or int32 in the int4 "
           "formats; and scales are one byte, bfloat16, float16 or float32";
  }
  if (elements == Elements::numbers_or_e4m3) {
    return "values are bfloat16, float16 or float32, and E4M3 data float8_e4m3fn or uint8";
  }
  return "values are bfloat16, float16 or float32, indices int32 or int64, and masks bool";
}

DType to_dtype(dlpack::DataType type, Elements elements, const char* name, Describer describe) {
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  if (elements != Elements::numbers && type.bits * type.lanes == 8 &&
      (elements == Elements::quantized || holds_e4m3(type, describe))) {
    return DType::uint8;
  }
  fail(invalid_type(name, " has dtype ", describe("dtype"), "; ", known_types(elements)));
}

Device to_device(const dlpack::Tensor& tensor, const char* name, Describer describe) {
  switch (tensor.device_type) {
    case dlpack::DeviceType::cpu:
    case dlpack::DeviceType::pinned_host:
      return Device::cpu();
    case dlpack::DeviceType::cuda:
    case dlpack::DeviceType::cuda_managed:
      return Device::cuda(tensor.device_index);
  }
  fail(unsupported(name, " is on device ", describe("device"),
                   "; the engines run on the CPU and on CUDA devices"));
}

}  // namespace

Tensor to_tensor(const dlpack::Tensor& source, Elements elements, const char* name,
                 Describer describe) {
  if (source.rank > Tensor::kMaxRank) {
    fail(invalid_value(name, " has rank ", source.rank, "; the limit is ", Tensor::kMaxRank));
  }
  if (source.rank < 0 || (source.rank > 0 && source.shape == nullptr)) {
    fail(invalid_value(name, " has rank ", source.rank, " and no shape"));
  }
  Tensor tensor;
  if (source.data != nullptr) tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  tensor.dtype = to_dtype(source.dtype, elements, name, describe);
  tensor.device = to_device(source, name, describe);
  tensor.rank = source.rank;
  std::copy_n(source.shape, source.rank, tensor.shape.begin());
  if (source.strides == nullptr) return row_major(tensor);
  std::copy_n(source.strides, source.rank, tensor.strides.begin());
  return tensor;
}

dlpack::DataType to_dlpack(DType dtype) {
  for (const auto& [theirs, ours] : kTypes) {
    if (ours == dtype) return theirs;
  }
  return {TypeCode::unsigned_integer, 8, 1};
}

Tensor row_major(Tensor tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    // Broadcast inputs can imply a shape too large to exist; validation refuses it later.
    if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) stride = 0;
  }
  return tensor;
}

}  // namespace instride::calls
