#include "bindings/calls/options.hpp"

#include <algorithm>
#include <cctype>

#include "bindings/calls/failure.hpp"
#include "core/text.hpp"
#include "quant/formats/list.hpp"

namespace instride::calls {
namespace {

std::optional<std::int64_t> to_optional_integer(const Caller& caller, Value value,
                                                const char* name) {
  if (!value) return std::nullopt;
  const std::optional<std::int64_t> integer = caller.integer(value);
  if (!integer) fail_wrong_type(caller, name, "an integer or None", value);
  return integer;
}

std::string_view to_text(const Caller& caller, Value value, const char* name) {
  const std::optional<std::string_view> word = caller.text(value);
  if (!word) fail_wrong_type(caller, name, "a string", value);
  return *word;
}

int to_choice(const Caller& caller, Value value, const char* name, Words words) {
  const auto found = std::find(words.begin(), words.end(), to_text(caller, value, name));
  if (found != words.end()) return static_cast<int>(found - words.begin());
  std::string known;
  for (const char* word : words) known += text(known.empty() ? "'" : ", '", word, "'");
  fail(invalid_value(name, " is ", caller.repr_of(value), "; it must be one of ", known));
}

Format to_format(const Caller& caller, Value value, const char* name) {
  std::string word(to_text(caller, value, name));
  for (char& c : word) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (const quant::FormatInfo& format : quant::kFormats) {
    if (word == format.name) return format.format;
  }
  std::string known;
  for (const quant::FormatInfo& format : quant::kFormats) {
    known += text(known.empty() ? "" : ", ", format.name);
  }
  fail(unsupported(name, " is ", caller.repr_of(value), "; the known formats are ", known));
}

}  // namespace

void fail_wrong_type(const Caller& caller, const char* name, const char* expected, Value value) {
  fail(invalid_type(name, " must be ", expected, ", not ", caller.type_of(value)));
}

DType to_dtype(const Caller& caller, Value value, const char* name) {
  const std::string word = caller.dtype(value, name);
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    if (word == instride::name(dtype)) return dtype;
  }
  fail(invalid_type(name, " is ", word, "; values are bfloat16, float16 or float32"));
}

Quantized to_blocks(const Caller& caller, Value format, Value axis, Value length,
                    Value scale_layout) {
  Quantized q;
  q.format = to_format(caller, format, "format");
  q.axis = static_cast<BlockAxis>(to_choice(caller, axis, "axis", kAxes));
  q.length = to_optional_integer(caller, length, "length").value_or(0);
  q.scale_layout =
      static_cast<ScaleLayout>(to_choice(caller, scale_layout, "scale_layout", kScaleLayouts));
  return q;
}

bool Options::flag(int slot) const {
  const Value value = caller_.option(slot);
  const std::optional<bool> is_set = caller_.flag(value);
  if (!is_set) fail_wrong_type(caller_, name_of(slot), "a bool", value);
  return *is_set;
}

float Options::real(int slot) const {
  const Value value = caller_.option(slot);
  const std::optional<double> number = caller_.real(value, name_of(slot));
  if (!number) fail_wrong_type(caller_, name_of(slot), "a real number", value);
  return static_cast<float>(*number);
}

std::optional<float> Options::optional_real(int slot) const {
  if (!caller_.option(slot)) return std::nullopt;
  return real(slot);
}

std::optional<std::int64_t> Options::optional_integer(int slot) const {
  return to_optional_integer(caller_, caller_.option(slot), name_of(slot));
}

std::int64_t Options::count(int slot) const {
  const Value value = caller_.option(slot);
  const std::optional<std::int64_t> number = caller_.integer(value);
  if (!number) fail_wrong_type(caller_, name_of(slot), "an integer", value);
  if (*number < 0) {
    fail(invalid_value(name_of(slot), " is ", caller_.repr_of(value), "; it must not be negative"));
  }
  return *number;
}

int Options::choice(int slot) const {
  return to_choice(caller_, caller_.option(slot), name_of(slot), declared_[slot].words);
}

std::optional<Engine> Options::engine(int slot) const {
  const Value value = caller_.option(slot);
  if (!value) return std::nullopt;
  const std::array words{name(Engine::sm90), name(Engine::sm80), name(Engine::cpu)};
  return static_cast<Engine>(to_choice(caller_, value, name_of(slot), words));
}

Format Options::format(int slot) const {
  return to_format(caller_, caller_.option(slot), name_of(slot));
}

std::optional<Format> Options::optional_format(int slot) const {
  if (!caller_.option(slot)) return std::nullopt;
  return format(slot);
}

std::optional<DType> Options::optional_dtype(int slot) const {
  const Value value = caller_.option(slot);
  if (!value) return std::nullopt;
  return to_dtype(caller_, value, name_of(slot));
}

std::array<std::optional<std::int64_t>, 2> Options::window(int slot) const {
  const Pair sides = caller_.pair(caller_.option(slot), name_of(slot), "a pair (left, right)");
  return {to_optional_integer(caller_, sides[0], "window's left side"),
          to_optional_integer(caller_, sides[1], "window's right side")};
}

std::uint64_t Options::seed(Value value) const {
  const std::optional<std::uint64_t> bits = caller_.low_bits(value);
  if (!bits) {
    fail_wrong_type(caller_, "seed", "an integer, a one-element int64 tensor or None", value);
  }
  return *bits;
}

void Options::check() const {
  for (int slot = 0; slot < std::ssize(declared_); ++slot) {
    using enum Option::Kind;
    // clang-format off
    switch (declared_[slot].kind) {
      case flag: this->flag(slot); break;
      case real: this->real(slot); break;
      case optional_real: this->optional_real(slot); break;
      case optional_integer: this->optional_integer(slot); break;
      case count: this->count(slot); break;
      case choice: this->choice(slot); break;
      case engine: this->engine(slot); break;
      case format: this->format(slot); break;
      case optional_format: this->optional_format(slot); break;
      case optional_dtype: this->optional_dtype(slot); break;
      case window: this->window(slot); break;
      case seed: if (const Value value = caller_.option(slot)) this->seed(value); break;
    }
    // clang-format on
  }
}

}  // namespace instride::calls
