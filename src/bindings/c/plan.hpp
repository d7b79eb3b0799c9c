// A plan of the C API: an operation and its options.
#pragma once

#include <instride/instride.h>

#include <list>

#include "bindings/calls/operation.hpp"

namespace instride::c {

/// What a `calls::Value` points to.
enum class Tag : std::uint8_t { integer, real, text, tensor, quantized, pair };

inline calls::Value tagged(Tag tag, const void* object) {
  return {object, static_cast<std::uint8_t>(tag)};
}

inline bool holds(calls::Value value, Tag tag) {
  return value && value.tag == static_cast<std::uint8_t>(tag);
}

}  // namespace instride::c

struct instride_plan {
 public:
  /// Checks the options' names, and gives each that is left out its default.
  instride_plan(const char* name, std::span<const instride_option> given);
  instride_plan(const instride_plan&) = delete;
  instride_plan& operator=(const instride_plan&) = delete;

  const instride::calls::Operation& operation() const { return operation_; }
  instride::calls::Value option(int slot) const { return options_[slot]; }

 private:
  struct Held {
    std::int64_t integer = 0;
    double real = 0;
    std::string text = {};
  };

  instride::calls::Value& place_of(std::string_view name);
  instride::calls::Value hold(const instride_option& option);
  instride::calls::Value default_of(const instride::calls::Option& option) const;

  const instride::calls::Operation& operation_;
  std::vector<instride::calls::Value> options_;
  instride::calls::Pair window_;
  std::list<Held> held_;
};
