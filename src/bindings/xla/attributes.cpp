#include "bindings/xla/attributes.hpp"

#include <stdexcept>

namespace instride::xla {
namespace {

using ffi::AttributeKind;
using ffi::ElementType;

enum ViewField : std::uint8_t { kBuffer, kTypeCode, kTypeBits, kOffset, kShape };

[[noreturn]] void refuse(std::string_view name, const char* fault) {
  throw std::invalid_argument("the custom call's attribute " + std::string(name) + " " + fault);
}

std::int64_t bytes_of(ElementType type) {
  switch (type) {
    case ElementType::float16:
    case ElementType::bfloat16:
      return 2;
    case ElementType::int32:
    case ElementType::uint32:
    case ElementType::float32:
      return 4;
    case ElementType::int64:
    case ElementType::float64:
      return 8;
  }
  return 1;
}

std::int64_t bytes_of(const ffi::Buffer& buffer) {
  std::int64_t bytes = bytes_of(buffer.type);
  for (std::int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.shape[axis];
  return bytes;
}

/// Whether the view, which starts at element `first`, has no element outside [0, size).
bool lies_within(const dlpack::Tensor& view, std::int64_t first, std::int64_t size) {
  std::int64_t last = first;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return true;
    std::int64_t span = 0;
    if (view.shape[axis] < 0 || view.strides[axis] < 0 ||
        __builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &span) ||
        __builtin_add_overflow(last, span, &last)) {
      return false;
    }
  }
  return first >= 0 && last < size;
}

}  // namespace

struct Attributes::Entry {
  std::string_view name;
  AttributeKind kind;
  const void* value;

  template <class Visit>
  static void for_each(const ffi::Dictionary& dictionary, const Visit& visit) {
    for (std::int64_t at = 0; at < dictionary.size; ++at) {
      const ffi::String& key = *dictionary.names[at];
      visit(Entry{{key.data, key.size}, dictionary.kinds[at], dictionary.values[at]});
    }
  }

  template <class Value>
  const Value& as(AttributeKind expected) const {
    if (kind != expected) refuse(name, "is of the wrong kind");
    return *static_cast<const Value*>(value);
  }

  const ffi::Dictionary& dictionary() const {
    return as<ffi::Dictionary>(AttributeKind::dictionary);
  }

  std::string_view text() const {
    const auto& string = as<ffi::String>(AttributeKind::string);
    return {string.data, string.size};
  }

  const ffi::Scalar& scalar() const { return as<ffi::Scalar>(AttributeKind::scalar); }

  std::int64_t integer() const {
    if (scalar().type != ElementType::int64) refuse(name, "is no int64");
    return *static_cast<const std::int64_t*>(scalar().value);
  }
};

Attributes::Attributes(const ffi::CallFrame& frame, dlpack::DeviceType device_type,
                       int device_index)
    : frame_(frame), device_type_(device_type), device_index_(device_index) {
  const auto add_option = [&](const Entry& entry) { options_.push_back(read_option(entry)); };
  const auto add_argument = [&](const Entry& entry) {
    const bool is_quantized = entry.kind == AttributeKind::dictionary;
    arguments_.push_back({keep(entry.name), is_quantized ? nullptr : read_view(entry),
                          is_quantized ? read_quantized(entry) : nullptr});
  };
  Entry::for_each(frame.attributes, [&](const Entry& entry) {
    if (entry.name == "operation") operation_ = keep(entry.text());
    if (entry.name == "options") Entry::for_each(entry.dictionary(), add_option);
    if (entry.name == "arguments") Entry::for_each(entry.dictionary(), add_argument);
    if (entry.name == "aliases") read_aliases(entry);
  });
}

std::span<std::byte> Attributes::workspace() const {
  if (frame_.results.size == 0) throw std::invalid_argument("the custom call has no results");
  const ffi::Buffer& last = *frame_.results.buffers[frame_.results.size - 1];
  return {static_cast<std::byte*>(last.data), static_cast<std::size_t>(bytes_of(last))};
}

