// Builds messages, and the statuses that carry them.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <instride/core.hpp>
#include <span>
#include <string_view>

#include "core/try.hpp"

namespace instride {

/// A shape or its strides. Prints as "(2, 3)".
using Sizes = std::span<const std::int64_t>;

inline void append(std::string& message, std::string_view part) { message += part; }
inline void append(std::string& message, DType dtype) { message += name(dtype); }
inline void append(std::string& message, Engine engine) { message += name(engine); }
void append(std::string& message, Device device);
void append(std::string& message, Sizes sizes);

template <class Number>
requires std::integral<Number> || std::floating_point<Number>
void append(std::string& message, Number number) {
  std::array<char, 32> digits{};
  const auto written = std::to_chars(digits.data(), digits.data() + digits.size(), number);
  message.append(digits.data(), written.ptr);
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  return message;
}

/// Joins the text of each item: "a, b or c" when `last_separator` is " or ".
template <class Items>
std::string listed(const Items& items, std::string_view last_separator = ", ") {
  std::string message;
  std::size_t left = std::size(items);
  for (const auto& item : items) {
    append(message, item);
    if (--left > 0) message += left == 1 ? last_separator : ", ";
  }
  return message;
}

// These stay out of line, so that a check that passes costs one comparison.

template <class... Parts>
[[gnu::cold, gnu::noinline]] Status invalid_value(const Parts&... parts) {
  return {Status::Code::invalid_value, text(parts...)};
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] Status invalid_type(const Parts&... parts) {
  return {Status::Code::invalid_type, text(parts...)};
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] Status unsupported(const Parts&... parts) {
  return {Status::Code::unsupported, text(parts...)};
}

}  // namespace instride
