// Declares and reads options. Each error names the option.
#pragma once

#include <instride/quant.hpp>
#include <span>

#include "bindings/calls/caller.hpp"
#include "bindings/calls/name.hpp"

namespace instride::calls {

using Words = std::span<const char* const>;

struct Option {
  /// Each has a reader of its name in `Options`.
  enum class Kind : std::uint8_t {
    flag,
    real,
    optional_real,
    optional_integer,
    count,
    choice,
    engine,
    format,
    optional_format,
    optional_dtype,
    window,
    seed,
  };

  Name name;
  Kind kind;
  // A flag's default is false. A count and a format have none, and that of other kinds is None.
  Words words = {};     ///< Of a choice, whose default is the first.
  double fallback = 0;  ///< The default of a real.
};

inline constexpr std::array kAxes{"row", "column", "both"};
inline constexpr std::array kScaleLayouts{"plain", "packed"};

inline constexpr Option kEngineOption{"engine", Option::Kind::engine};
inline constexpr Option kDeterministicOption{"deterministic", Option::Kind::flag};
inline constexpr Option kReturnLseOption{"return_lse", Option::Kind::flag};
inline constexpr Option kOutDtypeOption{"out_dtype", Option::Kind::optional_dtype};

/// A TypeError: "`name` must be `expected`, not (the type of `value`)".
[[noreturn]] void fail_wrong_type(const Caller& caller, const char* name, const char* expected,
                                  Value value);

/// In any letter case.
std::optional<Format> format_named(std::string_view word);

/// A type of values.
DType to_dtype(const Caller& caller, Value value, const char* name);

std::optional<std::int64_t> to_optional_integer(const Caller& caller, Value value,
                                                const char* name);

/// All of a `Quantized` but its tensors and its group size.
Quantized to_blocks(const Caller& caller, Value format, Value axis, Value length,
                    Value scale_layout);

/// The options of one call.
class Options {
 public:
  Options(std::span<const Option> declared, Caller& caller)
      : declared_(declared), caller_(caller) {}

  Value operator[](Name name) const { return caller_.option(position_of(name, declared_)); }

  bool flag(Name name) const;
  float real(Name name) const;
  std::optional<float> optional_real(Name name) const;
  std::optional<std::int64_t> optional_integer(Name name) const;
  /// An integer that is not negative.
  std::int64_t count(Name name) const;
  /// The position of the word.
  int choice(Name name) const;
  std::optional<Engine> engine(Name name) const;
  /// In any letter case.
  Format format(Name name) const;
  std::optional<Format> optional_format(Name name) const;
  std::optional<DType> optional_dtype(Name name) const;
  /// The left side and the right.
  std::array<std::optional<std::int64_t>, 2> window(Name name) const;
  /// Of one that is given and is no tensor.
  std::uint64_t seed(Value value) const;

  /// Reads each, for its errors alone.
  void check() const;

 private:
  std::span<const Option> declared_;
  Caller& caller_;
};

}  // namespace instride::calls
