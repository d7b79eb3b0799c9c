// Declares and reads options. Each error names the option.
#pragma once

#include <instride/quant.hpp>
#include <span>

#include "bindings/calls/caller.hpp"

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

  const char* name;
  Kind kind;
  // For a caller that can leave options out, whose flags are then false.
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

/// A type of values.
DType to_dtype(const Caller& caller, Value value, const char* name);

/// All of a `Quantized` but its tensors.
Quantized to_blocks(const Caller& caller, Value format, Value axis, Value length,
                    Value scale_layout);

/// The options of one call, by slot.
class Options {
 public:
  Options(std::span<const Option> declared, Caller& caller)
      : declared_(declared), caller_(caller) {}

  Value operator[](int slot) const { return caller_.option(slot); }
  const char* name_of(int slot) const { return declared_[slot].name; }

  bool flag(int slot) const;
  float real(int slot) const;
  std::optional<float> optional_real(int slot) const;
  std::optional<std::int64_t> optional_integer(int slot) const;
  /// An integer that is not negative.
  std::int64_t count(int slot) const;
  /// The position of the word.
  int choice(int slot) const;
  std::optional<Engine> engine(int slot) const;
  /// In any letter case.
  Format format(int slot) const;
  std::optional<Format> optional_format(int slot) const;
  std::optional<DType> optional_dtype(int slot) const;
  /// The left side and the right.
  std::array<std::optional<std::int64_t>, 2> window(int slot) const;
  /// Of one that is given and is no tensor.
  std::uint64_t seed(Value value) const;

  /// Reads each, for its errors alone.
  void check() const;

 private:
  std::span<const Option> declared_;
  Caller& caller_;
};

}  // namespace instride::calls
