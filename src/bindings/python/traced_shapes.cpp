// Evaluates the table's shapes for a tracer, whose sizes may be symbols.
#include "module.hpp"
#include "scalars.hpp"

namespace instride::python {
namespace {

using calls::Name;
using calls::Size;

/// A symbol is any size but an `int`. Python's own operators work on it.
class TracedShapes final : public calls::Shapes, Size::Symbols {
 public:
  TracedShapes(const calls::Operation& operation, const nb::tuple& tensors,
               const nb::tuple& options)
      : operation_(operation), tensors_(tensors), options_(options) {}

  bool has(Name input) const override { return !tensor(input).is_none(); }

  calls::Shape operator[](Name input) const override {
    calls::Shape shape;
    for (const nb::handle size : nb::getattr(tensor(input), "shape", nb::tuple())) {
      shape.push_back(to_size(size));
    }
    return shape;
  }

  Size integer(Name name) const override {
    const nb::object value = option(name);
    return value.is_none() ? 0 : to_size(value);
  }

  std::string_view word(Name name) const override { return to_text(option(name)).value_or(""); }

  nb::object to_object(Size size) const {
    return size.is_symbol() ? symbols_[size.value()] : nb::object(nb::int_(size.value()));
  }

 private:
  nb::object tensor(Name name) const { return tensors_[operation_.slot_of(name)]; }
  nb::object option(Name name) const { return options_[position_of(name, operation_.options)]; }

  Size to_size(nb::handle size) const {
    if (PyLong_Check(size.ptr())) return to_integer(size).value_or(0);
    symbols_.push_back(nb::borrow(size));
    return {std::ssize(symbols_) - 1, self_};
  }

  Size apply(Size::Operator op, Size a, Size b) override {
    const nb::object left = to_object(a), right = to_object(b);
    if (op == Size::Operator::add) return to_size(left + right);
    return to_size(op == Size::Operator::multiply ? left * right : left.floor_div(right));
  }

  const calls::Operation& operation_;
  const nb::tuple &tensors_, &options_;
  Size::Symbols* self_ = this;
  mutable std::vector<nb::object> symbols_;
};

}  // namespace

nb::object traced_output(const calls::Operation& operation, int slot, const nb::tuple& tensors,
                         const nb::tuple& options) {
  const calls::Output& output = operation.outputs.at(slot);
  if (output.compact == nullptr) {
    calls::fail(invalid_value(output.name.text, " cannot be made"));
  }
  TracedShapes shapes(operation, tensors, options);
  const auto [shape, dtype] = output.compact(shapes);
  nb::list sizes;
  for (int axis = 0; axis < shape.rank(); ++axis) sizes.append(shapes.to_object(shape[axis]));
  return nb::make_tuple(sizes, dtype ? nb::object(nb::str(name(*dtype))) : nb::none());
}

}  // namespace instride::python
