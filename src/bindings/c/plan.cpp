#include "bindings/c/plan.hpp"

#include "bindings/calls/failure.hpp"
#include "core/text.hpp"

using namespace instride;
using c::Tag;
using calls::fail;
using calls::Value;
using Kind = calls::Option::Kind;

namespace {

constexpr std::array kWindowSides{"window_left", "window_right"};

const calls::Operation& operation_named(const char* name) {
  if (name == nullptr) fail(invalid_value("operation is null"));
  std::vector<const char*> known;
  for (const calls::Operation& operation : calls::operations()) {
    if (std::string_view(name) == operation.name) return operation;
    known.push_back(operation.name);
  }
  fail(invalid_value("operation is '", name, "'; it must be ", listed(known, " or ")));
}

}  // namespace

instride_plan::instride_plan(const char* name, std::span<const instride_option> given)
    : operation_(operation_named(name)), options_(operation_.options.size()) {
  for (const instride_option& option : given) {
    if (option.name == nullptr) {
      fail(invalid_value("option ", &option - given.data(), " has a null name"));
    }
    Value& place = place_of(option.name);
    if (place) fail(invalid_value(option.name, " is given twice"));
    place = hold(option);
  }
  for (std::size_t slot = 0; slot < options_.size(); ++slot) {
    if (!options_[slot]) options_[slot] = default_of(operation_.options[slot]);
  }
}

Value& instride_plan::place_of(std::string_view name) {
  std::vector<const char*> known;
  for (std::size_t slot = 0; slot < options_.size(); ++slot) {
    const calls::Option& option = operation_.options[slot];
    if (option.kind != Kind::window) {
      if (name == known.emplace_back(option.name.text)) return options_[slot];
      continue;
    }
    for (std::size_t side = 0; side < window_.size(); ++side) {
      if (name == known.emplace_back(kWindowSides[side])) return window_[side];
    }
  }
  fail(invalid_value(operation_.name, " has no option '", name, "'; it has ",
                     listed(known, " and ")));
}

Value instride_plan::hold(const instride_option& option) {
  switch (option.kind) {
    case INSTRIDE_INTEGER:
      return c::tagged(Tag::integer, &held_.emplace_back(Held{.integer = option.integer}).integer);
    case INSTRIDE_REAL:
      return c::tagged(Tag::real, &held_.emplace_back(Held{.real = option.real}).real);
    case INSTRIDE_TEXT:
      if (option.text == nullptr) fail(invalid_value(option.name, " has a null text"));
      return c::tagged(Tag::text, held_.emplace_back(Held{.text = option.text}).text.c_str());
    default:
      fail(invalid_value(option.name, " has kind ", option.kind,
                         "; it must be INSTRIDE_INTEGER, INSTRIDE_REAL or INSTRIDE_TEXT"));
  }
}

Value instride_plan::default_of(const calls::Option& option) const {
  static constexpr std::int64_t kFalse = 0;
  switch (option.kind) {
    case Kind::flag:
      return c::tagged(Tag::integer, &kFalse);
    case Kind::real:
      return c::tagged(Tag::real, &option.fallback);
    case Kind::choice:
      return c::tagged(Tag::text, option.words.front());
    case Kind::window:
      return c::tagged(Tag::pair, &window_);
    case Kind::count:
    case Kind::format:
      fail(invalid_value(operation_.name, " needs the option ", option.name.text));
    default:
      return {};
  }
}
