#include "bindings/c/request.hpp"

#include "bindings/calls/views.hpp"
#include "quant/formats/list.hpp"

namespace instride::c {
namespace {

using calls::fail;

constexpr std::array<std::string_view, 2> kCopies{".rows", ".columns"};

template <class T>
const T& as(Value value) {
  return *static_cast<const T*>(value.object);
}

std::string name_of(dlpack::DataType type) {
  const std::string lanes = type.lanes == 1 ? "" : text(" in ", type.lanes, " lanes");
  switch (type.code) {
    case dlpack::TypeCode::signed_integer:
      return text("int", type.bits, lanes);
    case dlpack::TypeCode::unsigned_integer:
      return text("uint", type.bits, lanes);
    case dlpack::TypeCode::floating:
      return text("float", type.bits, lanes);
    case dlpack::TypeCode::float8_e4m3fn:
      return text("float8_e4m3fn", lanes);
    default:
      return text("DLPack code ", static_cast<int>(type.code), " of ", type.bits, " bits", lanes);
  }
}

std::string describe(const void* object, const char* attribute) {
  const auto& tensor = *static_cast<const dlpack::Tensor*>(object);
  if (std::string_view(attribute) == "dtype") return name_of(tensor.dtype);
  return text("type ", static_cast<int>(tensor.device_type));
}

}  // namespace

Request::Request(const instride_plan& plan, std::span<const instride_argument> arguments, bool runs,
                 Finish finish)
    : plan_(plan), operation_(plan.operation()), runs_(runs), finish_(std::move(finish)) {
  for (const instride_argument& argument : arguments) {
    if (argument.name == nullptr) {
      fail(invalid_value("argument ", &argument - arguments.data(), " has a null name"));
    }
    bind(argument);
  }
}

void Request::bind(const instride_argument& argument) {
  const char* name = argument.name;
  if (argument.tensor != nullptr && argument.quantized != nullptr) {
    fail(invalid_value(name, " has both a tensor and a quantised matrix; it must have one"));
  }
  const Value value = argument.tensor != nullptr ? tagged(Tag::tensor, argument.tensor)
                                                 : tagged(Tag::quantized, argument.quantized);
  if (bind_slot(name, value) || bind_copy(name, value) || bind_seed(name, value)) return;
  std::vector<const char*> known(operation_.slot_count());
  for (int slot = 0; slot < operation_.slot_count(); ++slot) known[slot] = operation_.name_of(slot);
  fail(invalid_value(operation_.name, " has no argument '", name, "'; it has ",
                     listed(known, " and ")));
}

bool Request::bind_slot(std::string_view name, Value value) {
  for (int slot = 0; slot < operation_.slot_count(); ++slot) {
    if (name != operation_.name_of(slot)) continue;
    if (named_[slot] || arguments_.at(slot)) fail(invalid_value(name, " is given twice"));
    if (!value && runs_ && slot < operation_.output_count()) {
      fail(invalid_value(name, " is null; give this output a tensor, or leave it out"));
    }
    named_[slot] = true;
    arguments_.at(slot) = value;
    return true;
  }
  return false;
}

bool Request::bind_copy(std::string_view name, Value value) {
  for (int slot = 0; slot < operation_.output_count(); ++slot) {
    const std::string_view output = operation_.name_of(slot);
    if (!output.ends_with("_copies") || !name.starts_with(output)) continue;
    for (std::size_t index = 0; index < kCopies.size(); ++index) {
      if (name.substr(output.size()) != kCopies[index]) continue;
      if (!value) fail(invalid_value(name, " is null; a copy needs a format, so it must be given"));
      Value& place = copies_.at(slot)[index];
      if (place || named_[slot]) fail(invalid_value(name, " is given twice"));
      place = value;
      arguments_.at(slot) = tagged(Tag::pair, &copies_.at(slot));
      return true;
    }
  }
  return false;
}

bool Request::bind_seed(std::string_view name, Value value) {
  for (int slot = 0; slot < std::ssize(operation_.options); ++slot) {
    const calls::Option& declared = operation_.options[slot];
    if (declared.kind != calls::Option::Kind::seed || name != declared.name.text) continue;
    if (!value) return true;
    if (seed_ || plan_.option(slot)) fail(invalid_value(name, " is given twice"));
    seed_slot_ = slot;
    seed_ = value;
    return true;
  }
  return false;
}

void Request::serve(calls::Call& call, calls::Work& work) {
  for (int slot = 0; slot < operation_.output_count(); ++slot) {
    Tensor* tensor = call.pending(slot).tensor;
    if (tensor == nullptr) continue;
    if (runs_) fail(invalid_value(operation_.name, " needs the output ", call.name_of(slot)));
    *tensor = calls::row_major(*tensor);
  }
  finish_(call, work);
}

std::optional<bool> Request::flag(Value value) const {
  if (!holds(value, Tag::integer)) return std::nullopt;
  return as<std::int64_t>(value) != 0;
}

std::optional<double> Request::real(Value value, const char* /*name*/) const {
  if (holds(value, Tag::real)) return as<double>(value);
  return integer(value);
}

std::optional<std::int64_t> Request::integer(Value value) const {
  if (!holds(value, Tag::integer)) return std::nullopt;
  return as<std::int64_t>(value);
}

std::optional<std::string_view> Request::text(Value value) const {
  if (!holds(value, Tag::text)) return std::nullopt;
  return static_cast<const char*>(value.object);
}

std::string Request::dtype(Value value, const char* name) const {
  const std::optional<std::string_view> word = text(value);
  if (!word) calls::fail_wrong_type(*this, name, "the name of a type", value);
  return std::string(*word);
}

calls::Pair Request::pair(Value value, const char* name, const char* /*expected*/) {
  if (!holds(value, Tag::pair)) {
    fail(invalid_value(name, " must come as ", name, kCopies[0], " or ", name, kCopies[1]));
  }
  return as<calls::Pair>(value);
}

Tensor Request::view(Value value, const char* name, calls::Access /*access*/,
                     calls::Elements elements) {
  if (!value) fail(invalid_value(operation_.name, " needs the argument ", name));
  if (!is_tensor(value)) calls::fail_wrong_type(*this, name, "a tensor", value);
  return calls::to_tensor(as<dlpack::Tensor>(value), elements, name, {describe, value.object});
}

std::optional<Value> Request::quantized_operand(int slot, calls::KAxis /*k_axis*/) {
  if (!holds(argument(slot), Tag::quantized)) return std::nullopt;
  return argument(slot);
}

calls::QuantizedParts Request::parts(Value quantized, const char* name, calls::Access /*access*/) {
  if (!holds(quantized, Tag::quantized)) {
    calls::fail_wrong_type(*this, name, "a quantised matrix", quantized);
  }
  const auto& q = as<instride_quantized>(quantized);
  const auto word = [](const char* given, const char* otherwise) {
    return tagged(Tag::text, given != nullptr ? given : otherwise);
  };
  // A caller that was compiled without the last two members has no format that needs them.
  const std::optional<Format> format = calls::format_named(q.format != nullptr ? q.format : "");
  const bool is_int4 = format && quant::is_int4(*format);
  return {.format = tagged(Tag::text, q.format),
          .axis = word(q.axis, calls::kAxes.front()),
          .length = tagged(Tag::integer, &q.length),
          .scale_layout = word(q.scale_layout, calls::kScaleLayouts.front()),
          .dtype = word(q.dtype, instride::name(DType::float32)),
          .data = tagged(Tag::tensor, q.data),
          .scales = tagged(Tag::tensor, q.scales),
          .tensor_scale = tagged(Tag::tensor, q.tensor_scale),
          .offsets = tagged(Tag::tensor, q.offsets),
          .zeros = is_int4 ? tagged(Tag::tensor, q.zeros) : Value(),
          .group_size = is_int4 ? tagged(Tag::integer, &q.group_size) : Value()};
}

Value Request::draw_seed(int /*slot*/) {
  if (runs_) fail(invalid_value("dropout needs seed, as an option or as a tensor"));
  return {};
}

std::string Request::type_of(Value value) const {
  constexpr std::array kWords{"an integer", "a real number",      "a string",
                              "a tensor",   "a quantised matrix", "a pair"};
  return value ? kWords.at(value.tag) : "null";
}

std::string Request::repr_of(Value value) const {
  if (const std::optional<std::string_view> word = text(value))
    return instride::text("'", *word, "'");
  if (const std::optional<std::int64_t> number = integer(value)) return instride::text(*number);
  return type_of(value);
}

}  // namespace instride::c