const ffi::Buffer& Attributes::buffer(std::int64_t position) const {
  const std::int64_t operands = frame_.operands.size;
  return position < operands ? *frame_.operands.buffers[position]
                             : *frame_.results.buffers[position - operands];
}

instride_option Attributes::read_option(const Entry& entry) {
  const char* name = keep(entry.name);
  if (entry.kind == AttributeKind::string) return {name, INSTRIDE_TEXT, 0, 0, keep(entry.text())};
  if (entry.scalar().type == ElementType::float64) {
    return {name, INSTRIDE_REAL, 0, *static_cast<const double*>(entry.scalar().value), nullptr};
  }
  return {name, INSTRIDE_INTEGER, entry.integer(), 0, nullptr};
}

void Attributes::read_aliases(const Entry& entry) {
  const auto& array = entry.as<ffi::Array>(AttributeKind::array);
  const auto count = static_cast<std::int64_t>(array.size);
  if (array.type != ElementType::int64 || count > frame_.operands.size) {
    refuse(entry.name, "is no list of results");
  }
  for (std::int64_t at = 0; at < count; ++at) {
    const std::int64_t position = static_cast<const std::int64_t*>(array.data)[at];
    if (position < 0 || position >= frame_.results.size) refuse(entry.name, "names no result");
    const ffi::Buffer& operand = buffer(at);
    const ffi::Buffer& result = buffer(frame_.operands.size + position);
    if (bytes_of(operand) != bytes_of(result)) refuse(entry.name, "joins buffers of two sizes");
    aliases_.push_back({result.data, operand.data, static_cast<std::size_t>(bytes_of(result))});
  }
}

const dlpack::Tensor* Attributes::read_view(const Entry& entry) {
  const auto& array = entry.as<ffi::Array>(AttributeKind::array);
  if (array.type != ElementType::int64 || array.size < kShape) refuse(entry.name, "is no view");
  auto* fields = static_cast<std::int64_t*>(array.data);
  if (fields[kBuffer] < 0 || fields[kBuffer] >= frame_.operands.size + frame_.results.size) {
    refuse(entry.name, "names no buffer");
  }
  const ffi::Buffer& base = buffer(fields[kBuffer]);
  const auto rank = static_cast<std::int32_t>((array.size - kShape) / 2);
  const dlpack::DataType type{static_cast<dlpack::TypeCode>(fields[kTypeCode]),
                              static_cast<std::uint8_t>(fields[kTypeBits]), 1};
  const int element = type.bits / 8;
  const dlpack::Tensor view{base.data,
                            device_type_,
                            device_index_,
                            rank,
                            type,
                            fields + kShape,
                            fields + kShape + rank,
                            static_cast<std::uint64_t>(fields[kOffset]) * element};
  if (element == 0 || !lies_within(view, fields[kOffset], bytes_of(base) / element)) {
    refuse(entry.name, "reaches outside its buffer");
  }
  return &views_.emplace_back(view);
}

const instride_quantized* Attributes::read_quantized(const Entry& entry) {
  instride_quantized& q = quantized_.emplace_back();
  Entry::for_each(entry.dictionary(), [&](const Entry& member) {
    if (member.name == "format") q.format = keep(member.text());
    if (member.name == "axis") q.axis = keep(member.text());
    if (member.name == "scale_layout") q.scale_layout = keep(member.text());
    if (member.name == "dtype") q.dtype = keep(member.text());
    if (member.name == "length") q.length = member.integer();
    if (member.name == "data") q.data = read_view(member);
    if (member.name == "scales") q.scales = read_view(member);
    if (member.name == "tensor_scale") q.tensor_scale = read_view(member);
    if (member.name == "offsets") q.offsets = read_view(member);
    if (member.name == "zeros") q.zeros = read_view(member);
    if (member.name == "group_size") q.group_size = member.integer();
  });
  return &q;
}

}  // namespace instride::xla
