// Reads the arguments of a GEMM that may be quantised.
#pragma once

#include <instride/gemm.hpp>

#include "bindings/calls/call.hpp"

namespace instride::calls {

/// The operands of one call, which decide its type.
class Operands {
 public:
  explicit Operands(Call& call) : call_(call) {}

  Factor read(Name name, KAxis k_axis);

  /// Once all are read. Without a plain one the type is `otherwise`, or else the first 16-bit type
  /// among them, or else the device's default.
  void settle(std::optional<DType> otherwise = {});

  DType dtype() const { return dtype_.value(); }
  Device device() const { return device_.value(); }

  /// The gradient of the operand `primal`, which is made by default.
  void gradient(Name name, std::optional<Tensor>& tensor, Name primal);

 private:
  static constexpr int kMaxOperands = 3;

  struct QuantizedOperand {
    Name name = "";
    Value dtype;  ///< Its own default.
    Tensor values;
  };

  Call& call_;
  std::optional<DType> dtype_;
  std::optional<Device> device_;
  std::array<QuantizedOperand, kMaxOperands> quantized_;
  int count_ = 0;
};

/// An output that is None, or a pair whose entries are each a `Quantized` or None.
QuantizedCopies read_copies(Call& call, Name name);

}  // namespace instride::calls
