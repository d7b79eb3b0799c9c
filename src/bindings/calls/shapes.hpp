// The terms in which the table gives the shapes of new outputs. One formula serves a real call,
// whose sizes are integers, and a tracer, whose sizes may be symbols.
#pragma once

#include <instride/core.hpp>
#include <string_view>

#include "bindings/calls/name.hpp"

namespace instride::calls {

class Size {
 public:
  enum class Operator : std::uint8_t { add, multiply, floor_divide };

  /// Holds a tracer's symbols, and does their arithmetic.
  class Symbols {
   public:
    virtual Size apply(Operator op, Size a, Size b) = 0;

   protected:
    ~Symbols() = default;
  };

  Size(std::int64_t value = 1, Symbols* owner = nullptr) : value_(value), owner_(owner) {}

  bool is_symbol() const { return owner_ != nullptr; }
  /// The integer, or the position of the symbol in its owner.
  std::int64_t value() const { return value_; }

  friend Size operator+(Size a, Size b) { return apply(Operator::add, a, b); }
  friend Size operator*(Size a, Size b) { return apply(Operator::multiply, a, b); }
  friend Size operator/(Size a, std::int64_t b) { return apply(Operator::floor_divide, a, b); }
  Size ceil_div(std::int64_t step) const { return (*this + (step - 1)) / step; }

 private:
  static Size apply(Operator op, Size a, Size b) {
    if (Symbols* owner = a.is_symbol() ? a.owner_ : b.owner_) return owner->apply(op, a, b);
    if (op == Operator::floor_divide) return a.value_ / b.value_;
    // Broadcast inputs can imply a size too large to exist. Validation refuses them.
    std::int64_t result = 0;
    const bool overflows = op == Operator::add
                               ? __builtin_add_overflow(a.value_, b.value_, &result)
                               : __builtin_mul_overflow(a.value_, b.value_, &result);
    return overflows ? 0 : result;
  }

  std::int64_t value_;
  Symbols* owner_;
};

/// A negative axis counts from the end. An axis that does not exist has size 1, so a formula needs
/// no check of ranks: validation reports those.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<Size> sizes) {
    for (const Size size : sizes) push_back(size);
  }

  int rank() const { return rank_; }
  Size operator[](int axis) const { return has(axis) ? sizes_[index(axis)] : Size(); }

  Shape with(int axis, Size size) const {
    Shape changed = *this;
    if (has(axis)) changed.sizes_[index(axis)] = size;
    return changed;
  }

  void push_back(Size size) {
    if (rank_ < Tensor::kMaxRank) sizes_[rank_++] = size;
  }

 private:
  bool has(int axis) const { return axis >= -rank_ && axis < rank_; }
  int index(int axis) const { return axis < 0 ? rank_ + axis : axis; }

  std::array<Size, Tensor::kMaxRank> sizes_;
  int rank_ = 0;
};

/// All that a formula may read of a call. Bad options give 0 or no word, and are refused elsewhere.
class Shapes {
 public:
  virtual bool has(Name input) const = 0;
  /// Of a tensor, or of a quantised operand's values.
  virtual Shape operator[](Name input) const = 0;
  virtual Size integer(Name option) const = 0;
  virtual std::string_view word(Name option) const = 0;

 protected:
  ~Shapes() = default;
};

/// A compact tensor on the device of the first input.
struct NewTensor {
  Shape shape;
  std::optional<DType> dtype = {};  ///< The default is that of the first input.
};

}  // namespace instride::calls
