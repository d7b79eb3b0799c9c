#include "bindings/calls/options.hpp"

#include <algorithm>
#include <cctype>

#include "bindings/calls/failure.hpp"
#include "core/text.hpp"
#include "quant/formats/list.hpp"

namespace instride::calls {
namespace {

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
  if (const std::optional<Format> format = format_named(to_text(caller, value, name))) {
    return *format;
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

std::optional<Format> format_named(std::string_view word) {
  const auto lower = [](unsigned char c) { return static_cast<char>(std::tolower(c)); };
  for (const quant::FormatInfo& info : quant::kFormats) {
    if (std::ranges::equal(word, std::string_view(info.name), {}, lower)) return info.format;
  }
  return std::nullopt;
}

DType to_dtype(const Caller& caller, Value value, const char* name) {
  const std::string word = caller.dtype(value, name);
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    if (word == instride::name(dtype)) return dtype;
  }
  fail(invalid_type(name, " is ", word, "; values are bfloat16, float16 or float32"));
}

std::optional<std::int64_t> to_optional_integer(const Caller& caller, Value value,
                                                const char* name) {
  if (!value) return std::nullopt;
  const std::optional<std::int64_t> integer = caller.integer(value);
  if (!integer) fail_wrong_type(caller, name, "an integer or None", value);
  return integer;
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

bool Options::flag(Name name) const {
  const Value value = (*this)[name];
  const std::optional<bool> is_set = caller_.flag(value);
  if (!is_set) fail_wrong_type(caller_, name.text, "a bool", value);
  return *is_set;
}

float Options::real(Name name) const {
  const Value value = (*this)[name];
  const std::optional<double> number = caller_.real(value, name.text);
  if (!number) fail_wrong_type(caller_, name.text, "a real number", value);
  return static_cast<float>(*number);
}

std::optional<float> Options::optional_real(Name name) const {
  if (!(*this)[name]) return std::nullopt;
  return real(name);
}

std::optional<std::int64_t> Options::optional_integer(Name name) const {
  return to_optional_integer(caller_, (*this)[name], name.text);
}

std::int64_t Options::count(Name name) const {
  const Value value = (*this)[name];
  const std::optional<std::int64_t> number = caller_.integer(value);
  if (!number) fail_wrong_type(caller_, name.text, "an integer", value);
  if (*number < 0) {
    fail(invalid_value(name.text, " is ", caller_.repr_of(value), "; it must not be negative"));
  }
  return *number;
}

int Options::choice(Name name) const {
  return to_choice(caller_, (*this)[name], name.text,
                   declared_[position_of(name, declared_)].words);
}

std::optional<Engine> Options::engine(Name name) const {
  const Value value = (*this)[name];
  if (!value) return std::nullopt;
  const std::array words{instride::name(Engine::sm90), instride::name(Engine::sm80),
                         instride::name(Engine::cpu)};
  return static_cast<Engine>(to_choice(caller_, value, name.text, words));
}

Format Options::format(Name name) const { return to_format(caller_, (*this)[name], name.text); }

std::optional<Format> Options::optional_format(Name name) const {
  if (!(*this)[name]) return std::nullopt;
  return format(name);
}

std::optional<DType> Options::optional_dtype(Name name) const {
  const Value value = (*this)[name];
  if (!value) return std::nullopt;
  return to_dtype(caller_, value, name.text);
}

std::array<std::optional<std::int64_t>, 2> Options::window(Name name) const {
  const Pair sides = caller_.pair((*this)[name], name.text, "a pair (left, right)");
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
  for (const Option& option : declared_) {
    using enum Option::Kind;
    // clang-format off
    switch (option.kind) {
      case flag: this->flag(option.name); break;
      case real: this->real(option.name); break;
      case optional_real: this->optional_real(option.name); break;
      case optional_integer: this->optional_integer(option.name); break;
      case count: this->count(option.name); break;
      case choice: this->choice(option.name); break;
      case engine: this->engine(option.name); break;
      case format: this->format(option.name); break;
      case optional_format: this->optional_format(option.name); break;
      case optional_dtype: this->optional_dtype(option.name); break;
      case window: this->window(option.name); break;
      case seed: if (const Value value = (*this)[option.name]) this->seed(value); break;
    }
    // clang-format on
  }
}

}  // namespace instride::calls
