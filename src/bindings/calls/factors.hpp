// Reads the arguments of a product that may be quantised.
#pragma once

#include <instride/gemm.hpp>

#include "bindings/calls/call.hpp"

namespace instride::calls {

/// A compact prototype of the values. A bad rank or length is left for the plan to report.
Tensor values_of(const Quantized& q, DType dtype);

/// The factors of one call, which decide its type.
class Factors {
 public:
  explicit Factors(Call& call) : call_(call) {}

  Factor read(int slot, Depth depth);

  /// Once all are read. Without a plain one the type is `otherwise`, or else the first 16-bit type
  /// among them, or else the device's default.
  void settle(std::optional<DType> otherwise = {});

  DType dtype() const { return *dtype_; }
  Device device() const { return device_; }

  /// The tensor itself, or a prototype of the values.
  Tensor values(const Factor& factor) const;

  /// As `Call::gradient`. It is made by default.
  void gradient(int slot, std::optional<Tensor>& tensor, int primal_slot, const Factor& primal);

 private:
  static constexpr int kMaxFactors = 3;

  Call& call_;
  std::optional<DType> dtype_;
  Device device_;
  int count_ = 0;
  std::array<Value, kMaxFactors> dtypes_;  ///< Of the quantised ones' values.
};

/// An output that is None, or a pair whose entries are each a `Quantized` or None.
QuantizedCopies read_copies(Call& call, int slot);

}  // namespace instride::calls
